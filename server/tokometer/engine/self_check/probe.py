"""What every comparison with the reference needs: equal inputs on both sides, and a measure of the error."""

from dataclasses import fields, is_dataclass, replace
from itertools import count, takewhile
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from tokometer_kernels.interface import Kernels, Matrix, Norm, Table
from tokometer_kernels.reference import ReferenceKernels

# Rounding to bf16 gives errors of up to 0.01. A kernel that is wrong gives errors near 1.
LARGEST_ERROR = 0.05
ROW_FACTOR = 8  # every tile of the kernels serves a wider range of rows than this
COMPARED_OUTPUTS = 128  # of a product; the reference would take long for a whole head

Value = TypeVar("Value")


class Mismatch(Exception):
    """A result differs from what it must equal. The message says which, and by how much."""


class Pair(NamedTuple):
    """The same numbers twice."""

    ours: Tensor  # on the device, in its type
    exact: Tensor  # on the host, in f32


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """That of the worst row. A row that is short by chance counts as being of the usual length."""
    actual = actual.cpu().float()
    both_nan = actual.isnan() & expected.isnan()  # a checkpoint may hold NaN, in a token that it never uses
    actual = actual.masked_fill(both_nan, 0)
    expected = expected.masked_fill(both_nan, 0)
    lengths = expected.norm(dim=1)
    usual = lengths.square().mean().sqrt()
    differences = (actual - expected).norm(dim=1)
    errors = torch.where(differences == 0, 0, differences / lengths.clamp(min=usual))
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def spread(size: int, most: int) -> Tensor:
    """At most so many indices, evenly apart, with the first and the last."""
    return torch.linspace(0, size - 1, min(size, most), dtype=torch.float64).round().long()


def moved(value: Value, device: str) -> Value:
    """A tensor, or a dataclass that holds some, on that device. Anything else is returned as it is."""
    if isinstance(value, Tensor):
        return cast(Value, value.to(device))
    if is_dataclass(value):
        parts = {each.name: moved(getattr(value, each.name), device) for each in fields(value)}
        return cast(Value, replace(cast(Any, value), **parts))
    return value


class Probe:
    """A back end beside the reference. Its random numbers are the same at every start."""

    def __init__(self, kernels: Kernels, max_rows: int) -> None:
        self.kernels = kernels
        self.reference = ReferenceKernels()
        self.generator = torch.Generator().manual_seed(0)
        # One more than a power, so that a last tile is not full.
        between = takewhile(lambda rows: rows < max_rows, (ROW_FACTOR**power + 1 for power in count(1)))
        self.row_counts = sorted({1, *between, max_rows})

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def integers(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self.generator, dtype=torch.int32)

    def random_rows(self, rows: int, width: int) -> Pair:
        return self.pair(self.normal(rows, width))

    def pair(self, values: Tensor) -> Pair:
        rounded = values.to(self.kernels.dtype)
        return Pair(rounded.to(self.kernels.device, copy=True), rounded.float())

    def filled(self, rows: int, width: int, value: float, dtype: torch.dtype | None = None) -> Tensor:
        """A result on the device, before an operation writes it."""
        return torch.full((rows, width), value, dtype=dtype or self.kernels.dtype, device=self.kernels.device)

    def to_device(self, value: Value) -> Value:
        return moved(value, self.kernels.device)

    def random_norm(self, like: Norm) -> Norm:
        return Norm(0.5 + self.uniform(len(like.weight)), like.eps)

    def exact_matrix(self, matrix: Matrix, results: Tensor | None = None) -> Matrix:
        """For the reference: the matrix, or the rows of it that give these columns of its result."""
        if results is None:
            rows = torch.arange(matrix.outputs)
        elif matrix.gate:
            rows = torch.cat((results, results + matrix.outputs // 2))
        else:
            rows = results
        tables = self.kernels.tables(matrix)
        _, first_places = np.unique(torch.cat([table.rows for table in tables]), return_index=True)
        places = torch.from_numpy(first_places)[rows]
        bias = None if matrix.bias is None else matrix.bias.cpu()[places]
        return self.reference.pack(self._look_up(tables, places), bias, matrix.gate)

    def decoded(self, matrix: Matrix) -> Tensor:
        """All its weights, as the back end reads them."""
        return cast(Tensor, self.exact_matrix(matrix).storage).float()

    def _look_up(self, tables: list[Table], places: Tensor) -> Tensor:
        """`places` count through the rows of all the tables."""
        weights = torch.empty(len(places), tables[0].matrix.inputs, dtype=self.kernels.dtype)
        first = 0
        for table in tables:
            own = (first <= places) & (places < first + len(table.rows))
            if own.any():
                out = self.filled(int(own.sum()), table.matrix.inputs, torch.nan)
                self.kernels.embed(table.matrix, self.to_device((places[own] - first).int()), out)
                weights[own] = out.cpu()
            first += len(table.rows)
        return weights
