"""What an engine makes of a GPU's memory and number, on stand-ins for PyTorch's and NVML's answers."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from tests.support.engines import NO_WINDOW
from tokometer.engine import device
from tokometer.engine.failures import cause_of
from tokometer.engine.sizing import fit
from tokometer.settings import EngineSettings
from tokometer_exporter.records import ModelFacts

GB = 10**9
LLAMA = SimpleNamespace(
    kv_bytes_per_token=1 << 17,
    state_bytes=0,
    positions=1 << 17,
    vocabulary=128256,
    width=4096,
    longest_unsplit=0,
    **NO_WINDOW,
)


def pretend_gpu(monkeypatch, integrated=False):
    """The one that PyTorch sees is the driver's third, and the driver's second may not be opened."""

    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return index

    gpu = SimpleNamespace(name="X", uuid="c", total_memory=128 * GB, is_integrated=integrated)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (3 * GB, 128 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: GB)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 3)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", ["GPU-a", "GPU-b", "GPU-c"].__getitem__)
    monkeypatch.setattr(device, "available_memory", lambda: 100 * GB)


@pytest.mark.parametrize(("integrated", "expected"), [(False, ("gpu", 3 * GB)), (True, ("host", 100 * GB))])
def test_unified_memory_is_as_large_as_the_hosts_with_its_file_cache(monkeypatch, integrated, expected):
    pretend_gpu(monkeypatch, integrated)
    assert (device.memory_of("cuda"), device.free_memory("cuda")) == expected


def test_a_kv_cache_in_unified_memory_leaves_the_host_its_share():
    cache = fit(LLAMA, EngineSettings(device="cuda"), 16 * GB, 100 * GB, memory="host")
    assert 55 * GB < cache.nbytes < 60 * GB


def test_a_kv_cache_takes_most_of_a_gpu_unless_a_batch_could_not_fill_it():
    cache = fit(LLAMA, EngineSettings(device="cuda"), 16 * GB, 80 * GB, memory="gpu")
    assert 70 * GB < cache.nbytes < 75 * GB
    cache = fit(LLAMA, EngineSettings(device="cuda", context=4096), 16 * GB, 80 * GB, memory="gpu")
    assert cache.pages * 16 == 40 * 4096


def test_the_index_is_the_drivers(monkeypatch):
    pretend_gpu(monkeypatch)
    facts = device.with_gpu(ModelFacts(device="cuda"))
    assert (facts.gpu_index, facts.gpu_uuid) == (2, "GPU-c")


@pytest.mark.parametrize(
    ("visible", "expected"), [("2,0", True), ("GPU-c", True), ("", False), ("-1", False), ("none", False)]
)
def test_a_gpu_that_was_hidden_is_not_missed(monkeypatch, visible, expected):
    pretend_gpu(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert device.gpu_expected() is expected


def test_a_cause_is_one_short_line_with_both_ends_of_the_innermost_error():
    error = RuntimeError("outer")
    error.__cause__ = OSError("first\n" + "source line\n" * 500 + "last")
    error.add_note("in attention")
    cause = cause_of(error)
    assert cause.startswith("OSError in attention: first source")
    assert cause.endswith("line last")
    assert len(cause) < 500
