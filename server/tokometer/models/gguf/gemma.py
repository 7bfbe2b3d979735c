"""How Gemma 3 and Gemma 4 differ from a dense Llama, as a GGUF file records it."""

from dataclasses import replace

from ..config import DecoderConfig, LayerConfig
from ..rules import Count, CountOrZero, NotNegative
from .header import damage
from .layers import head_dims, sliding_layers, with_every_layer, with_experts, with_layers
from .metadata import Metadata
from .names import ROPE_DIVISORS
from .rope import DEFAULT_BASE, Base, plain_rope, proportional_rope

PERIOD = 6  # every sixth layer sees the whole context
GEMMA3_27B_LAYERS = 62
SHARED_KV_KEY = "attention.shared_kv_layers"


def as_gemma(config: DecoderConfig, attention_scale: float) -> DecoderConfig:
    return replace(
        config,
        gate="gelu_tanh",
        attention_scale=attention_scale,
        embedding_scale=config.width**0.5,
        qk_norm=True,
        post_norms=True,
    )


def with_windows(keys: Metadata, config: DecoderConfig, window: int, head_dim: int) -> DecoderConfig:
    """The layers with a window have a RoPE of their own, which is never scaled."""
    rope = plain_rope(keys.get("rope.freq_base_swa", Base, DEFAULT_BASE), head_dim)
    sliding = sliding_layers(keys, config.depth, PERIOD)
    return with_layers(config, sliding, window=window, rope=rope, head_dim=head_dim)


def gemma3(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    if window := keys.get("attention.sliding_window", CountOrZero):
        config = with_windows(keys, config, window, config.head_dim)
    # No key holds the scale of the queries, and only the largest model differs in it.
    query_width = config.width / config.heads if config.depth == GEMMA3_27B_LAYERS else config.head_dim
    return as_gemma(config, query_width**-0.5)


def has_tensor(keys: Metadata, index: int, module: str) -> bool:
    return f"blk.{index}.{module}.weight" in keys.header.tensors


def with_own_shapes(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    kv_heads = keys.by_layer("attention.head_count_kv", list[Count] | Count, config.depth)
    if any(config.heads % count for count in kv_heads):
        raise keys.bad("attention.head_count_kv", f"should divide the number of heads, {config.heads}")
    mlp_widths = keys.by_layer("feed_forward_length", list[Count] | Count, config.depth)
    layers = []
    for index, layer in enumerate(config.layers):
        # No key says which layers have one projection for keys and values. Those with a window never do.
        only_keys = has_tensor(keys, index, "attn_k") and not has_tensor(keys, index, "attn_v")
        shaped = replace(layer, kv_heads=kv_heads[index], mlp_width=mlp_widths[index])
        layers.append(replace(shaped, keys_as_values=only_keys and not layer.window))
    return replace(config, layers=tuple(layers))


def reading_earlier_cache(keys: Metadata, layer: LayerConfig, owners: tuple[LayerConfig, ...]) -> LayerConfig:
    """It reads the cache of the last owner of its kind: with a window, or without."""
    alike = [index for index, owner in enumerate(owners) if owner.window == layer.window]
    if not alike or owners[alike[-1]].kv_heads != layer.kv_heads:
        raise keys.bad(SHARED_KV_KEY, "one of them has no earlier layer of its kind, whose cache to read")
    return replace(layer, kv_source=alike[-1], keys_as_values=False)


def with_shared_kv(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    """The last layers have no keys and values of their own."""
    first_shared = max(0, config.depth - keys.get(SHARED_KV_KEY, CountOrZero, 0))
    owners = config.layers[:first_shared]
    readers = [reading_earlier_cache(keys, layer, owners) for layer in config.layers[first_shared:]]
    return replace(config, layers=(*owners, *readers))


def gemma4(keys: Metadata, config: DecoderConfig) -> DecoderConfig:
    if ROPE_DIVISORS not in keys.header.tensors:  # the only record of how much of a head turns
        raise damage(keys.header.path, f"it has no tensor {ROPE_DIVISORS}")
    config = with_every_layer(config, rope=proportional_rope(config.layers[0].rope))
    sliding_head_dim, _ = head_dims(keys, config.head_dim, suffix="_swa")
    config = with_windows(keys, config, keys.require("attention.sliding_window", Count), sliding_head_dim)
    config = with_shared_kv(keys, with_own_shapes(keys, config))
    if keys.get("expert_count", CountOrZero):
        width = keys.uniform("expert_feed_forward_length", Count)
        config = with_experts(keys, config, width, beside_mlp=True)
    return replace(
        as_gemma(config, attention_scale=1.0),
        value_norm=True,
        layer_scalars=has_tensor(keys, 0, "layer_output_scale"),
        per_layer_width=keys.get("embedding_length_per_layer_input", CountOrZero, 0),
        logit_cap=keys.get("final_logit_softcapping", NotNegative, 0.0),
    )
