"""How each family differs from a dense Llama, as a GGUF file records it. Gemma has a module of its own."""

from dataclasses import replace

from tokometer_kernels.interface import ClampedGate

from ..config import DecoderConfig, DeltaConfig, QueryScaling, Rope
from ..rules import Count, CountOrZero, NotNegative, Positive, Switch
from .header import refusal
from .layers import (
    MAX_DELTA_DIM,
    check_head_width,
    is_nth,
    layer_flags,
    sliding_layers,
    with_every_layer,
    with_experts,
    with_layers,
)
from .metadata import Metadata
from .rope import long_rope, original_context, scaled_rope

SMOLLM3_PERIOD = 4  # every fourth layer has no positions
QWEN_PERIOD = 4  # every fourth layer has attention
GPT_OSS_PERIOD = 2  # every second layer sees the whole context
GPT_OSS_GATE = ClampedGate(limit=7.0, alpha=1.702)  # no key holds these


def llama(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    """Mixtral, and Mistral before its Small 3.1, are written as Llama."""
    return with_experts(keys, config, config.mlp_width) if keys.get("expert_count", CountOrZero) else config


def mistral3(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    """Mistral Small 3.1 and later. Ministral 3's queries grow beyond its original context."""
    if beta := keys.get("attention.temperature_scale", NotNegative):
        config = replace(config, query_scaling=QueryScaling(beta, original_context(keys)))
    return llama(keys, config)


def phi3(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    """Phi-4 too. The window holds as in transformers, though llama.cpp ignores it."""
    window = keys.get("attention.sliding_window", CountOrZero, 0)
    rope = long_rope(keys, config.layers[0].rope)
    return with_every_layer(config, rope=rope, window=window if 0 < window < config.positions else None)


def gpt_oss(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    # The published files are older than the key that says this of its YaRN.
    config = with_every_layer(config, rope=scaled_rope(keys, config.head_dim, truncate=False))
    sliding = sliding_layers(keys, config.depth, GPT_OSS_PERIOD)
    config = with_layers(config, sliding, window=keys.require("attention.sliding_window", Count))
    width = keys.uniform("expert_feed_forward_length", Count)
    return with_experts(keys, replace(config, sinks=True), width, clamp=GPT_OSS_GATE)


def smollm3(_: Metadata, config: DecoderConfig) -> DecoderConfig:
    unrotated = [is_nth(index, SMOLLM3_PERIOD) for index in range(len(config.layers))]
    return with_layers(config, unrotated, rope=Rope(()))


def qwen3(_: Metadata, config: DecoderConfig) -> DecoderConfig:
    return replace(config, qk_norm=True)


def qwen3_moe(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    return with_experts(keys, qwen3(keys, config), keys.uniform("expert_feed_forward_length", Count))


def granite(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    """Granite 4 without Mamba layers is written as Granite 3. A scale of 0 means that there is none."""
    if keys.get("expert_count", CountOrZero) and keys.get("expert_shared_feed_forward_length", CountOrZero):
        raise refusal(keys.header.path, "it has a shared MLP beside its experts; serve its safetensors")
    if not keys.get("rope.scaling.finetuned", Switch, True):  # Granite's switch for RoPE
        config = with_every_layer(config, rope=Rope(()))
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
    check_head_width(keys, max(delta.key_dim, delta.value_dim), MAX_DELTA_DIM)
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
    return with_experts(keys, qwen3_5(keys, config), width, shared_width=shared_width)
