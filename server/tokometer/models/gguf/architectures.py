"""Turns a GGUF file's metadata into our config. Where a key is absent, llama.cpp's default holds."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from pydantic import StrictStr

from ..config import DecoderConfig, LayerConfig
from ..files import Integer
from ..rules import Count, CountOrZero, Fraction, Layers, Positions
from . import families, gemma
from .header import Header, damage, refusal
from .layers import head_dims
from .metadata import Metadata
from .names import GGUF_EMBEDDING, GGUF_HEAD
from .ollama import ollama_cause, ollama_signs
from .rope import scaled_rope

# Keys for what most families do not do, each with the one value that it may then have.
NEUTRAL_VALUES = MappingProxyType(
    {
        "attention.causal": True,
        "attention.clamp_kqv": 0,
        "attention.max_alibi_bias": 0,
        "attention.temperature_scale": 0,
        "attn_logit_softcapping": 0,
        "final_logit_softcapping": 0,
        "rope.scaling.alpha": 0,
        "rope.scaling.yarn_ext_factor": 1,
    }
)


@dataclass(frozen=True)
class Architecture:
    """What a `general.architecture` stands for. Norms are stored with any offset added."""

    adapt: Callable[[Metadata, DecoderConfig], DecoderConfig]  # from the config of a dense Llama
    reads: tuple[str, ...] = ()  # the keys of NEUTRAL_VALUES that `adapt` honours
    partly_rotated: bool = False  # RoPE may turn less than a whole head
    shapes_by_layer: bool = False  # `adapt` gives each layer its own KV heads and MLP width


ARCHITECTURES: Mapping[str, Architecture] = MappingProxyType(
    {
        "llama": Architecture(families.llama),
        "mistral3": Architecture(families.mistral3, reads=("attention.temperature_scale",)),
        "smollm3": Architecture(families.smollm3),
        "phi3": Architecture(families.phi3, partly_rotated=True),
        "qwen2": Architecture(lambda _, config: config),
        "qwen3": Architecture(families.qwen3),
        "qwen3moe": Architecture(families.qwen3_moe),
        "gemma3": Architecture(gemma.gemma3),
        "gemma4": Architecture(gemma.gemma4, reads=("final_logit_softcapping",), shapes_by_layer=True),
        "gpt-oss": Architecture(families.gpt_oss),
        "granite": Architecture(families.granite),
        "granitemoe": Architecture(families.granite),
        "qwen35": Architecture(families.qwen3_5, partly_rotated=True),
        "qwen35moe": Architecture(families.qwen3_5_moe, partly_rotated=True),
    }
)


def served_architecture(header: Header) -> str:
    general = Metadata(header, "general.")
    kind = general.get("type", StrictStr, "model")
    if kind != "model":
        raise refusal(
            header.path, f"it is of the type {reprlib.repr(kind)}; give the file of the model itself"
        )
    name: str = general.require("architecture", StrictStr)
    if name not in ARCHITECTURES:
        cause = f"its architecture is {reprlib.repr(name)}, and GGUF is read for {', '.join(ARCHITECTURES)}"
        raise refusal(header.path, f"{cause}. Its safetensors may still be served")
    return name


def check_plain(keys: Metadata, architecture: Architecture) -> None:
    """Refuses a file that needs more than the keys that are read here."""
    header = keys.header
    if signs := ollama_signs(header.metadata, header.tensors):
        raise refusal(header.path, ollama_cause(signs))
    if keys.get("pooling_type", Integer, 0) > 0:
        raise refusal(header.path, "it is an embedding or reranking model, not a causal language model")
    for key, neutral in NEUTRAL_VALUES.items():
        if key not in architecture.reads and keys.get(key, Any, neutral) != neutral:
            raise keys.bad(key, f"only {neutral} is supported")


def layer_count(keys: Metadata) -> int:
    """Without the layers for multi-token prediction, which come last."""
    blocks: int = keys.require("block_count", Layers)
    predictors: int = keys.get("nextn_predict_layers", CountOrZero, 0)
    if predictors >= blocks:
        raise keys.bad("nextn_predict_layers", f"there are only {blocks} layers")
    return blocks - predictors


def gguf_config(header: Header) -> DecoderConfig:
    """Raises StartupError, naming the key, for a model that our decoder would not run rightly."""
    name = served_architecture(header)
    architecture = ARCHITECTURES[name]
    keys = Metadata(header, f"{name}.")
    check_plain(keys, architecture)
    if GGUF_EMBEDDING not in header.tensors:
        raise damage(header.path, f"it has no tensor {GGUF_EMBEDDING}")
    width = keys.require("embedding_length", Count)
    heads = keys.uniform("attention.head_count", Count)
    of_all_layers = keys.largest if architecture.shapes_by_layer else keys.uniform
    kv_heads = of_all_layers("attention.head_count_kv", Count) if "attention.head_count_kv" in keys else heads
    if heads % kv_heads:
        raise keys.bad("attention.head_count_kv", f"should divide the number of heads, {heads}")
    head_dim, rotated = head_dims(keys, width // heads, architecture.partly_rotated)
    dense_llama = DecoderConfig(
        architecture=name,
        layers=(LayerConfig(scaled_rope(keys, rotated)),) * layer_count(keys),
        vocabulary=header.tensors[GGUF_EMBEDDING].shape[0],
        positions=keys.require("context_length", Positions),
        width=width,
        mlp_width=of_all_layers("feed_forward_length", CountOrZero) if "feed_forward_length" in keys else 0,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=keys.require("attention.layer_norm_rms_epsilon", Fraction),
        gate="silu",
        tied_embeddings=GGUF_HEAD not in header.tensors,
        attention_scale=head_dim**-0.5,
    )
    return architecture.adapt(keys, dense_llama)
