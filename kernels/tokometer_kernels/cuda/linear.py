"""Products: cuBLAS for 16-bit weights, and a kernel that widens quantised ones as it reads them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Activation, ClampedGate, Matrix
from .block_layout import WORD_BYTES, Layout, layout_of
from .gpu import Gpu, ceil_div
from .matrices import parts_of
from .rowwise import finish
from .steps import GROUP, STEP
from .weights import load_pair, load_step

PROGRAMS_PER_PROCESSOR = 4  # enough loads in flight to fill the memory bus
LEAST_STEPS = 2  # of a split
LEAST_STAGES = 2  # fewer would fetch nothing ahead; they fit even where the cautious estimate says not
MOST_STAGES = 4
FEW_ROWS = 16  # up to this, one small tile holds them all
MANY_ROWS = 256  # above this, tiles are large and the inputs are not split
TALL_TILE_SHARED_BYTES = 192 << 10  # with more shared memory than this, a large tile has twice the rows
ACTIVATION_BYTES = 2
STEP_SCALE_BYTES = 4  # an output's two 16-bit scales


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    most_splits: int

    def stages(self, gpu: Gpu, bits: int, layout: Layout | None = None) -> int:
        """How many steps' operands are in shared memory at once."""
        activations = STEP.value * self.rows * ACTIVATION_BYTES
        if layout:  # a narrow plane is fetched with repeats, a byte for each weight of a group
            planes = [each for each in (layout.low_bits, layout.high_bits) if each]
            weights = self.outputs * sum(max(GROUP.value, STEP.value * each // 8) for each in planes)
            scales = self.outputs * layout.words * WORD_BYTES
        else:
            weights = STEP.value * (self.outputs * bits // 8)
            scales = self.outputs * STEP_SCALE_BYTES
        widened = STEP.value * self.outputs * ACTIVATION_BYTES if layout or bits == 4 else 0
        fitting = (gpu.shared_bytes - widened) // (activations + weights + scales)
        return max(LEAST_STAGES, min(MOST_STAGES, fitting))


def tile_for(gpu: Gpu, rows: int) -> Tile:
    if rows <= FEW_ROWS:
        return Tile(rows=16, outputs=64, warps=4, most_splits=8)
    if rows <= MANY_ROWS:
        return Tile(rows=64, outputs=64, warps=4, most_splits=4)
    if gpu.shared_bytes > TALL_TILE_SHARED_BYTES:
        return Tile(rows=128, outputs=128, warps=8, most_splits=1)
    return Tile(rows=64, outputs=128, warps=8, most_splits=1)


@triton.jit
def multiply_tile(
    x: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    LAYOUT: tl.constexpr = None,
) -> tl.tensor:
    """[outputs, rows]. The weights are on the left, the side that tensor cores take from registers."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    x_rows = x + rows.to(tl.int64)[:, None] * INPUTS
    outputs = tl.minimum(outputs, OUTPUTS - 1)
    total = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    for step in range(first_step, end_step):
        first, second = load_step(values, scales, outputs, step, OUTPUTS, INPUTS, BITS, DTYPE, LAYOUT)
        x_first, x_second = load_pair(x_rows, step, INPUTS)
        total = tl.dot(first, tl.trans(x_first), total)
        total = tl.dot(second, tl.trans(x_second), total)
    return total


@triton.jit(do_not_specialize=["count"])
def quantised_kernel(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    parts: tl.tensor,
    count: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    LAYOUT: tl.constexpr = None,
    OTHER_OUTPUTS: tl.constexpr = 0,  # of the matrix's other parts, which share the rows of the result
) -> None:
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    split = tl.program_id(2)
    first, end = split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS
    total = multiply_tile(
        x, tl.minimum(rows, count - 1), values, scales, outputs, first, end, OUTPUTS, INPUTS, BITS, LAYOUT
    )
    at = parts + (rows.to(tl.int64)[None, :] * SPLITS + split) * (OUTPUTS + OTHER_OUTPUTS) + outputs[:, None]
    tl.store(at, total, (rows < count)[None, :] & (outputs < OUTPUTS)[:, None])


def quantised_product(gpu: Gpu, x: Tensor, matrix: Matrix) -> Tensor:
    """[rows, splits, outputs]. Few rows make few tiles, so the inputs are split among more programs.

    Each part of the matrix takes one launch, also a part of floats.
    """
    rows = len(x)
    parts = parts_of(matrix)
    sizes = [part.outputs for part in parts]
    tile = tile_for(gpu, rows)
    splits = min(
        tile.most_splits,
        ceil_div(PROGRAMS_PER_PROCESSOR * gpu.processors, ceil_div(max(sizes), tile.outputs)),
        ceil_div(matrix.inputs, LEAST_STEPS * STEP.value),
    )
    sums = x.new_empty(rows, splits, matrix.outputs, dtype=torch.float32 if splits > 1 else x.dtype)
    for part, columns in zip(parts, sums.split(sizes, dim=-1), strict=True):
        values, scales, bits = part.storage
        layout = layout_of(part.format)
        quantised_kernel[ceil_div(rows, tile.rows), ceil_div(part.outputs, tile.outputs), splits](
            x,
            values,
            scales,
            columns,
            count=rows,
            OUTPUTS=part.outputs,
            INPUTS=matrix.inputs,
            BITS=bits,
            SPLITS=splits,
            TILE_ROWS=tile.rows,
            TILE_OUTPUTS=tile.outputs,
            LAYOUT=layout,
            OTHER_OUTPUTS=matrix.outputs - part.outputs,
            num_warps=tile.warps,
            num_stages=tile.stages(gpu, bits, layout),
        )
    return sums


def multiply(
    gpu: Gpu,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    scale: float = 1.0,
    add: bool = False,
    activation: Activation | None = None,
    clamp: ClampedGate | None = None,
) -> None:
    """out = scale * f(x @ matrix.T + bias), or out += that. f is as in `finish`."""
    first, *others = parts_of(matrix)
    values, scales, _ = first.storage
    if others or scales is not None:
        finish(quantised_product(gpu, x, matrix), matrix, out, scale, add, activation, clamp)
    elif matrix.gate or activation or matrix.bias is not None or out.dtype != x.dtype:
        finish(torch.mm(x, values.T)[:, None], matrix, out, scale, add, activation, clamp)
    else:  # cuBLAS adds the residual as it writes, which saves a pass
        out.addmm_(x, values.T, beta=1 if add else 0, alpha=scale)
