import subprocess
import sys

import pytest
import torch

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
