"""Works out the rotary embedding that a GGUF file describes."""

import logging
from typing import Annotated, Literal

from pydantic import Field
from transformers import LlamaConfig

from ..config import Rope
from ..families import read_rope
from ..files import Number
from ..rules import NotNegative, Positions, Positive, Switch
from .data import read_floats
from .header import damage
from .metadata import Metadata
from .names import ROPE_DIVISORS

DEFAULT_BASE = 10_000.0
Base = Annotated[Number, Field(gt=1)]

# For each of transformers' YaRN parameters, its key under rope.scaling, and its rule.
YARN_OPTIONS = (
    ("beta_fast", "yarn_beta_fast", Positive),
    ("beta_slow", "yarn_beta_slow", Positive),
    ("truncate", "yarn_truncate", Switch),
)
# The converter writes two settings under this key: one replaces YaRN's scale, and the other multiplies it.
AMBIGUOUS_FACTOR = "rope.scaling.yarn_attn_factor"

log = logging.getLogger(__name__)


def plain_rope(base: float, rotated: int) -> Rope:
    return Rope(tuple(base ** (-i / rotated) for i in range(0, rotated, 2)))


def yarn(keys: Metadata, base: float, factor: float, rotated: int) -> Rope:
    if AMBIGUOUS_FACTOR in keys:
        log.warning("%s: %s is ignored, as it is in llama.cpp", keys.header.path, AMBIGUOUS_FACTOR)
    positions = keys.require("context_length", Positions)
    parameters = {
        "rope_type": "yarn",
        "rope_theta": base,
        "factor": factor,
        "original_max_position_embeddings": keys.get(
            "rope.scaling.original_context_length", Positions, positions
        ),
    }
    for name, key, rule in YARN_OPTIONS:
        if f"rope.scaling.{key}" in keys:
            parameters[name] = keys.require(f"rope.scaling.{key}", rule)
    one_head = {"hidden_size": rotated, "num_attention_heads": 1, "head_dim": rotated}
    source = LlamaConfig.from_dict(
        one_head | {"max_position_embeddings": positions, "rope_parameters": parameters}
    )
    return read_rope(source, None, rotated)


def stored_divisors(keys: Metadata, count: int) -> list[float]:
    tensor = keys.header.tensors.get(ROPE_DIVISORS)
    if not tensor:
        return [1.0] * count
    if tensor.shape != (count,) or not (divisors := read_floats(ROPE_DIVISORS, tensor)).gt(0).all():
        raise damage(tensor.path, f"{ROPE_DIVISORS} should hold {count} positive numbers")
    return divisors.tolist()


def scaled_rope(keys: Metadata, rotated: int) -> Rope:
    """The RoPE of the layers that see the whole context, over `rotated` dimensions of a head."""
    base = keys.get("rope.freq_base", Base, DEFAULT_BASE)
    kind = keys.get("rope.scaling.type", Literal["none", "linear", "yarn"], "linear")
    older_factor = keys.get("rope.scale_linear", NotNegative, 0)
    factor = keys.get("rope.scaling.factor", NotNegative, older_factor) or 1.0
    rope = yarn(keys, base, factor, rotated) if kind == "yarn" else plain_rope(base, rotated)
    stretch = factor if kind == "linear" else 1.0
    pairs = zip(rope.frequencies, stored_divisors(keys, rotated // 2), strict=True)
    return Rope(
        frequencies=tuple(frequency / stretch / divisor for frequency, divisor in pairs),
        scale=rope.scale * keys.get("rope.scaling.attn_factor", Positive, 1.0),
    )
