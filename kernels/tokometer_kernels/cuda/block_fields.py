"""Takes GGML's blocks apart, so that every type can be put together again in one layout.

Each function takes [..., the bytes of a block] of uint8, on any device, and rounds nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

SIGN_BIT = 0x80  # flipping it adds 128 to a signed byte


class Fields(NamedTuple):
    """Blocks' numbers, in the order of their weights. All are uint8: an f16 is two, any other number one."""

    levels: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    units: Tensor | None = None  # two f16, of which integer scales and offsets are multiples


def shifts_of(bits: int, device: torch.device) -> Tensor:
    """Where a byte holds numbers of this width, as a column."""
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)[:, None]


def unpacked(data: Tensor, bits: int, run: int) -> Tensor:
    """A byte for each number. Each `run` bytes give all their lowest bits first, and then the next."""
    numbers: Tensor = data.unflatten(-1, (-1, 1, run)) >> shifts_of(bits, data.device)
    return numbers.flatten(-3) & ((1 << bits) - 1)


def packed(numbers: Tensor, bits: int, run: int) -> Tensor:
    """The inverse of `unpacked`. It takes the lowest bits of each number."""
    numbers = numbers.unflatten(-1, (-1, 8 // bits, run)) & ((1 << bits) - 1)
    return (numbers << shifts_of(bits, numbers.device)).sum(-2, dtype=torch.uint8).flatten(-2)


def lone_unit(unit: Tensor) -> Tensor:
    """The units of a type that has no offsets."""
    return torch.cat((unit, torch.zeros_like(unit)), dim=-1)


def q8_0(blocks: Tensor) -> Fields:
    scale, levels = blocks.split((2, 32), dim=-1)
    return Fields(levels ^ SIGN_BIT, scale)


def scaled_nibbles(blocks: Tensor) -> Fields:
    """Q4_0, IQ4_NL and MXFP4, which differ in what their scales and levels mean."""
    scale, levels = blocks.tensor_split((-16,), dim=-1)
    return Fields(unpacked(levels, bits=4, run=16), scale)


def q4_1(blocks: Tensor) -> Fields:
    scale, offset, levels = blocks.split((2, 2, 16), dim=-1)
    return Fields(unpacked(levels, bits=4, run=16), scale, offset)


def q5_0(blocks: Tensor) -> Fields:
    scale, high, low = blocks.split((2, 4, 16), dim=-1)
    return Fields(unpacked(low, bits=4, run=16) | unpacked(high, bits=1, run=1) << 4, scale)


def q5_1(blocks: Tensor) -> Fields:
    scale, offset, high, low = blocks.split((2, 2, 4, 16), dim=-1)
    return Fields(unpacked(low, bits=4, run=16) | unpacked(high, bits=1, run=1) << 4, scale, offset)


def q2_k(blocks: Tensor) -> Fields:
    pairs, levels, units = blocks.split((16, 64, 4), dim=-1)
    scales, offsets = unpacked(pairs, bits=4, run=16).chunk(2, dim=-1)
    return Fields(unpacked(levels, bits=2, run=32), scales, offsets, units)


def q3_k(blocks: Tensor) -> Fields:
    high, low, low_scales, high_scales, unit = blocks.split((32, 64, 8, 4, 2), dim=-1)
    levels = unpacked(low, bits=2, run=32) | unpacked(high, bits=1, run=32) << 2
    scales = unpacked(low_scales, bits=4, run=8) | unpacked(high_scales, bits=2, run=4) << 4
    return Fields(levels, scales, units=lone_unit(unit))


def six_bit_pairs(data: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight offsets from 12 bytes.

    The first four of each have a byte. The others have a nibble, and the two spare bits of those bytes.
    """
    whole, nibbles = data.split((8, 4), dim=-1)
    early_scales, early_offsets = (whole & 0b111111).chunk(2, dim=-1)
    late_scales, late_offsets = (unpacked(nibbles, bits=4, run=4) | (whole >> 6) << 4).chunk(2, dim=-1)
    return torch.cat((early_scales, late_scales), dim=-1), torch.cat((early_offsets, late_offsets), dim=-1)


def q4_k(blocks: Tensor) -> Fields:
    units, pairs, levels = blocks.split((4, 12, 128), dim=-1)
    scales, offsets = six_bit_pairs(pairs)
    return Fields(unpacked(levels, bits=4, run=32), scales, offsets, units)


def q5_k(blocks: Tensor) -> Fields:
    units, pairs, high, low = blocks.split((4, 12, 32, 128), dim=-1)
    levels = unpacked(low, bits=4, run=32) | unpacked(high, bits=1, run=32) << 4
    scales, offsets = six_bit_pairs(pairs)
    return Fields(levels, scales, offsets, units)


def q6_k(blocks: Tensor) -> Fields:
    low, high, scales, unit = blocks.split((128, 64, 16, 2), dim=-1)
    levels = unpacked(low, bits=4, run=64) | unpacked(high, bits=2, run=32) << 4
    return Fields(levels, scales ^ SIGN_BIT, units=lone_unit(unit))


def iq4_xs(blocks: Tensor) -> Fields:
    unit, high_scales, low_scales, levels = blocks.split((2, 2, 4, 128), dim=-1)
    scales = unpacked(low_scales, bits=4, run=1) | unpacked(high_scales, bits=2, run=1) << 4
    return Fields(unpacked(levels, bits=4, run=16), scales, units=lone_unit(unit))
