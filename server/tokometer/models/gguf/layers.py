"""What several families do to the layers of a config."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from ..config import MAX_HEAD_DIM, DecoderConfig, ExpertsConfig
from ..rules import MAX_LAYERS, Count, Switch
from .header import refusal
from .metadata import Metadata

MAX_DELTA_DIM = 256  # that the kernels take

Flags = Annotated[list[Switch], Field(max_length=MAX_LAYERS)]


def is_nth(index: int, period: int) -> bool:
    return (index + 1) % period == 0


def check_head_width(keys: Metadata, width: int, most: int = MAX_HEAD_DIM) -> None:
    if not 0 < width <= most:
        raise refusal(keys.header.path, f"its heads are {width} wide, and the kernels take 1 to {most}")


def head_dims(keys: Metadata, usual: int, partly_rotated: bool = False, suffix: str = "") -> tuple[int, int]:
    """A head's width, and how much of it RoPE turns. The keys of layers with a window may have a suffix."""
    head_dim = keys.get(f"attention.key_length{suffix}", Count, usual)
    check_head_width(keys, head_dim)
    value_key = f"attention.value_length{suffix}"
    if keys.get(value_key, Count, usual) != head_dim:
        raise keys.bad(value_key, f"should equal the length of a key, {head_dim}")
    rotated_key = f"rope.dimension_count{suffix}"
    rotated = keys.get(rotated_key, Count, head_dim)
    if rotated % 2 or rotated > head_dim or (rotated < head_dim and not partly_rotated):
        rule = "at most" if partly_rotated else "equal to"
        raise keys.bad(rotated_key, f"should be even, and {rule} a head's width, {head_dim}")
    return head_dim, rotated


def layer_flags(keys: Metadata, key: str, count: int) -> list[bool]:
    return [bool(flag) for flag in keys.by_layer(key, Flags, count)[:count]]


def sliding_layers(keys: Metadata, count: int, usual_period: int) -> list[bool]:
    """Which layers have a window. The file lists them, or says that every nth has none."""
    key = "attention.sliding_window_pattern"
    pattern = keys.get(key, Flags | Count, usual_period)
    if isinstance(pattern, list):
        return layer_flags(keys, key, count)
    return [not is_nth(index, pattern) for index in range(count)]


def with_layers(config: DecoderConfig, chosen: list[bool], **changes: Any) -> DecoderConfig:
    pairs = zip(config.layers, chosen, strict=True)
    return replace(
        config, layers=tuple(replace(layer, **changes) if pick else layer for layer, pick in pairs)
    )


def with_every_layer(config: DecoderConfig, **changes: Any) -> DecoderConfig:
    return with_layers(config, [True] * config.depth, **changes)


def with_experts(keys: Metadata, config: DecoderConfig, width: int, **traits: Any) -> DecoderConfig:
    """`traits` are further fields of ExpertsConfig."""
    count = keys.require("expert_count", Count)
    active = keys.require("expert_used_count", Count)
    if active > count:
        raise keys.bad("expert_used_count", f"there are only {count} experts")
    config = replace(config, experts=ExpertsConfig(count, active, width, **traits))
    return with_every_layer(config, routed=True)
