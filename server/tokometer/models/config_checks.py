"""Checks that a config's values fit together. Each alone has passed the rules in rules.py."""

from typing import Any

from ..errors import BadValue


class Unsupported(Exception):
    """Our decoder lacks something that the model needs."""


def active_experts(source: Any, count: int | None, key: str = "num_experts_per_tok") -> int:
    active: int = getattr(source, key)
    if not active or active > (count or 0):
        raise BadValue(key, active, f"should be from 1 to the number of experts, {count}")
    return active


def check_divides(source: Any, groups_key: str, heads_key: str) -> None:
    groups = getattr(source, groups_key)
    heads = getattr(source, heads_key)
    if not groups or heads % groups:
        raise BadValue(groups_key, groups, f"should divide {heads_key}, which is {heads}")


def check_layer_lists(source: Any, has_delta: bool) -> None:
    kinds = getattr(source, "layer_types", None) or ()
    if "linear_attention" in kinds and not has_delta:
        raise BadValue("layer_types", kinds, f"{source.model_type} has no linear attention")
    if hasattr(source, "no_rope_layers") and len(source.no_rope_layers) < source.num_hidden_layers:
        raise BadValue("no_rope_layers", source.no_rope_layers, "should have an entry for each layer")


def check_alike(source: Any, but_for: tuple[str, ...] = ()) -> None:
    """Any config may give some of its layers other values, under per_layer_config."""
    if differing := set(source.per_layer_attributes or ()) - set(but_for):
        raise Unsupported(f"its layers differ in {', '.join(sorted(differing))}")
