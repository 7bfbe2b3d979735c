"""FP8 E4M3, scaled by tile, by row or by tensor. GGML has no such blocks, so it is rounded to Q8_0."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokometer_kernels.blocks import Blocks

from ..quantization import Layout
from ..stored import Part, StoredTensor
from .scales import EXPONENT_SCALES, FLOAT_SCALES, block_scales, powers_of_two, spread, tile_of
from .tensor import QuantizedTensor, Rows, expect_format

FP8_FORMAT = "f8_e4m3"
NOT_A_NUMBER = 0x7F  # with either sign
# Shifted into place, E4M3's bits are an f16 with a 256th of its value. That is faster than PyTorch's cast.
SHIFT_TO_F16 = 7
F16_WITHOUT_TOP_EXPONENT_BIT = ~(1 << 14)
F16_TO_VALUE = 256


class Fp8Tensor(QuantizedTensor):
    """Each weight is an eight-bit float times its tile's scale, even where that is named weight_scale_inv."""

    def __init__(self, weight: StoredTensor, scales: StoredTensor, layouts: Sequence[Layout]) -> None:
        super().__init__(weight.name, weight.shape, "q8_0")
        expect_format(scales, *FLOAT_SCALES, *EXPONENT_SCALES)
        self._tile = tile_of(scales, self.shape, layouts)
        self._weight = weight
        self._scales = scales

    def _load(self, expert: Part) -> Rows:
        scales = self._scales.read(expert)
        if self._scales.format in EXPONENT_SCALES:
            scales = powers_of_two(scales.view(torch.uint8))
        tile_rows = torch.arange(self._rows) // self._tile.rows
        scales = scales.float().reshape(int(tile_rows[-1]) + 1, -1)
        return self._weight.read(expert).view(torch.int8), scales[tile_rows] * F16_TO_VALUE

    def _floats(self, rows: Rows) -> Tensor:
        codes, scales = rows
        if (codes & NOT_A_NUMBER).max() == NOT_A_NUMBER:
            raise self._not_finite()
        bits = codes.short() << SHIFT_TO_F16
        bits &= F16_WITHOUT_TOP_EXPONENT_BIT  # widening copied the sign into it
        return bits.view(torch.float16).float().mul_(spread(scales, self._tile.columns, self._columns))

    def _blocks(self, rows: Rows) -> Tensor:
        blocks = Blocks.rounded(self._floats(rows))
        self._check_finite(block_scales(blocks))
        return blocks.data
