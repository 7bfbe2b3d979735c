"""Turns a GGUF file's metadata into our config. Where a key is absent, llama.cpp's default holds."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Annotated, Any

from pydantic import Field, StrictStr

from ..config import DecoderConfig, DeltaConfig, ExpertsConfig, LayerConfig, Rope
from ..files import Integer
from ..rules import MAX_LAYERS, Count, CountOrZero, Fraction, Layers, NotNegative, Positions, Positive, Switch
from .header import Header, damage, refusal
from .metadata import Metadata
from .names import GGUF_EMBEDDING, GGUF_HEAD
from .rope import DEFAULT_BASE, Base, plain_rope, scaled_rope

MAX_HEAD_DIM = 256  # what the kernels take
GEMMA_PERIOD = 6  # every sixth layer sees the whole context
GEMMA_27B_LAYERS = 62
SMOLLM3_PERIOD = 4  # every fourth layer has no positions
QWEN_PERIOD = 4  # every fourth layer has attention

# Keys for what our decoder does not do, each with the one value that it may have.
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
        "rope.scaling.yarn_log_multiplier": 0,
    }
)
# Ollama's own converter writes these, and with them other meanings for keys and tensors.
OLLAMA_KEYS = ("rope.global.freq_base", "rope.local.freq_base", "ssm.v_head_reordered")
OLLAMA_TENSORS = ("v.", "mm.", "mtp.")

Flags = Annotated[list[Switch], Field(max_length=MAX_LAYERS)]


def is_nth(index: int, period: int) -> bool:
    return (index + 1) % period == 0


def too_wide(keys: Metadata, head_dim: int) -> Exception:
    return refusal(
        keys.header.path, f"its heads are {head_dim} wide, and the kernels take 1 to {MAX_HEAD_DIM}"
    )


def layer_flags(keys: Metadata, key: str, count: int) -> list[bool]:
    flags = keys.require(key, Flags)
    if len(flags) < count:
        raise keys.bad(key, f"should have an entry for each of the {count} layers")
    return [bool(flag) for flag in flags[:count]]


def with_layers(config: DecoderConfig, chosen: list[bool], **changes: Any) -> DecoderConfig:
    pairs = zip(config.layers, chosen, strict=True)
    return replace(
        config, layers=tuple(replace(layer, **changes) if pick else layer for layer, pick in pairs)
    )


def with_experts(keys: Metadata, config: DecoderConfig, width: int, shared_width: int = 0) -> DecoderConfig:
    count = keys.require("expert_count", Count)
    active = keys.require("expert_used_count", Count)
    if active > count:
        raise keys.bad("expert_used_count", f"there are only {count} experts")
    config = replace(config, experts=ExpertsConfig(count, active, width, shared_width=shared_width))
    return with_layers(config, [True] * len(config.layers), routed=True)


def llama(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    """Mixtral, and Mistral before its Small 3.1, are written as Llama."""
    return with_experts(keys, config, config.mlp_width) if keys.get("expert_count", CountOrZero) else config


def smollm3(_: Metadata, config: DecoderConfig) -> DecoderConfig:
    unrotated = [is_nth(index, SMOLLM3_PERIOD) for index in range(len(config.layers))]
    return with_layers(config, unrotated, rope=Rope(()))


def qwen3(_: Metadata, config: DecoderConfig) -> DecoderConfig:
    return replace(config, qk_norm=True)


def qwen3_moe(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    return with_experts(keys, qwen3(keys, config), keys.uniform("expert_feed_forward_length", Count))


def gemma3(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    count = len(config.layers)
    if window := keys.get("attention.sliding_window", CountOrZero):
        pattern_key = "attention.sliding_window_pattern"
        pattern = keys.get(pattern_key, Flags | Count, GEMMA_PERIOD)
        if isinstance(pattern, list):
            sliding = layer_flags(keys, pattern_key, count)
        else:
            sliding = [not is_nth(index, pattern) for index in range(count)]
        rope = plain_rope(keys.get("rope.freq_base_swa", Base, DEFAULT_BASE), config.head_dim)
        config = with_layers(config, sliding, window=window, rope=rope)
    # No key holds the scale of the queries, and only the largest model differs in it.
    query_width = config.width / config.heads if count == GEMMA_27B_LAYERS else config.head_dim
    return replace(
        config,
        gate="gelu_tanh",
        attention_scale=query_width**-0.5,
        embedding_scale=config.width**0.5,
        qk_norm=True,
        post_norms=True,
    )


def granite(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    """Granite 4 without Mamba layers is written as Granite 3. A scale of 0 means that there is none."""
    if keys.get("expert_count", CountOrZero) and keys.get("expert_shared_feed_forward_length", CountOrZero):
        raise refusal(keys.header.path, "it has a shared MLP beside its experts; serve its safetensors")
    if not keys.get("rope.scaling.finetuned", Switch, True):  # Granite's switch for RoPE
        config = with_layers(config, [True] * len(config.layers), rope=Rope(()))
    return replace(
        llama(keys, config),
        attention_scale=keys.get("attention.scale", NotNegative) or config.attention_scale,
        embedding_scale=keys.get("embedding_scale", NotNegative) or 1.0,
        residual_scale=keys.get("residual_scale", NotNegative) or 1.0,
        logit_scale=1 / keys.require("logit_scale", Positive),
    )


def qwen3_5(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    key_heads = keys.require("ssm.group_count", Count)
    value_heads = keys.require("ssm.time_step_rank", Count)
    values = keys.require("ssm.inner_size", Count)
    if value_heads % key_heads or values % value_heads:
        raise keys.bad("ssm.time_step_rank", "should be a multiple of group_count, and divide inner_size")
    delta = DeltaConfig(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=keys.require("ssm.state_size", Count),
        value_dim=values // value_heads,
        taps=keys.require("ssm.conv_kernel", Count),
        tiled=True,
    )
    if (widest := max(delta.key_dim, delta.value_dim)) > MAX_HEAD_DIM:
        raise too_wide(keys, widest)
    count = len(config.layers)
    if "attention.recurrent_layers" in keys:
        recurrent = layer_flags(keys, "attention.recurrent_layers", count)
    else:
        period = keys.get("full_attention_interval", Count, QWEN_PERIOD)
        recurrent = [not is_nth(index, period) for index in range(count)]
    config = replace(config, delta=delta, qk_norm=True, gated_attention=True)
    return with_layers(config, recurrent, recurrent=True)


def qwen3_5_moe(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    width = keys.uniform("expert_feed_forward_length", Count)
    shared_width = keys.require("expert_shared_feed_forward_length", Count)
    return with_experts(keys, qwen3_5(keys, config), width, shared_width)


# For each general.architecture, how it differs from a dense Llama. Norms are stored with any offset added.
ARCHITECTURES: Mapping[str, Callable[[Metadata, DecoderConfig], DecoderConfig]] = MappingProxyType(
    {
        "llama": llama,
        "mistral3": llama,
        "smollm3": smollm3,
        "qwen2": lambda _, config: config,
        "qwen3": qwen3,
        "qwen3moe": qwen3_moe,
        "gemma3": gemma3,
        "granite": granite,
        "granitemoe": granite,
        "qwen35": qwen3_5,
        "qwen35moe": qwen3_5_moe,
    }
)
PARTLY_ROTATED = ("qwen35", "qwen35moe")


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


def check_plain(keys: Metadata) -> None:
    """Refuses a file that needs more than the keys that are read here."""
    header = keys.header
    signs = [key for key in OLLAMA_KEYS if key in keys]
    signs += [name for name in header.tensors if name.startswith(OLLAMA_TENSORS) or name.endswith(".ssm_dt")]
    if signs:
        cause = f"it is in Ollama's own dialect of GGUF (it has {signs[0]})"
        raise refusal(header.path, f"{cause}; serve the model from the Hub, as owner/repo:Q4_K_M")
    if keys.get("pooling_type", Integer, 0) > 0:
        raise refusal(header.path, "it is an embedding or reranking model, not a causal language model")
    for key, neutral in NEUTRAL_VALUES.items():
        if keys.get(key, Any, neutral) != neutral:
            raise keys.bad(key, f"only {neutral} is supported")


def layer_count(keys: Metadata) -> int:
    """Without the layers for multi-token prediction, which come last."""
    blocks: int = keys.require("block_count", Layers)
    predictors: int = keys.get("nextn_predict_layers", CountOrZero, 0)
    if predictors >= blocks:
        raise keys.bad("nextn_predict_layers", f"there are only {blocks} layers")
    return blocks - predictors


def head_dims(keys: Metadata, architecture: str, usual: int) -> tuple[int, int]:
    """A head's width, and how much of it RoPE turns."""
    head_dim = keys.get("attention.key_length", Count, usual)
    if not 0 < head_dim <= MAX_HEAD_DIM:
        raise too_wide(keys, head_dim)
    if keys.get("attention.value_length", Count, usual) != head_dim:
        raise keys.bad("attention.value_length", f"should equal the length of a key, {head_dim}")
    rotated = keys.get("rope.dimension_count", Count, head_dim)
    may_differ = architecture in PARTLY_ROTATED
    if rotated % 2 or rotated > head_dim or (rotated < head_dim and not may_differ):
        rule = "at most" if may_differ else "equal to"
        raise keys.bad("rope.dimension_count", f"should be even, and {rule} a head's width, {head_dim}")
    return head_dim, rotated


