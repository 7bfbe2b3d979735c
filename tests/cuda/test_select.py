import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support.engines import NO_WINDOW
from tokometer.engine.sizing import fit
from tokometer.settings import EngineSettings
from tokometer_kernels import select
from tokometer_kernels.select import select_kernels

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_without_a_gpu_the_cpu_is_taken_and_triton_is_not_imported():
    program = (
        "import sys, tokometer.engine.startup as startup;"
        "kernels = startup.open_kernels(startup.EngineSettings(), None, lambda _: None);"
        "print(kernels.device, startup.select_kernels(1, device='auto').device, 'triton' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=NO_GPU, text=True) == "cpu cpu False\n"
    )


def test_demanding_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(
        ValueError, match=r"CUDA cannot be used: (no NVIDIA GPU|this PyTorch was built without it)"
    ):
        select_kernels(1, device="cuda")
    with pytest.raises(ValueError, match="rules out --device cuda"):
        select_kernels(1, "portable", "cuda")


def test_an_old_gpu_is_a_warning_unless_it_was_demanded(monkeypatch, caplog):
    monkeypatch.setattr(select, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    assert select_kernels(1, device="auto").device == "cpu"
    assert "Tesla T4 has compute capability 7.5" in caplog.text
    with pytest.raises(ValueError, match="Ampere or later"):
        select_kernels(1, device="cuda")


def test_the_kv_cache_takes_most_of_a_gpu_unless_a_batch_could_not_fill_it():
    llama = SimpleNamespace(
        kv_bytes_per_token=1 << 17,
        state_bytes=0,
        positions=1 << 17,
        vocabulary=128256,
        width=4096,
        longest_unsplit=0,
        **NO_WINDOW,
    )
    assert (
        70e9 < fit(llama, EngineSettings(device="cuda"), 16 * 10**9, 80 * 10**9, memory="gpu").nbytes < 75e9
    )
    assert (
        fit(llama, EngineSettings(device="cuda", context=4096), 16 * 10**9, 80 * 10**9, memory="gpu").pages
        * 16
        == 40 * 4096
    )
