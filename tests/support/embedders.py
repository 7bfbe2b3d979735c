"""The embedders and rerankers that tests run on: small real ones, and tiny ones saved by transformers."""

import json

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel

from tests.support.checkpoints import END, START, byte_tokenizer, randomised, save
from tokometer.chat.vocabulary import Vocabulary
from tokometer.engine.messages import Submit
from tokometer.engine.pooling_engine import PoolingEngine
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.config import EncoderConfig
from tokometer.models.encoder_loader import EncoderLoader
from tokometer.models.formats import open_weights
from tokometer.models.loader import Loader
from tokometer.pooling import PoolingRequest
from tokometer.serving.prepare_pooling import PoolingPreparer
from tokometer_kernels.select import select_kernels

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


class ServedPooler:
    """The front's tokenising and an engine, in the test's own process."""

    def __init__(self, folder, quantize=None, kernels=None, pages=128, **options):
        self.checkpoint = checkpoint = read_checkpoint(folder)
        config = checkpoint.config
        parts = config, open_weights(folder, config), kernels or select_kernels(2), quantize
        self.model = (
            EncoderLoader(*parts).encoder() if isinstance(config, EncoderConfig) else Loader(*parts).decoder()
        )
        self.reports = []
        slots = 16 if config.state_bytes else 0
        self.engine = PoolingEngine(self.model, pages, self.reports.append, state_slots=slots, **options)
        self._preparer = PoolingPreparer(checkpoint, Vocabulary(checkpoint.tokenizer))

    def run(self, texts, query=None):
        """Each text is a request of its own."""
        self.reports.clear()
        request = PoolingRequest(texts, query)
        prepared = self._preparer.prepare(self.checkpoint.tokenizer, request, self.model.config.positions)
        for number in range(len(texts)):
            tokens, second_text = prepared.input(number, self.model.config.positions)
            self.engine.submit(Submit(number, tokens, 0, second_text=second_text))
        while self.engine.busy:
            self.engine.step()
        assert self.reports[-1].used_pages == 0
        return {each.sequence: each for report in self.reports for each in report.progress if each.finish}

    def vectors(self, texts, query=None):
        ends = self.run(texts, query)
        rows = [bytearray(ends[number].vector) for number in range(len(texts))]
        return torch.stack([torch.frombuffer(row, dtype=torch.float32) for row in rows])

    @property
    def steps(self):
        return [report.step for report in self.reports if report.step]


@torch.no_grad()
def final_states(model, tokenizer, texts):
    return [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]


@torch.no_grad()
def logits(model, tokenizer, query, texts):
    return torch.cat([model(**tokenizer(query, text, return_tensors="pt")).logits for text in texts])