def gguf_config(header: Header) -> DecoderConfig:
    """Raises StartupError, naming the key, for a model that our decoder would not run rightly."""
    architecture = served_architecture(header)
    keys = Metadata(header, f"{architecture}.")
    check_plain(keys)
    if GGUF_EMBEDDING not in header.tensors:
        raise damage(header.path, f"it has no tensor {GGUF_EMBEDDING}")
    width = keys.require("embedding_length", Count)
    heads = keys.uniform("attention.head_count", Count)
    kv_heads = keys.uniform("attention.head_count_kv", Count) if "attention.head_count_kv" in keys else heads
    if heads % kv_heads:
        raise keys.bad("attention.head_count_kv", f"should divide the number of heads, {heads}")
    head_dim, rotated = head_dims(keys, architecture, width // heads)
    dense_llama = DecoderConfig(
        architecture=architecture,
        layers=(LayerConfig(scaled_rope(keys, rotated)),) * layer_count(keys),
        vocabulary=header.tensors[GGUF_EMBEDDING].shape[0],
        positions=keys.require("context_length", Positions),
        width=width,
        mlp_width=keys.uniform("feed_forward_length", CountOrZero) if "feed_forward_length" in keys else 0,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=keys.require("attention.layer_norm_rms_epsilon", Fraction),
        gate="silu",
        tied_embeddings=GGUF_HEAD not in header.tensors,
        attention_scale=head_dim**-0.5,
    )
    return ARCHITECTURES[architecture](keys, dense_llama)
