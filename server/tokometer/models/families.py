"""Turns a transformers config into ours."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokometer_kernels.interface import Gate

from ..errors import BadValue
from .config import (
    BYTES_32_BIT,
    DecoderConfig,
    DeltaConfig,
    ExpertsConfig,
    FallbackConfig,
    LayerConfig,
    Rope,
)

Traits = dict[str, Any]  # fields of DecoderConfig, by name

GATES: Mapping[str, Gate] = MappingProxyType({"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"})
UNSTATED_POSITIONS = 8192  # for a model without positions, such as Mamba


class Unsupported(Exception):
    """Our decoder lacks something that the model needs."""


def gemma3(source: Any) -> Traits:
    if source.attn_logit_softcapping or source.final_logit_softcapping or source.use_bidirectional_attention:
        raise Unsupported("it has soft-capping or bidirectional attention")
    return {
        "attention_scale": source.query_pre_attn_scalar**-0.5,
        "embedding_scale": source.hidden_size**0.5,
        "norm_offset": 1.0,
        "qk_norm": True,
        "post_norms": True,
    }


def granite(source: Any) -> Traits:
    return {
        "attention_scale": source.attention_multiplier,
        "embedding_scale": source.embedding_multiplier,
        "residual_scale": source.residual_multiplier,
        "logit_scale": 1 / source.logits_scaling,
    }


def dense_granite_hybrid(source: Any) -> Traits:
    if source.num_local_experts or not set(source.layer_types) <= {"attention", "full_attention"}:
        raise Unsupported("it has Mamba layers, or a shared MLP beside its experts")
    if source.position_embedding_type not in ("rope", "nope", None):
        raise BadValue("position_embedding_type", source.position_embedding_type, "should be rope or nope")
    return granite(source) | {"mlp_width": source.shared_intermediate_size}


def active_experts(source: Any, count: int | None) -> int:
    active: int = source.num_experts_per_tok
    if not active or active > (count or 0):
        raise BadValue("num_experts_per_tok", active, f"should be from 1 to the number of experts, {count}")
    return active


def check_divides(source: Any, groups_key: str, heads_key: str) -> None:
    groups = getattr(source, groups_key)
    heads = getattr(source, heads_key)
    if not groups or heads % groups:
        raise BadValue(groups_key, groups, f"should divide {heads_key}, which is {heads}")


def mixtral(source: Any) -> Traits:
    count = source.num_local_experts
    return {"experts": ExpertsConfig(count, active_experts(source, count), source.intermediate_size)}


def qwen_experts(source: Any, **traits: Any) -> Traits:
    shape = (source.num_experts, active_experts(source, source.num_experts), source.moe_intermediate_size)
    return {"experts": ExpertsConfig(*shape, **traits), "qk_norm": True}


def qwen3_5(source: Any) -> Traits:
    check_divides(source, "linear_num_key_heads", "linear_num_value_heads")
    delta = DeltaConfig(
        key_heads=source.linear_num_key_heads,
        value_heads=source.linear_num_value_heads,
        key_dim=source.linear_key_head_dim,
        value_dim=source.linear_value_head_dim,
        taps=source.linear_conv_kernel_dim,
    )
    return {"delta": delta, "norm_offset": 1.0, "qk_norm": True, "gated_attention": True}


# For each model_type, how it differs from Llama. A multimodal model is listed under that of its text part.
# An entry may raise Unsupported, which sends the model to transformers' forward pass.
# Biases are read wherever a checkpoint has them.
FAMILIES: Mapping[str, Callable[[Any], Traits]] = MappingProxyType(
    {
        "llama": lambda _: {},
        "mistral": lambda _: {},
        "smollm3": lambda _: {},
        "qwen2": lambda _: {},
        "qwen3": lambda _: {"qk_norm": True},
        "gemma3_text": gemma3,
        "granite": granite,
        "granitemoehybrid": dense_granite_hybrid,
        "mixtral": mixtral,
        "granitemoe": lambda source: granite(source) | mixtral(source),
        "qwen3_moe": lambda source: qwen_experts(source, renormalise=source.norm_topk_prob),
        "qwen3_5_text": qwen3_5,
        "qwen3_5_moe_text": lambda source: (
            qwen3_5(source) | qwen_experts(source, shared_width=source.shared_expert_intermediate_size)
        ),
    }
)


def read_rope(source: Any, layer_type: str | None, head_dim: int) -> Rope:
    own = layer_type if layer_type in source.rope_parameters else None  # Gemma's differ by layer
    parameters = source.rope_parameters[own] if own else source.rope_parameters
    kind = parameters["rope_type"]
    rotated = int(head_dim * parameters.get("partial_rotary_factor", 1))
    if not parameters.get("rope_theta"):
        raise BadValue("rope_theta", parameters.get("rope_theta"), "should be a positive number")
    if rotated % 2:
        raise BadValue("head_dim times partial_rotary_factor", rotated, "should be even")
    if kind == "default":
        return Rope(tuple(parameters["rope_theta"] ** (-i / rotated) for i in range(0, rotated, 2)))
    if kind not in ROPE_INIT_FUNCTIONS:
        raise BadValue("rope_type", kind, f"should be default or one of {', '.join(ROPE_INIT_FUNCTIONS)}")
    if kind not in ("linear", "dynamic", "llama3", "yarn"):
        raise Unsupported(f"its RoPE is of type {kind}")
    if kind != "yarn" and not parameters.get("factor"):  # YaRN can work its factor out
        raise BadValue("RoPE's factor", parameters.get("factor"), "should be a positive number")
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](source, layer_type=own)
    return Rope(tuple(frequencies.tolist()), scale)


def read_window(source: Any) -> int | None:
    window = getattr(source, "sliding_window", None)
    if window and window < 0:
        raise BadValue("sliding_window", window, "should be positive, or 0 or null for no window")
    return window or None


def read_layer(source: Any, index: int, head_dim: int, has_experts: bool) -> LayerConfig:
    kind = source.layer_types[index] if getattr(source, "layer_types", None) else None
    # Despite its name, SmolLM3's list holds 1 for the layers that do rotate.
    rotates = source.no_rope_layers[index] if hasattr(source, "no_rope_layers") else True
    if source.model_type == "granitemoehybrid":  # in another family's config this key is a leftover
        rotates = source.position_embedding_type == "rope"
    sparse_step = getattr(source, "decoder_sparse_step", 1)  # every nth layer has experts
    dense = index in getattr(source, "mlp_only_layers", ()) or (index + 1) % sparse_step != 0
    return LayerConfig(
        rope=read_rope(source, kind, head_dim) if rotates else Rope(()),
        window=read_window(source) if kind in (None, "sliding_attention") else None,
        recurrent=kind == "linear_attention",
        routed=has_experts and not dense,
    )


def check_layer_lists(source: Any, has_delta: bool) -> None:
    kinds = getattr(source, "layer_types", None) or ()
    if "linear_attention" in kinds and not has_delta:
        raise BadValue("layer_types", kinds, f"{source.model_type} has no linear attention")
    if hasattr(source, "no_rope_layers") and len(source.no_rope_layers) < source.num_hidden_layers:
        raise BadValue("no_rope_layers", source.no_rope_layers, "should have an entry for each layer")


def decoder_config(source: Any) -> DecoderConfig:
    """Read the config as Llama's, then apply its family's traits. Raises Unsupported if it cannot."""
    if source.model_type not in FAMILIES:
        raise Unsupported(f"Tokometer has no forward pass of its own for {source.model_type}")
    traits = FAMILIES[source.model_type](source)
    activation = getattr(source, "hidden_activation", None) or source.hidden_act
    if activation not in ACT2FN:
        key = "hidden_activation" if hasattr(source, "hidden_activation") else "hidden_act"
        raise BadValue(key, activation, "should be an activation that transformers knows")
    if activation not in GATES:
        raise Unsupported(f"its activation is {activation}")
    check_divides(source, "num_key_value_heads", "num_attention_heads")
    check_layer_lists(source, "delta" in traits)
    head_dim = getattr(source, "head_dim", None) or source.hidden_size // source.num_attention_heads
    layers = (
        read_layer(source, index, head_dim, "experts" in traits) for index in range(source.num_hidden_layers)
    )
    llama = {
        "architecture": source.model_type,
        "layers": tuple(layers),
        "vocabulary": source.vocab_size,
        "positions": source.max_position_embeddings,
        "width": source.hidden_size,
        "mlp_width": getattr(source, "intermediate_size", 0),
        "heads": source.num_attention_heads,
        "kv_heads": source.num_key_value_heads,
        "head_dim": head_dim,
        "norm_eps": source.rms_norm_eps,
        "gate": GATES[activation],
        "tied_embeddings": getattr(source, "tie_word_embeddings", False),
        "attention_scale": head_dim**-0.5,
    }
    return DecoderConfig(**llama | traits)


def fallback_config(source: Any, reason: str) -> FallbackConfig:
    def stated(*names: str, otherwise: int) -> int:
        values = (getattr(source, name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), otherwise)

    heads = stated("num_attention_heads", otherwise=1)
    head_dim = stated("head_dim", otherwise=stated("hidden_size", otherwise=heads) // heads)
    kv_width = stated("num_key_value_heads", otherwise=heads) * head_dim
    layers = stated("num_hidden_layers", otherwise=1)
    return FallbackConfig(
        architecture=source.model_type,
        vocabulary=source.vocab_size,
        positions=stated("max_position_embeddings", "max_seq_len", otherwise=UNSTATED_POSITIONS),
        kv_bytes_per_token=layers * 2 * kv_width * BYTES_32_BIT,  # a key and a value
        moe=stated("num_experts_per_tok", otherwise=0) > 0,
        reason=reason,
    )


def model_config(source: Any) -> DecoderConfig | FallbackConfig:
    """Raises BadValue for values that do not fit together. Each alone has passed the rules in rules.py."""
    try:
        return decoder_config(source)
    except Unsupported as reason:
        return fallback_config(source, str(reason))
