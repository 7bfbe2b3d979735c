"""Weight formats: how each is packed, and how a kernel reads it back as 16-bit floats.

Each GROUP inputs of an int8 or int4 row share a 16-bit scale. Kernels read two groups a step: an int4 byte
holds a weight of each, and their scales fill one 32-bit word, the least that can be fetched ahead.
GGML's blocks have a layout of their own, in `block_layout`.
"""

from types import MappingProxyType
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ..interface import Matrix, Quantization
from .block_decoder import load_block_group
from .block_layout import layout_of
from .gpu import ceil_div
from .steps import GROUP, STEP

LEVEL_BITS = MappingProxyType({"int8": 8, "int4": 4})
PACK_WEIGHTS = 1 << 24  # widened to f32 at a time, which bounds the memory that loading needs
# Where int4 may put a group's extreme weight. Past -8 it is clipped, and the others get finer steps.
INT4_EXTREMES = (-7.0, -7.5, -8.0, -8.5, -9.0, -9.5, -10.0)
INT8_LARGEST = 127
EMBED_ROWS = 16


class Stored(NamedTuple):
    values: Tensor  # [outputs, inputs], with quantised rows padded to whole steps
    scales: Tensor | None  # [steps, outputs] of int32, or for blocks [steps, words, outputs]
    bits: int


def nearest_levels(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    limit = 1 << (bits - 1)
    return (groups / scales).nan_to_num_(0).round_().clamp_(-limit, limit - 1)


def int4_scales(groups: Tensor) -> Tensor:
    """Try several roundings of each group, and keep the least-squares scale of the closest."""
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    best = torch.zeros_like(extreme)
    most_explained = torch.zeros_like(extreme)
    for level in INT4_EXTREMES:
        levels = nearest_levels(groups, extreme / level, bits=4)
        product = (levels * groups).sum(-1, keepdim=True)
        scales = product / levels.square().sum(-1, keepdim=True).clamp_(min=1)
        best = torch.where(scales * product > most_explained, scales, best)
        most_explained = torch.maximum(most_explained, scales * product)
    return best


def quantise(weight: Tensor, bits: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % STEP.value))
    groups = groups.unflatten(1, (-1, 2, GROUP.value))
    scales = groups.abs().amax(-1, keepdim=True) / INT8_LARGEST if bits == 8 else int4_scales(groups)
    scales = scales.to(dtype)
    levels = nearest_levels(groups, scales, bits).to(torch.int8)
    if bits == 4:
        low, high = (levels + 8).byte().unbind(2)  # from 0 to 15; `widen_nibbles` takes the 8 off
        levels = low | high << 4
    return levels.flatten(1), scales.flatten(1).view(torch.int32).T


def store(weight: Tensor, quantize: Quantization | None, dtype: torch.dtype, device: str) -> Stored:
    if not quantize:
        return Stored(weight.to(device, dtype, copy=True).contiguous(), scales=None, bits=16)
    bits = LEVEL_BITS[quantize]
    parts = weight.split(ceil_div(PACK_WEIGHTS, weight.shape[1]))
    values, scales = zip(*(quantise(part.to(device), bits, dtype) for part in parts), strict=True)
    return Stored(torch.cat(values), torch.cat(scales, dim=1).contiguous(), bits)


@triton.jit
def load_step(
    values: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    step: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    LAYOUT: tl.constexpr = None,
) -> tuple[tl.tensor, tl.tensor]:
    """A step's two groups of weights for these outputs, each [outputs, GROUP]. Only blocks have a layout."""
    rows = outputs.to(tl.int64)[:, None]
    columns = tl.arange(0, GROUP)[None, :]
    if LAYOUT is not None:
        first = load_block_group(values, scales, outputs, step, 0, OUTPUTS, INPUTS, LAYOUT).to(DTYPE)
        second = load_block_group(values, scales, outputs, step, 1, OUTPUTS, INPUTS, LAYOUT).to(DTYPE)
    elif BITS == 16:
        first, second = load_pair(values + rows * INPUTS, step, INPUTS)
    else:
        BYTES: tl.constexpr = STEP * BITS // 8
        at = values + rows * ((INPUTS + STEP - 1) // STEP * BYTES) + (step * BYTES + columns)
        levels = tl.load(at)
        if BITS == 8:
            low = levels.to(DTYPE)
            high = tl.load(at + GROUP).to(DTYPE)
        else:
            low = widen_nibbles(levels.to(tl.uint16) & 15, DTYPE)
            high = widen_nibbles(levels.to(tl.uint16) >> 4, DTYPE)
        both = tl.load(scales + step * OUTPUTS + outputs)[:, None]
        first = low * both.to(tl.int16).to(DTYPE, bitcast=True)
        second = high * (both >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return first, second


@triton.jit
def widen_nibbles(nibbles: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """nibbles - 8. Set into a float whose last bit is worth 1, they need no conversion instruction."""
    UNIT: tl.constexpr = 0x4300 if DTYPE.is_bf16() else 0x6400  # 128 and 1024
    zero = tl.full((), UNIT + 8, tl.uint16).to(DTYPE, bitcast=True)
    return (nibbles | UNIT).to(DTYPE, bitcast=True) - zero


@triton.jit
def load_pair(rows: tl.tensor, step: tl.tensor, INPUTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A step's two groups from a column of pointers to 16-bit rows, with zeros past their end."""
    inputs = step * STEP + tl.arange(0, GROUP)[None, :]
    if INPUTS // STEP * STEP == INPUTS:
        first, second = tl.load(rows + inputs), tl.load(rows + inputs + GROUP)
    else:
        first = tl.load(rows + inputs, inputs < INPUTS, 0.0)
        second = tl.load(rows + inputs + GROUP, inputs + GROUP < INPUTS, 0.0)
    return first, second


@triton.jit(do_not_specialize=["count"])
def embed_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    count: int,
    scale: float,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    LAYOUT: tl.constexpr = None,
) -> None:
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    step = tl.program_id(1)
    chosen = tl.load(tokens + rows, rows < count, 0)
    groups = load_step(values, scales, chosen, step, OUTPUTS, INPUTS, BITS, out.dtype.element_ty, LAYOUT)
    for half in tl.static_range(2):
        inputs = step * STEP + half * GROUP + tl.arange(0, GROUP)[None, :]
        inside = (rows < count)[:, None] & (inputs < INPUTS)
        tl.store(out + rows[:, None] * INPUTS + inputs, groups[half].to(tl.float32) * scale, inside)


def embed(table: Matrix, tokens: Tensor, out: Tensor, scale: float) -> None:
    if not isinstance(table.storage, Stored):
        raise ValueError("an embedding must have one format")
    values, scales, bits = table.storage
    count = len(tokens)
    embed_kernel[ceil_div(count, EMBED_ROWS), ceil_div(table.inputs, STEP.value)](
        values,
        scales,
        tokens,
        out,
        count=count,
        scale=float(scale),
        OUTPUTS=table.outputs,
        INPUTS=table.inputs,
        BITS=bits,
        TILE_ROWS=EMBED_ROWS,
        LAYOUT=layout_of(table.format),
    )
