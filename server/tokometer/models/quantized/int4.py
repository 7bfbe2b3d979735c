"""compressed-tensors' packed int4: symmetric as Q4_0, and with zero points as Q4_1.

Every level is kept. Only a block's f16 header can round, by at most the larger of 2^-11 of itself and 2^-25:
- An f16 scale is exact, and so is a bf16 scale from 2^-17 to 65280. An fp32 scale rounds.
- Q4_1's offset is the scale times the zero point, which may take four bits more than the scale, and round.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..quantization import BLOCK_WEIGHTS, Layout
from ..stored import Part, StoredTensor
from .nibbles import as_blocks, unpacked
from .scales import FLOAT_SCALES, spread, tile_of
from .tensor import QuantizedTensor, Rows, damaged, expect_format, expect_shape

LEVELS_IN_WORD = 8
MIDDLE_LEVEL = 8  # levels and zero points from -8 to 7 are stored with this added, as in Q4_0


def unpacked_shape(packed: StoredTensor, recorded: StoredTensor) -> tuple[int, ...]:
    """The weight's shape, which is stored as a tensor, since a row's last word may be part empty."""
    expect_format(recorded, "i64", "i32")
    if recorded.shape not in ((2,), (3,)):
        raise damaged(recorded.name, "does not hold the shape of a matrix or a stack of them")
    *leading, columns = recorded.read().tolist()
    expect_format(packed, "i32")
    expect_shape(packed, *leading, math.ceil(columns / LEVELS_IN_WORD))
    return (*leading, columns)


class Int4Tensor(QuantizedTensor):
    """Each weight is (level - zero point) * scale."""

    def __init__(
        self,
        name: str,
        packed: StoredTensor,
        shape: StoredTensor,
        scales: StoredTensor,
        zero_points: StoredTensor | None,
        layouts: Sequence[Layout],
    ) -> None:
        super().__init__(name, unpacked_shape(packed, shape), "q4_1" if zero_points else "q4_0")
        expect_format(scales, *FLOAT_SCALES)
        self._group = tile_of(scales, self.shape, layouts).columns
        if zero_points:
            expect_format(zero_points, "i32", "i8")  # older versions did not pack them
            rows = math.ceil(self._rows / LEVELS_IN_WORD) if zero_points.format == "i32" else self._rows
            expect_shape(zero_points, *self._stack, rows, math.ceil(self._columns / self._group))
        self._packed = packed
        self._scales = scales
        self._zero_points = zero_points

    def _load(self, expert: Part) -> Rows:
        packed = self._packed.read(expert).view(torch.uint8)
        scales = self._scales.read(expert).reshape(self._rows, -1)
        if not self._zero_points:
            return packed, scales, torch.tensor(MIDDLE_LEVEL).expand(scales.shape)
        stored = self._zero_points.read(expert)
        if stored.dtype == torch.int8:
            return packed, scales, stored.short() + MIDDLE_LEVEL
        by_group = stored.T.flatten().view(torch.uint8).view(stored.shape[1], -1)  # packed down each column
        return packed, scales, unpacked(by_group).T[: self._rows]

    def _floats(self, rows: Rows) -> Tensor:
        packed, scales, zero_points = rows
        values = unpacked(packed)[:, : self._columns].float()
        values -= spread(zero_points.float(), self._group, self._columns)
        return values.mul_(spread(scales.float(), self._group, self._columns))

    def _blocks(self, rows: Rows) -> Tensor:
        packed, scales, zero_points = rows
        rounded = scales.half()
        headers = [rounded]
        if self._zero_points:  # from the rounded scale, so that the zero point's level stays nearest to zero
            headers.append((-rounded.float() * zero_points).half())
        for header in headers:
            self._check_finite(header)
        repeats = self._group // BLOCK_WEIGHTS
        blocks = self._columns // BLOCK_WEIGHTS
        return as_blocks(packed, *(spread(header, repeats, blocks) for header in headers))
