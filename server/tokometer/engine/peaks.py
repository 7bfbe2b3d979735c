"""Measures the limits that decode and prefill run into, as they are when nothing else runs.

On a CPU, a trial of a few milliseconds seldom has all its cores to itself. Another program takes one, or the
kernel wakes two of the pool's threads on the same one, or another virtual machine uses the core's second
hardware thread. Each of these can halve a reading, so the CPU's trials are short, and their threads apart.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle
from typing import NamedTuple, cast

import psutil
import torch
from torch import Tensor

from tokometer_kernels.blocks import BLOCK_FORMATS, Blocks, block_size
from tokometer_kernels.interface import Kernels, Matrix, Quantization
from tokometer_kernels.memory import map_bytes

from .hardware import usable_cores


class ProbeSizes(NamedTuple):
    """How much memory is read, and the shape of the product: [rows, width] by [width, width]."""

    read_bytes: int  # more than the caches hold
    rows: int
    width: int


MIB = 1 << 20
# The product's operands stay in cache, and one thread can finish it within a time slice.
CPU_PROBE = ProbeSizes(read_bytes=384 * MIB, rows=48, width=1024)
GPU_PROBE = ProbeSizes(read_bytes=4096 * MIB, rows=8192, width=8192)  # each lasts far longer than a launch
BURST_BYTES = 8 * MIB  # what each thread reads in one trial, which also fits a time slice
ROUNDS = 5  # the CPU's two probes take turns, so that a bad moment cannot cover all of either
ROUND_SECONDS = 0.03
FILLER_BYTE = 0x3C  # blocks that are all of this have ordinary scales in every format
SECONDS_EACH = ROUNDS * ROUND_SECONDS


class Peaks(NamedTuple):
    """The memory bandwidth, which limits decode, and the rate of matrix products, which limits prefill."""

    bytes_per_second: float
    operations_per_second: float

    def seconds_for(self, bytes_read: int, operations: int) -> float:
        return bytes_read / self.bytes_per_second + operations / self.operations_per_second


class Product(NamedTuple):
    """A matrix product that is ready to run again and again."""

    run: Callable[[], None]
    operations: int

    @classmethod
    def record(cls, kernels: Kernels, weight: Tensor, rows: int, quantize: str | None) -> "Product":
        matrix = probe_matrix(kernels, weight, quantize)
        x, out = torch.randn(2, rows, len(weight), dtype=kernels.dtype, device=kernels.device)
        run = partial(kernels.linear, x, matrix, out)
        # On a GPU the product dwarfs its launch, and graphs are yet to be proved.
        return cls(run if kernels.asynchronous else kernels.capture(run), 2 * rows * weight.numel())


def probe_matrix(kernels: Kernels, weight: Tensor, quantize: str | None) -> Matrix:
    """`quantize` is a value of --quantize, or a block format."""
    if quantize is None or quantize not in BLOCK_FORMATS:
        return kernels.pack(weight, quantize=cast(Quantization | None, quantize))
    block_weights, block_bytes = block_size(quantize)
    outputs, inputs = weight.shape
    data = torch.full((outputs, inputs // block_weights * block_bytes), FILLER_BYTE, dtype=torch.uint8)
    return kernels.pack(Blocks(quantize, data))


def measure_peaks(kernels: Kernels, dtype: torch.dtype, quantize: str | None, spare_bytes: int) -> Peaks:
    """Time a large read and a product in the weights' format. The read takes up to half of `spare_bytes`."""
    device = kernels.device
    read_bytes, rows, width = CPU_PROBE if device == "cpu" else GPU_PROBE
    size = max(1, min(read_bytes, spare_bytes // 2) // MIB) * MIB
    memory = map_bytes(size) if device == "cpu" else torch.empty(size, dtype=torch.uint8, device=device)
    memory.fill_(1)  # pages that were never written would not be read from memory
    weight = torch.randn(width, width, dtype=dtype, device=device)
    record = partial(Product.record, weight=weight, rows=rows, quantize=quantize)
    if not kernels.asynchronous and kernels.instruction_set != "reference":
        return compiled_cpu_peaks(kernels, memory, record)
    return plain_peaks(kernels, memory, record)


def time_trials(kernels: Kernels, action: Callable[[], None], seconds: float) -> list[float]:
    """The wall time of each trial. There is at least one, even if the process is stopped meanwhile."""
    trials: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not trials:
        action()
        kernels.synchronize()
        trials.append(time.perf_counter() - start)
    return trials


def best_seconds(kernels: Kernels, action: Callable[[], None], seconds: float) -> float:
    action()  # the first call may compile, and fills the caches
    kernels.synchronize()
    return min(time_trials(kernels, action, seconds))


def plain_peaks(kernels: Kernels, memory: Tensor, record: Callable[[Kernels], Product]) -> Peaks:
    """The best trials of the whole device, for a GPU and for PyTorch's own threads."""
    product = record(kernels)
    read = partial(kernels.read_memory, memory)
    return Peaks(
        bytes_per_second=len(memory) / best_seconds(kernels, read, SECONDS_EACH),
        operations_per_second=product.operations / best_seconds(kernels, product.run, SECONDS_EACH),
    )


def compiled_cpu_peaks(kernels: Kernels, memory: Tensor, record: Callable[[Kernels], Product]) -> Peaks:
    """Cores compute independently, so one thread's best stands for each. They share the way to memory."""
    single = new_pool(kernels, 1)
    product = record(single)
    bandwidths = []
    product_seconds = []
    with threads_apart(kernels) as readers:
        burst_bytes = min(len(memory), readers.threads * BURST_BYTES)
        bursts = cycle(burst for burst in memory.split(burst_bytes) if len(burst) == burst_bytes)
        for _ in range(ROUNDS):
            product_seconds.append(best_seconds(single, product.run, ROUND_SECONDS))
            bandwidths.append(bandwidth(readers, lambda: readers.read_memory(next(bursts)), burst_bytes))
    cores = min(kernels.threads, usable_cores())
    return Peaks(max(bandwidths), cores * product.operations / min(product_seconds))


def bandwidth(readers: Kernels, read_burst: Callable[[], None], burst_bytes: int) -> float:
    """The sustained rate by the threads' CPU time, which leaves out their waits for a core.

    Threads that ran at different times did not compete for memory, and so seem too fast. The rate is
    therefore at most that of the best burst by the wall clock.
    """
    started = time.process_time()
    trials = time_trials(readers, read_burst, ROUND_SECONDS)
    seconds_per_thread = (time.process_time() - started) / readers.threads
    return burst_bytes / max(seconds_per_thread / len(trials), min(trials))


def new_pool(like: Kernels, threads: int) -> Kernels:
    """More compiled kernels. Their class is not imported, since the other back ends work without it."""
    compiled: Callable[[int, str], Kernels] = type(like)
    return compiled(threads, like.instruction_set)


@contextmanager
def threads_apart(kernels: Kernels) -> Iterator[Kernels]:
    """A new pool in which no two threads, the caller's included, can share a CPU."""
    if not hasattr(os, "sched_getaffinity"):
        yield new_pool(kernels, kernels.threads)
        return
    cpus = sorted(os.sched_getaffinity(0))
    earlier = thread_ids()
    pool = new_pool(kernels, min(kernels.threads, len(cpus)))
    members = [0, *(thread_ids() - earlier)]  # 0 is the caller
    with suppress(OSError):  # a sandbox may forbid it
        for place, thread in enumerate(members):
            os.sched_setaffinity(thread, cpus[place :: len(members)])
    try:
        yield pool
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, cpus)


def thread_ids() -> set[int]:
    return {thread.id for thread in psutil.Process().threads()}
