"""A random Llama, large enough to launch each kind of kernel that a real one does."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, TokenizersBackend

WIDTH = 128
HEADS = 2
END = "<|end|>"


def save_tiny_model(folder: Path) -> None:
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), END]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    backend.decoder = decoders.ByteLevel()
    TokenizersBackend(tokenizer_object=backend, eos_token=END).save_pretrained(folder)

    LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokens.index(END),
    ).save_pretrained(folder)

    attention = [f"self_attn.{letter}_proj" for letter in "qkvo"]
    mlp = [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {
        "embed_tokens": (len(tokens), WIDTH),
        **{f"layers.0.{name}": (WIDTH, WIDTH) for name in (*attention, *mlp)},
    }
    generator = torch.Generator().manual_seed(0)
    weights = {name: torch.randn(shape, generator=generator) / WIDTH**0.5 for name, shape in shapes.items()}
    for norm in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        weights[norm] = torch.ones(WIDTH)
    save_file(
        {f"model.{name}.weight": weight.bfloat16() for name, weight in weights.items()},
        folder / "model.safetensors",
    )
