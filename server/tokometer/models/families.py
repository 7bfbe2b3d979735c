"""Turns a transformers config into ours."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from transformers.activations import ACT2FN

from tokometer_kernels.interface import ClampedGate, Gate

from ..errors import BadValue
from .config import MAX_HEAD_DIM, DecoderConfig, DeltaConfig, ExpertsConfig, FallbackConfig, QueryScaling
from .config_checks import Unsupported, active_experts, check_alike, check_divides, check_layer_lists
from .fallback_config import fallback_config
from .layer_configs import SHAPE_BY_LAYER, gemma4_layers, read_head_dim, read_layer

Traits = dict[str, Any]  # fields of DecoderConfig, by name

GATES: Mapping[str, Gate] = MappingProxyType({"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"})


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


def gemma4(source: Any) -> Traits:
    """Its `unified` form has neither experts nor embeddings for each layer, nor keys for them."""
    check_alike(source, but_for=SHAPE_BY_LAYER)
    if source.use_bidirectional_attention == "all":
        raise Unsupported("it has bidirectional attention")
    traits = {
        "attention_scale": 1.0,
        "embedding_scale": source.hidden_size**0.5,
        "qk_norm": True,
        "value_norm": True,
        "post_norms": True,
        "layer_scalars": True,
        "logit_cap": source.final_logit_softcapping or 0.0,
    }
    if source.model_type == "gemma4_text":
        traits |= per_layer_embeddings(source) | experts_beside_mlp(source)
    return traits | {"layers": gemma4_layers(source, "experts" in traits)}


def per_layer_embeddings(source: Any) -> Traits:
    if not source.hidden_size_per_layer_input:
        return {}
    if source.vocab_size_per_layer_input != source.vocab_size:
        raise Unsupported("its layers' embeddings have another vocabulary than the model")
    if GATES.get(source.hidden_activation) == "silu":
        raise Unsupported("its layers' embeddings are gated by silu")
    return {"per_layer_width": source.hidden_size_per_layer_input}


def experts_beside_mlp(source: Any) -> Traits:
    if not source.enable_moe_block:
        return {}
    active = active_experts(source, source.num_experts, "top_k_experts")
    width = source.moe_intermediate_size
    if not width:
        raise BadValue("moe_intermediate_size", width, "should be positive in a model with experts")
    return {"experts": ExpertsConfig(source.num_experts, active, width, beside_mlp=True)}


def gpt_oss(source: Any) -> Traits:
    clamp = ClampedGate(limit=source.swiglu_limit, alpha=source.swiglu_alpha)
    return {"experts": replace(mixtral(source)["experts"], interleaved=True, clamp=clamp), "sinks": True}


def ministral3(source: Any) -> Traits:
    beta = source.rope_parameters.get("llama_4_scaling_beta")
    span = source.rope_parameters.get("original_max_position_embeddings")
    if beta and not span:
        raise BadValue("original_max_position_embeddings", span, "should be given with llama_4_scaling_beta")
    return {"query_scaling": QueryScaling(beta, span)} if beta else {}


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
# Biases are read wherever a checkpoint has them, and tensors under any of their names in tensor_names.py.
FAMILIES: Mapping[str, Callable[[Any], Traits]] = MappingProxyType(
    {
        "llama": lambda _: {},
        "mistral": lambda _: {},
        "ministral": lambda _: {},
        "ministral3": ministral3,
        "phi3": lambda _: {},
        "smollm3": lambda _: {},
        "qwen2": lambda _: {},
        "qwen3": lambda _: {"qk_norm": True},
        "gemma3_text": gemma3,
        "gemma4_text": gemma4,
        "gemma4_unified_text": gemma4,
        "granite": granite,
        "granitemoehybrid": dense_granite_hybrid,
        "mixtral": mixtral,
        "gpt_oss": gpt_oss,
        "granitemoe": lambda source: granite(source) | mixtral(source),
        "qwen3_moe": lambda source: qwen_experts(source, renormalise=source.norm_topk_prob),
        "qwen3_5_text": qwen3_5,
        "qwen3_5_moe_text": lambda source: (
            qwen3_5(source) | qwen_experts(source, shared_width=source.shared_expert_intermediate_size)
        ),
    }
)


def decoder_config(source: Any) -> DecoderConfig:
    """Read the config as Llama's, then apply its family's traits. Raises Unsupported if it cannot."""
    if source.model_type not in FAMILIES:
        raise Unsupported(f"Tokometer has no forward pass of its own for {source.model_type}")
    family = FAMILIES[source.model_type]
    if family is not gemma4:
        check_alike(source)
    traits = family(source)
    source = source.per_layer_config[0]  # where the layers differ, the model has no values of its own
    activation = getattr(source, "hidden_activation", None) or source.hidden_act
    if activation not in ACT2FN:
        key = "hidden_activation" if hasattr(source, "hidden_activation") else "hidden_act"
        raise BadValue(key, activation, "should be an activation that transformers knows")
    if activation not in GATES:
        raise Unsupported(f"its activation is {activation}")
    check_divides(source, "num_key_value_heads", "num_attention_heads")
    check_layer_lists(source, "delta" in traits)
    head_dim = read_head_dim(source)
    layers = (read_layer(source, index, "experts" in traits) for index in range(source.num_hidden_layers))
    llama = {
        "architecture": source.model_type,
        "layers": traits.get("layers") or tuple(layers),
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
    config = DecoderConfig(**llama | traits)
    if any(config.shape_of(layer).head_dim > MAX_HEAD_DIM for layer in config.layers):
        raise Unsupported(f"it has heads wider than {MAX_HEAD_DIM}")
    return config


def model_config(source: Any) -> DecoderConfig | FallbackConfig:
    """Raises BadValue for values that do not fit together. Each alone has passed the rules in rules.py."""
    try:
        return decoder_config(source)
    except Unsupported as reason:
        return fallback_config(source, str(reason))
