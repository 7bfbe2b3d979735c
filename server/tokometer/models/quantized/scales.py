"""Which weights share each scale, and the scales that are powers of two."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tokometer_kernels.blocks import Blocks, block_size

from ..quantization import Layout
from ..stored import StoredTensor
from .tensor import damaged

FLOAT_SCALES = ("f32", "bf16", "f16")
EXPONENT_SCALES = ("u8", "f8_e8m0")
EXPONENT_BIAS = 127
SMALLEST_F16_SCALE = 2**-17  # below it, f16 has fewer bits than bf16


class Tile(NamedTuple):
    """The weights that share a scale. Tiles at a matrix's far edges may be cut short."""

    rows: int
    columns: int


def tile_of(scales: StoredTensor, shape: tuple[int, ...], layouts: Iterable[Layout]) -> Tile:
    """The tile of the one layout that gives a weight of this shape these scales. Raises StartupError."""
    *stack, rows, columns = shape
    tiles = {
        Tile(min(layout.rows or rows, rows), min(layout.columns or columns, columns)) for layout in layouts
    }
    grids = {tile: (*stack, math.ceil(rows / tile.rows), math.ceil(columns / tile.columns)) for tile in tiles}
    stored = scales.shape + (1,) * (len(shape) - len(scales.shape))  # last dimensions of 1 may be left out
    fitting = [tile for tile, grid in grids.items() if grid == stored]
    if not fitting:
        implied = " or ".join(map(str, sorted(set(grids.values()))))
        raise damaged(scales.name, f"has the shape {scales.shape}, but config.json implies {implied}")
    if len(fitting) > 1:
        raise damaged(
            scales.name, f"has the shape {scales.shape}, which fits several of config.json's groups"
        )
    return fitting[0]


def spread(values: Tensor, repeats: int, columns: int) -> Tensor:
    """Each column of a matrix so many times, cut to that many columns."""
    return values[:, :, None].expand(-1, -1, repeats).flatten(1)[:, :columns]


def powers_of_two(exponents: Tensor) -> Tensor:
    """The values of E8M0 bytes. That which means no number gives infinity."""
    return (exponents.float() - EXPONENT_BIAS).exp2()


def block_scales(blocks: Blocks) -> Tensor:
    """The f16 that each block of Q8_0, Q4_0 or Q4_1 starts with."""
    _, nbytes = block_size(blocks.format)
    return blocks.data.view(-1, nbytes).view(torch.float16)[:, 0]


def underflows(blocks: Blocks) -> bool:
    """Whether all of a matrix is so close to zero that its blocks' scales are imprecise."""
    return blocks.format != "mxfp4" and bool((block_scales(blocks).abs() < SMALLEST_F16_SCALE).all())
