"""What the quantised kinds share: a weight that is read a matrix at a time, and translated by rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tokometer_kernels.blocks import Blocks, Weight, block_size

from ...errors import StartupError
from ..quantization import BLOCK_WEIGHTS
from ..stored import Part, StoredTensor

CHUNK_WEIGHTS = 1 << 18  # translated at once; as floats they stay in a core's cache

Rows = Sequence[Tensor]  # a matrix's levels and what scales them, each with a row for each of the matrix's


def damaged(name: str, fault: str) -> StartupError:
    return StartupError(f"{name} {fault}; download the checkpoint again, or serve another")


def expect_format(tensor: StoredTensor, *formats: str) -> None:
    if tensor.format not in formats:
        raise damaged(tensor.name, f"is stored as {tensor.format}, but should be {' or '.join(formats)}")


def expect_shape(tensor: StoredTensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise damaged(tensor.name, f"has the shape {tensor.shape}, but its weight implies {shape}")


class QuantizedTensor(ABC):
    """A matrix, or a stack of one for each expert, that is stored as levels and their scales.

    A constructor checks the types and shapes, and reading checks the values. Both raise StartupError.
    """

    def __init__(self, name: str, shape: tuple[int, ...], block_format: str) -> None:
        if len(shape) not in (2, 3) or min(shape) < 1:
            raise damaged(name, f"is quantised, but {shape} is not the shape of a matrix or a stack of them")
        self.name = name
        self.shape = shape
        *self._stack, self._rows, self._columns = shape
        self.format = "f32" if self._columns % BLOCK_WEIGHTS else block_format

    def read(self, part: Part = None) -> Weight:
        """Blocks, if the part is a matrix whose rows are whole blocks. Otherwise floats."""
        one_index = isinstance(part, int)
        is_matrix = one_index if self._stack else not one_index
        if self.format == "f32" or not is_matrix:
            return self.floats(part)
        rows = self._load(part if self._stack else None)
        if isinstance(part, slice):
            rows = [tensor[part] for tensor in rows]
        weights, nbytes = block_size(self.format)
        data = torch.empty(len(rows[0]), self._columns // weights * nbytes, dtype=torch.uint8)
        self._fill(data, self._blocks, rows)
        return Blocks(self.format, data)

    def floats(self, part: Part = None) -> Tensor:
        """The checkpoint's own values in fp32, with none of the rounding that blocks may add."""
        part = slice(None) if part is None else part
        if not self._stack:
            return self._matrices([None])[0, part]
        if isinstance(part, int):
            return self._matrices([part])[0]
        return self._matrices(range(self.shape[0])[part])

    @abstractmethod
    def _load(self, expert: Part) -> Rows:
        """Reads one matrix of a stack, or with None the only one."""

    @abstractmethod
    def _floats(self, rows: Rows) -> Tensor:
        """[rows, columns] of fp32."""

    @abstractmethod
    def _blocks(self, rows: Rows) -> Tensor:
        """[rows, the bytes of a row] of uint8, in `format`."""

    def _matrices(self, experts: Sequence[Part]) -> Tensor:
        values = torch.empty(len(experts), self._rows, self._columns, dtype=torch.float32)
        for matrix, expert in zip(values, experts, strict=True):
            self._fill(matrix, self._floats, self._load(expert))
            self._check_finite(torch.stack(matrix.aminmax()))
        return values

    def _fill(self, result: Tensor, translate: Callable[[Rows], Tensor], rows: Rows) -> None:
        step = max(1, CHUNK_WEIGHTS // self._columns)
        for start in range(0, len(result), step):
            chunk = slice(start, start + step)
            result[chunk] = translate([tensor[chunk] for tensor in rows])

    def _check_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            raise self._not_finite()

    def _not_finite(self) -> StartupError:
        return damaged(self.name, "has a value or a scale that is too large, or is not a number")
