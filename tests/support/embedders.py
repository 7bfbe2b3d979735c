"""The embedders and rerankers that tests run on: small real ones, and tiny ones saved by transformers."""

import json

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel

from tests.support.checkpoints import END, START, byte_tokenizer, randomised, save

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"


def framing_tokenizer(opening="<|start|> "):
    """Like BERT's, it puts special tokens around a text, and gives a second text another type."""
    tokenizer = byte_tokenizer(template=None)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{opening}$A <|end|>",
        pair=f"{opening}$A <|end|> $B:1 <|end|>:1",
        special_tokens=[("<|start|>", START), ("<|end|>", END)],
    )
    return tokenizer


def random_network(model_type, kind=AutoModel, **overrides):
    shape = {
        "vocab_size": 300,
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 130,
    }
    torch.manual_seed(0)
    return randomised(kind.from_config(AutoConfig.for_model(model_type, **shape | overrides)))


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def save_embedder(model, folder, pooling, modules=("Transformer", "Pooling"), tokenizer=None):
    save(model, folder, tokenizer or framing_tokenizer())
    listed = [
        {"type": f"sentence_transformers.models.{kind}", "path": f"{index}_{kind}" if index else ""}
        for index, kind in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling/config.json", pooling)
    return folder
