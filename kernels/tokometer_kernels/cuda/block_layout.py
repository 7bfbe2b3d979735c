"""One lossless layout for all of GGML's block types, whose own odd sizes would allow no wide loads.

A weight is scale * level + offset, and a span of 16 or 32 weights shares its scale and offset.
A step of a row is stored in two tensors:

- `values`, [outputs, steps * level bytes]: a plane of the levels' low bits, and then one of any high bits.
  In a plane of n bytes, weight i is in byte i % n, so neighbouring weights are in neighbouring bytes.
- `scales`, [steps, words, outputs] of int32: the spans' scales, then any offsets, then any units.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..blocks import Blocks, block_size
from . import block_fields
from .block_fields import Fields, packed
from .gpu import ceil_div
from .steps import STEP

STEP_WEIGHTS: int = STEP.value
WORD_BYTES = 4
REPACK_WEIGHTS = 1 << 24  # taken apart at a time, which bounds the memory that loading needs
CODEBOOK_ZERO = 128
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class Layout:
    """What one type keeps in the layout. Kernels take it as a constant, and are compiled for each."""

    low_bits: int
    high_bits: int = 0
    zero: int = 0  # the stored level that means 0
    codebook: int = 0  # if there is one, its byte i is the level that a stored i stands for
    span: int = 32
    # An exponent e means 2 ** (e - 128). A multiple is an integer to multiply the step's unit by.
    scale: Literal["f16", "exponent", "multiple"] = "f16"
    scale_bits: int = 16
    scale_zero: int = 0  # the stored multiple that means 0
    offsets: bool = False  # they are stored as the scales are; as multiples, they are subtracted

    @property
    def level_bytes(self) -> int:
        """Of a step."""
        return STEP_WEIGHTS * (self.low_bits + self.high_bits) // 8

    @property
    def scale_words(self) -> int:
        """Those of a step's scales alone."""
        return STEP_WEIGHTS // self.span * self.scale_bits // (8 * WORD_BYTES)

    @property
    def words(self) -> int:
        """Those of a step's scales, offsets and units."""
        offset_words = self.scale_words if self.offsets else 0
        unit_words = 1 if self.scale == "multiple" else 0
        return self.scale_words + offset_words + unit_words

    @property
    def bits_per_weight(self) -> float:
        return 8 * (self.level_bytes + self.words * WORD_BYTES) / STEP_WEIGHTS


def codebook_of(levels: tuple[int, ...]) -> int:
    return int.from_bytes(bytes(level + CODEBOOK_ZERO for level in levels), "little")


IQ4_NL = Layout(low_bits=4, zero=CODEBOOK_ZERO, codebook=codebook_of(IQ4_LEVELS))
IQ4_XS = replace(IQ4_NL, scale="multiple", scale_bits=8, scale_zero=32)
MXFP4 = replace(IQ4_NL, codebook=codebook_of(FP4_DOUBLED), scale="exponent", scale_bits=8)
Q2_K = Layout(low_bits=2, span=16, scale="multiple", scale_bits=4, offsets=True)
Q3_K = Layout(low_bits=2, high_bits=1, zero=4, span=16, scale="multiple", scale_bits=8, scale_zero=32)
Q4_K = Layout(low_bits=4, scale="multiple", scale_bits=8, offsets=True)
Q6_K = Layout(low_bits=4, high_bits=2, zero=32, span=16, scale="multiple", scale_bits=8, scale_zero=128)


class BlockType(NamedTuple):
    fields: Callable[[Tensor], Fields]
    layout: Layout


BLOCK_TYPES = MappingProxyType(
    {
        "q8_0": BlockType(block_fields.q8_0, Layout(low_bits=8, zero=128)),
        "q4_0": BlockType(block_fields.scaled_nibbles, Layout(low_bits=4, zero=8)),
        "q4_1": BlockType(block_fields.q4_1, Layout(low_bits=4, offsets=True)),
        "q5_0": BlockType(block_fields.q5_0, Layout(low_bits=4, high_bits=1, zero=16)),
        "q5_1": BlockType(block_fields.q5_1, Layout(low_bits=4, high_bits=1, offsets=True)),
        "q2_k": BlockType(block_fields.q2_k, Q2_K),
        "q3_k": BlockType(block_fields.q3_k, Q3_K),
        "q4_k": BlockType(block_fields.q4_k, Q4_K),
        "q5_k": BlockType(block_fields.q5_k, replace(Q4_K, high_bits=1)),
        "q6_k": BlockType(block_fields.q6_k, Q6_K),
        "iq4_nl": BlockType(block_fields.scaled_nibbles, IQ4_NL),
        "iq4_xs": BlockType(block_fields.iq4_xs, IQ4_XS),
        "mxfp4": BlockType(block_fields.scaled_nibbles, MXFP4),
    }
)


def layout_of(format: str) -> Layout | None:
    """None for floats, int8 and int4."""
    return BLOCK_TYPES[format].layout if format in BLOCK_TYPES else None


def laid_out(fields: Fields, layout: Layout) -> tuple[Tensor, Tensor]:
    """The levels' bytes and the words, each [outputs, steps, any], from rows of whole steps."""
    levels = fields.levels.flatten(1).unflatten(1, (-1, STEP_WEIGHTS))
    steps = levels.shape[1]

    def plane(numbers: Tensor, bits: int) -> Tensor:
        return packed(numbers, bits, run=STEP_WEIGHTS * bits // 8)

    planes = [plane(levels, layout.low_bits)]
    if layout.high_bits:
        planes.append(plane(levels >> layout.low_bits, layout.high_bits))

    spans = [each for each in (fields.scales, fields.offsets) if each is not None]
    if layout.scale_bits < 8:
        spans = [packed(each, layout.scale_bits, run=1) for each in spans]
    words = [each.flatten(1).unflatten(1, (steps, -1)) for each in spans]
    if fields.units is not None:  # each step of a block gets a copy
        words.append(fields.units.repeat_interleave(steps // fields.units.shape[1], dim=1))
    return torch.cat(planes, dim=-1), torch.cat(words, dim=-1).view(torch.int32)


def repack(blocks: Blocks, device: str) -> tuple[Tensor, Tensor]:
    """`values` and `scales` on the device. Rows are padded to whole steps with blocks of zeros."""
    take_apart, layout = BLOCK_TYPES[blocks.format]
    block_weights, block_bytes = block_size(blocks.format)
    outputs, inputs = blocks.shape
    steps = ceil_div(inputs, STEP_WEIGHTS)
    padding = (steps * STEP_WEIGHTS - inputs) // block_weights * block_bytes
    values = torch.empty(outputs, steps * layout.level_bytes, dtype=torch.uint8, device=device)
    scales = torch.empty(steps, layout.words, outputs, dtype=torch.int32, device=device)
    rows_at_once = ceil_div(REPACK_WEIGHTS, inputs)
    for first in range(0, outputs, rows_at_once):
        rows = slice(first, first + rows_at_once)
        data = functional.pad(blocks.data[rows].to(device), (0, padding))
        levels, words = laid_out(take_apart(data.unflatten(1, (-1, block_bytes))), layout)
        values[rows] = levels.flatten(1)
        scales[..., rows] = words.permute(1, 2, 0)
    return values, scales
