"""Reads the rotary embedding from a transformers config."""

from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..errors import BadValue
from .config import Rope
from .config_checks import Unsupported

WITH_FACTOR = ("linear", "dynamic", "llama3")  # the other types can work it out, or need none
SCALED = (*WITH_FACTOR, "yarn", "longrope", "proportional")


def read_rope(source: Any, layer_type: str | None, head_dim: int) -> Rope:
    own = layer_type if layer_type in source.rope_parameters else None  # Gemma's differ by layer
    parameters = source.rope_parameters[own] if own else source.rope_parameters
    kind = parameters["rope_type"]
    rotated = int(head_dim * parameters.get("partial_rotary_factor", 1))
    if not parameters.get("rope_theta"):
        raise BadValue("rope_theta", parameters.get("rope_theta"), "should be a positive number")
    if kind == "proportional" and head_dim % 2:
        raise BadValue("head_dim", head_dim, "should be even")
    if kind != "proportional" and rotated % 2:
        raise BadValue("head_dim times partial_rotary_factor", rotated, "should be even")
    if kind == "default":
        return Rope(tuple(parameters["rope_theta"] ** (-i / rotated) for i in range(0, rotated, 2)))
    if kind not in ROPE_INIT_FUNCTIONS:
        raise BadValue("rope_type", kind, f"should be default or one of {', '.join(ROPE_INIT_FUNCTIONS)}")
    if kind not in SCALED:
        raise Unsupported(f"its RoPE is of type {kind}")
    if kind in WITH_FACTOR and not parameters.get("factor"):
        raise BadValue("RoPE's factor", parameters.get("factor"), "should be a positive number")
    if kind == "longrope":
        return long_rope(source, own, parameters, rotated)
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](source, layer_type=own)
    if kind == "proportional":  # the rest of its frequencies are 0
        return Rope(tuple(frequencies[: rotated // 2].tolist()), scale, spread=True)
    return Rope(tuple(frequencies.tolist()), scale)


def long_rope(source: Any, layer_type: str | None, parameters: dict[str, Any], rotated: int) -> Rope:
    for key in ("short_factor", "long_factor"):
        count = len(parameters.get(key) or ())
        if count != rotated // 2:
            raise BadValue(f"the length of {key}", count, f"should be {rotated // 2}")
    original = parameters["original_max_position_embeddings"]
    short, scale = ROPE_INIT_FUNCTIONS["longrope"](source, layer_type=layer_type, seq_len=original)
    long, _ = ROPE_INIT_FUNCTIONS["longrope"](source, layer_type=layer_type, seq_len=original + 1)
    return Rope(tuple(short.tolist()), scale, tuple(long.tolist()), short_positions=original)
