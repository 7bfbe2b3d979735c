"""Works out the rotary embedding that a GGUF file describes."""

import logging
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field
from transformers import LlamaConfig

from ..config import Rope
from ..files import Number
from ..rope import read_rope
from ..rules import NotNegative, Positions, Positive, Switch
from .data import read_floats
from .header import damage, refusal
from .metadata import Metadata
from .names import LONG_DIVISORS, ROPE_DIVISORS, SHORT_DIVISORS

DEFAULT_BASE = 10_000.0
Base = Annotated[Number, Field(gt=1)]

# For each of transformers' YaRN parameters, its key under rope.scaling, and its rule.
YARN_OPTIONS = (
    ("beta_fast", "yarn_beta_fast", Positive),
    ("beta_slow", "yarn_beta_slow", Positive),
    ("truncate", "yarn_truncate", Switch),
    ("mscale_all_dim", "yarn_log_multiplier", NotNegative),
)
# The converter writes two settings under this key: one replaces YaRN's scale, and the other multiplies it.
AMBIGUOUS_FACTOR = "rope.scaling.yarn_attn_factor"
LEAST_FREQUENCY = 1e-20  # the converter divides by 1e30 the frequencies of the pairs that do not turn

log = logging.getLogger(__name__)


def plain_rope(base: float, rotated: int) -> Rope:
    return Rope(tuple(base ** (-i / rotated) for i in range(0, rotated, 2)))


def original_context(keys: Metadata) -> int:
    """The context that the model was trained on before it was stretched."""
    positions = keys.require("context_length", Positions)
    original: int = keys.get("rope.scaling.original_context_length", Positions, positions)
    return original


def yarn(keys: Metadata, base: float, factor: float, rotated: int, truncate: bool) -> Rope:
    if AMBIGUOUS_FACTOR in keys:
        log.warning("%s: %s is ignored, as it is in llama.cpp", keys.header.path, AMBIGUOUS_FACTOR)
    positions = keys.require("context_length", Positions)
    parameters = {
        "rope_type": "yarn",
        "rope_theta": base,
        "factor": factor,
        "original_max_position_embeddings": original_context(keys),
        "truncate": truncate,
        "mscale": 1.0,  # no key holds it, and it counts only beside mscale_all_dim
    }
    for name, key, rule in YARN_OPTIONS:
        if f"rope.scaling.{key}" in keys:
            parameters[name] = keys.require(f"rope.scaling.{key}", rule)
    one_head = {"hidden_size": rotated, "num_attention_heads": 1, "head_dim": rotated}
    source = LlamaConfig.from_dict(
        one_head | {"max_position_embeddings": positions, "rope_parameters": parameters}
    )
    return read_rope(source, None, rotated)


def divided(keys: Metadata, name: str, frequencies: tuple[float, ...]) -> tuple[float, ...]:
    """By the divisors in the tensor of this name, if the file has it."""
    tensor = keys.header.tensors.get(name)
    if not tensor:
        return frequencies
    count = len(frequencies)
    if tensor.shape != (count,) or not (divisors := read_floats(name, tensor)).gt(0).all():
        raise damage(tensor.path, f"{name} should hold {count} positive numbers")
    pairs = zip(frequencies, divisors.tolist(), strict=True)
    return tuple(frequency / divisor for frequency, divisor in pairs)


def scaled_rope(keys: Metadata, rotated: int, truncate: bool = True) -> Rope:
    """The RoPE of the layers that see the whole context, over `rotated` dimensions of a head.

    `truncate` says whether YaRN's ramp ends on whole dimensions, if the file does not.
    """
    base = keys.get("rope.freq_base", Base, DEFAULT_BASE)
    kind = keys.get("rope.scaling.type", Literal["none", "linear", "yarn"], "linear")
    older_factor = keys.get("rope.scale_linear", NotNegative, 0)
    factor = keys.get("rope.scaling.factor", NotNegative, older_factor) or 1.0
    rope = yarn(keys, base, factor, rotated, truncate) if kind == "yarn" else plain_rope(base, rotated)
    stretch = factor if kind == "linear" else 1.0
    return Rope(
        frequencies=tuple(each / stretch for each in divided(keys, ROPE_DIVISORS, rope.frequencies)),
        scale=rope.scale * keys.get("rope.scaling.attn_factor", Positive, 1.0),
    )


def proportional_rope(rope: Rope) -> Rope:
    """Without the last frequencies if they turn nothing, which makes the table smaller."""
    frequencies = list(rope.frequencies)
    while len(frequencies) > 1 and frequencies[-1] < LEAST_FREQUENCY:
        frequencies.pop()
    return replace(rope, frequencies=tuple(frequencies), spread=True)


def long_rope(keys: Metadata, rope: Rope) -> Rope:
    """With LongRoPE's two sets of frequencies, if the file has their divisors."""
    missing = [name for name in (SHORT_DIVISORS, LONG_DIVISORS) if name not in keys.header.tensors]
    if not missing:
        return replace(
            rope,
            frequencies=divided(keys, SHORT_DIVISORS, rope.frequencies),
            long_frequencies=divided(keys, LONG_DIVISORS, rope.frequencies),
            short_positions=original_context(keys),
        )
    if len(missing) == 1 or "rope.scaling.attn_factor" in keys:
        raise refusal(keys.header.path, f"it has only a part of LongRoPE, without the tensor {missing[0]}")
    return rope
