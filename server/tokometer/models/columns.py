"""Reads matrices that are stored side by side, without ever holding the whole of a tensor of gigabytes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tokometer_kernels.blocks import Blocks, Weight, block_size

from .weights import Weights

HELD_BYTES = 2 << 30  # the most that one pass over the tensor collects
RUNS = 32  # a pass reads the rows in so many runs


def divisible(rows: Weight, width: int) -> Weight:
    """As floats, if the matrices would meet within a block."""
    if isinstance(rows, Blocks) and width % block_size(rows.format)[0]:
        return rows.float()
    return rows


def data_of(weight: Weight) -> Tensor:
    return weight.data if isinstance(weight, Blocks) else weight


def side_by_side(weights: Weights, name: str, count: int, first: int = 0) -> Iterator[Weight]:
    """From the `first` on, the `count` matrices of equal width that a tensor's columns make."""
    rows, columns = weights.tensors[name].shape
    width = columns // count
    run = -(-rows // RUNS)
    sample = divisible(weights.peek(name, slice(0, 1)), width)
    stored = data_of(sample)
    per_pass = max(1, HELD_BYTES // (rows * stored.nbytes // count))
    for start in range(first, count, per_pass):
        indices = range(start, min(start + per_pass, count))
        matrices = [torch.empty(rows, stored.shape[1] // count, dtype=stored.dtype) for _ in indices]
        for row in range(0, rows, run):
            part = slice(row, min(row + run, rows))
            pieces = data_of(divisible(weights.peek(name, part), width)).chunk(count, dim=1)
            for place, index in enumerate(indices):
                matrices[place][part] = pieces[index]
        del pieces
        while matrices:  # each is freed once the caller has packed it
            yield Blocks(sample.format, matrices.pop(0)) if isinstance(sample, Blocks) else matrices.pop(0)
