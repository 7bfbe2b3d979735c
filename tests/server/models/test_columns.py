"""Matrices that are stored side by side, as Gemma 4's embeddings for each layer are."""

import pytest
import torch

from tests.support.blocks import random_blocks
from tokometer.models import columns
from tokometer.models.weights import TensorInfo, Weights
from tokometer_kernels.blocks import format_of

ROWS = 70


class OneTensor(Weights):
    def __init__(self, weight):
        super().__init__([], {"table": TensorInfo(tuple(weight.shape), format_of(weight))}, lambda _: None)
        self.weight = weight
        self.reads = []

    def _read(self, name, part):
        self.reads.append(len(self.weight[part]))
        return self.weight[part]


@pytest.mark.parametrize(
    ("stored", "count", "format"), [("bf16", 4, "bf16"), ("q6_k", 4, "q6_k"), ("q6_k", 8, "f32")]
)
def test_each_gets_its_columns_and_keeps_whole_blocks(stored, count, format):
    weight = torch.randn(ROWS, 1024).bfloat16() if stored == "bf16" else random_blocks(stored, ROWS, 1024)
    matrices = list(columns.side_by_side(OneTensor(weight), "table", count, first=1))
    assert [format_of(matrix) for matrix in matrices] == [format] * (count - 1)
    assert torch.equal(
        torch.cat([matrix.float() for matrix in matrices], 1), weight.float()[:, 1024 // count :]
    )


def test_a_large_tensor_is_read_in_several_passes_of_a_few_rows_at_a_time(monkeypatch):
    weights = OneTensor(torch.randn(ROWS, 50))
    monkeypatch.setattr(columns, "HELD_BYTES", weights.weight.nbytes // 2)  # two of the five
    matrices = list(columns.side_by_side(weights, "table", 5))
    assert torch.equal(torch.cat(matrices, 1), weights.weight)
    assert sum(weights.reads) == 1 + 3 * ROWS
    assert max(weights.reads) == 3
