"""The probes, on clocks that the tests move: what a real machine reads is no subject for an assertion."""

import os
from itertools import cycle
from types import SimpleNamespace

import pytest
import torch

from tokometer.engine import peaks
from tokometer_kernels.select import select_kernels

SPARE_BYTES = 64 * peaks.MIB
CPUS = os.sched_getaffinity(0)


@pytest.fixture
def clocks(monkeypatch):
    now = SimpleNamespace(wall=0.0, cpu=0.0)
    monkeypatch.setattr(
        peaks, "time", SimpleNamespace(perf_counter=lambda: now.wall, process_time=lambda: now.cpu)
    )
    return now


@pytest.mark.parametrize(
    ("bursts", "seconds"),
    [
        pytest.param([(0.002, 0.004)], 0.002, id="alone"),
        pytest.param([(0.002, 0.004), (0.009, 0.004)], 0.002, id="waiting for cores"),
        pytest.param([(0.002, 0.004), (0.003, 0.003)], 0.002, id="faster by taking turns"),
        pytest.param([(0.0005, 0.001), (0.0035, 0.007)], 0.002, id="a lucky burst"),
    ],
)
def test_bandwidth_is_what_the_threads_sustain_together(clocks, bursts, seconds):
    """Each burst takes so many seconds of the wall clock, and of two threads' CPU time."""
    script = cycle(bursts)

    def read():
        wall, cpu = next(script)
        clocks.wall += wall
        clocks.cpu += cpu

    readers = SimpleNamespace(threads=2, synchronize=lambda: None)
    assert peaks.bandwidth(readers, read, burst_bytes=1000) == pytest.approx(1000 / seconds, rel=0.01)


@pytest.mark.parametrize(("threads", "cores", "counted"), [(1, 8, 1), (4, 8, 4), (8, 2, 2)])
def test_compute_is_one_threads_best_trial_for_each_core(clocks, monkeypatch, threads, cores, counted):
    trials = cycle([0.02, 0.004, 0.001, 0.009])

    def run():
        clocks.wall += next(trials)

    def record(kernels):
        assert kernels.threads == 1
        return peaks.Product(run, operations=5)

    monkeypatch.setattr(peaks, "usable_cores", lambda: cores)
    monkeypatch.setattr(peaks, "bandwidth", lambda *_: 1.0)
    found = peaks.compiled_cpu_peaks(
        select_kernels(threads), torch.zeros(peaks.MIB, dtype=torch.uint8), record
    )
    assert found.operations_per_second == pytest.approx(counted * 5 / 0.001)


def test_readers_have_cpus_of_their_own():
    kernels = select_kernels(len(CPUS) + 1)
    earlier = peaks.thread_ids()
    with peaks.threads_apart(kernels) as pool:
        masks = [os.sched_getaffinity(thread) for thread in (0, *(peaks.thread_ids() - earlier))]
        assert pool.threads == len(CPUS)
    assert sorted(cpu for mask in masks for cpu in mask) == sorted(CPUS)


@pytest.mark.parametrize(("instruction_set", "quantize"), [(None, None), (None, "int4"), ("reference", None)])
def test_measuring_leaves_no_thread_pinned(instruction_set, quantize):
    found = peaks.measure_peaks(select_kernels(2, instruction_set), torch.bfloat16, quantize, SPARE_BYTES)
    assert min(found) > 0
    assert all(os.sched_getaffinity(thread) == CPUS for thread in peaks.thread_ids())
