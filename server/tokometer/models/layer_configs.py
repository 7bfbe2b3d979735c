"""Reads what differs between the layers of one model from a transformers config."""

from dataclasses import replace
from typing import Any

from ..errors import BadValue
from .config import LayerConfig, Rope
from .config_checks import Unsupported, check_divides
from .rope import read_rope

SHAPE_BY_LAYER = ("head_dim", "num_key_value_heads")  # in which Gemma 4's layers may differ


def read_head_dim(source: Any) -> int:
    head_dim: int = getattr(source, "head_dim", None) or source.hidden_size // source.num_attention_heads
    return head_dim


def read_window(source: Any) -> int | None:
    window: int | None = getattr(source, "sliding_window", None)
    if window and window < 0:
        raise BadValue("sliding_window", window, "should be positive, or 0 or null for no window")
    if not window or window >= source.max_position_embeddings:  # Phi-3.5 and 4 say "none" that way
        return None
    return window


def read_layer(source: Any, index: int, has_experts: bool) -> LayerConfig:
    kind = source.layer_types[index] if getattr(source, "layer_types", None) else None
    # Despite its name, SmolLM3's list holds 1 for the layers that do rotate.
    rotates = source.no_rope_layers[index] if hasattr(source, "no_rope_layers") else True
    if source.model_type == "granitemoehybrid":  # in another family's config this key is a leftover
        rotates = source.position_embedding_type == "rope"
    sparse_step = getattr(source, "decoder_sparse_step", 1)  # every nth layer has experts
    dense = index in getattr(source, "mlp_only_layers", ()) or (index + 1) % sparse_step != 0
    return LayerConfig(
        rope=read_rope(source, kind, read_head_dim(source)) if rotates else Rope(()),
        window=read_window(source) if kind in (None, "sliding_attention") else None,
        recurrent=kind == "linear_attention",
        routed=has_experts and not dense,
    )


def kv_sources(source: Any) -> list[int | None]:
    """Gemma 4's last layers each read the cache of the last layer of their type before them all."""
    kinds = source.layer_types
    shared = source.num_kv_shared_layers
    owners = max(0, len(kinds) - shared)
    last_of_kind = {kind: index for index, kind in enumerate(kinds[:owners])}
    if set(kinds) - set(last_of_kind):
        raise BadValue("num_kv_shared_layers", shared, "should leave a layer of each type with its own keys")
    return [None if index < owners else last_of_kind[kind] for index, kind in enumerate(kinds)]


def gemma4_layers(source: Any, has_experts: bool) -> tuple[LayerConfig, ...]:
    layers: list[LayerConfig] = []
    for index, kv_source in enumerate(kv_sources(source)):
        own = source.per_layer_config[index]
        for key in SHAPE_BY_LAYER:  # the rules do not reach into per_layer_config
            if getattr(own, key) < 1:
                raise BadValue(f"layer {index}'s {key}", getattr(own, key), "should be positive")
        check_divides(own, "num_key_value_heads", "num_attention_heads")
        doubled = source.use_double_wide_mlp and kv_source is not None
        layer = replace(
            read_layer(own, index, has_experts),
            kv_source=kv_source,
            keys_as_values=source.attention_k_eq_v and source.layer_types[index] != "sliding_attention",
            head_dim=read_head_dim(own),
            kv_heads=own.num_key_value_heads,
            mlp_width=2 * source.intermediate_size if doubled else None,
        )
        if not layer.rope.spread and 2 * len(layer.rope.frequencies) != layer.head_dim:
            raise Unsupported("it rotates a part of each head, but not proportionally")
        read = layer if kv_source is None else layers[kv_source]
        if (read.head_dim, read.kv_heads) != (layer.head_dim, layer.kv_heads):
            raise Unsupported(f"layer {index} has other heads than layer {kv_source}, whose keys it reads")
        layers.append(layer)
    return tuple(layers)
