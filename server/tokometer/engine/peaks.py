"""Measures the limits that decode and prefill run into."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from tokometer_kernels.interface import Kernels, Quantization
from tokometer_kernels.memory import map_bytes


class ProbeSizes(NamedTuple):
    """How much memory is read, and the shape of the product: [rows, width] by [width, width]."""

    read_bytes: int  # more than the caches hold
    rows: int
    width: int


MIB = 1 << 20
CPU_PROBE = ProbeSizes(read_bytes=384 * MIB, rows=192, width=1024)  # the product's operands stay in cache
GPU_PROBE = ProbeSizes(read_bytes=4096 * MIB, rows=8192, width=8192)  # each lasts far longer than a launch
SECONDS_EACH = 0.15


class Peaks(NamedTuple):
    """The memory bandwidth, which limits decode, and the rate of matrix products, which limits prefill."""

    bytes_per_second: float
    operations_per_second: float


def best_seconds(kernels: Kernels, action: Callable[[], None]) -> float:
    action()  # the first call may compile
    kernels.synchronize()
    best = float("inf")
    deadline = time.perf_counter() + SECONDS_EACH
    while (start := time.perf_counter()) < deadline:
        action()
        kernels.synchronize()
        best = min(best, time.perf_counter() - start)
    return best


def measure_peaks(
    kernels: Kernels, dtype: torch.dtype, quantize: Quantization | None, spare_bytes: int
) -> Peaks:
    """Time a large read and a product in the weights' format. The read takes up to half of `spare_bytes`."""
    device = kernels.device
    read_bytes, rows, width = CPU_PROBE if device == "cpu" else GPU_PROBE
    size = max(1, min(read_bytes, spare_bytes // 2) // MIB) * MIB
    memory = map_bytes(size) if device == "cpu" else torch.empty(size, dtype=torch.uint8, device=device)
    memory.fill_(1)  # pages that were never written would not be read from memory
    matrix = kernels.pack(torch.randn(width, width, dtype=dtype, device=device), quantize=quantize)
    x, out = torch.randn(2, rows, width, dtype=kernels.dtype, device=device)
    product = kernels.capture(lambda: kernels.linear(x, matrix, out))
    return Peaks(
        bytes_per_second=size / best_seconds(kernels, lambda: kernels.read_memory(memory)),
        operations_per_second=2 * rows * width * width / best_seconds(kernels, product),
    )
