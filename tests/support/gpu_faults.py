"""Gives an engine process a pretended GPU, with the fault that its model's folder is named for.

The faults of the driver go through the real choice of a back end. The others need kernels that run, and the
reference stands in for those.
"""

import os
import resource
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pynvml
import torch

from tokometer_kernels import select
from tokometer_kernels.reference import ReferenceKernels

GPU_UUID = "GPU-11111111-2222-3333-4444-555555555555"
# In PyTorch's words.
OLD_DRIVER = (
    "CUDA initialization: The NVIDIA driver on your system is too old (found version 12020). "
    "Please update your GPU driver. (Triggered internally at c10/cuda/CUDAFunctions.cpp:119.)"
)
SITE = """import sys
if "tokometer.engine.process" in sys.orig_argv:
    from tests.support.gpu_faults import install
    install()
"""


def environment(folder):
    """The variables of a new interpreter whose engines get these faults."""
    (folder / "sitecustomize.py").write_text(SITE)
    root = Path(__file__).parents[2]
    return {"PYTHONPATH": f"{folder}{os.pathsep}{root}", "TOKOMETER_DEVICE": "auto"}


def unpadded(batch):
    count = int((batch.starts.diff() > 0).sum())
    return replace(
        batch,
        starts=batch.starts[: count + 1],
        lengths=batch.lengths[:count],
        load_slots=batch.load_slots[:count],
    )


class PretendedGpu(ReferenceKernels):
    """The reference, but it takes a graph's padding."""

    asynchronous = True
    instruction_set = "sm_90"

    def attend(self, qkv, attention, cache, batch, out):
        super().attend(qkv, attention, cache, unpadded(batch), out.zero_())

    def recur(self, projected, rule, states, batch, out):
        super().recur(projected, rule, states, unpadded(batch), out.zero_())


class CompileError(PretendedGpu):
    def attend(self, *_, **__):
        from triton.compiler.errors import CompilationError

        raise CompilationError(None, None, "Unsupported conversion")


class WrongKernel(PretendedGpu):
    def attend(self, qkv, attention, cache, batch, out):
        super().attend(qkv, replace(attention, rope=attention.rope.flip(1)), cache, batch, out)


class Crash(PretendedGpu):
    def attend(self, *_, **__):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()  # as a failed assertion in LLVM does


class OutOfMemory(PretendedGpu):
    def new_cache(self, attention, pages):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


class CaptureError(PretendedGpu):
    def capture(self, forward):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


class WrongGraph(PretendedGpu):
    """It has the tokens that it was recorded with, whatever the batch holds."""

    def capture(self, forward):
        batch, *others = forward.args
        recorded = replace(batch, tokens=batch.tokens.clone())
        return lambda: forward.func(recorded, *others)


def pretend(kernels):
    select.cuda_kernels = lambda _: kernels()


def old_driver():
    torch.version.cuda = "13.0"
    torch.cuda.is_available = lambda: warnings.warn(OLD_DRIVER, stacklevel=1)


def cpu_build():
    torch.version.cuda = None
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    pynvml.nvmlInit = lambda: None
    pynvml.nvmlDeviceGetCount = lambda: 1
    pynvml.nvmlDeviceGetHandleByIndex = lambda index: index
    pynvml.nvmlDeviceGetUUID = lambda _: GPU_UUID


def no_libcuda():
    """Triton's own search runs, and finds nothing."""
    from triton.backends.nvidia import driver

    torch.version.cuda = "13.0"
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda: (9, 0)
    driver.subprocess = SimpleNamespace(check_output=lambda _: b"")
    for name in ("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"):
        os.environ.pop(name, None)


def busy_gpu():
    """Triton is not asked, and the back end's first call to CUDA fails."""
    from tokometer_kernels.cuda import gpu

    def refuse():
        raise RuntimeError(
            "CUDA error: CUDA-capable device(s) is/are busy or unavailable\nFor debugging, ..."
        )

    torch.version.cuda = "13.0"
    torch.cuda.is_available = lambda: True
    torch.cuda.Stream = refuse
    gpu.find_gpu = lambda: gpu.Gpu("cuda", "sm_90", 132, 227 << 10)


def small_gpu():
    pretend(type("SmallGpu", (PretendedGpu,), {"device": "cuda"}))
    torch.cuda.get_device_properties = lambda: SimpleNamespace(is_integrated=False)
    torch.cuda.mem_get_info = lambda: (10**8, 10**9)


FAULTS = {
    "sound": lambda: pretend(PretendedGpu),
    "old-driver": old_driver,
    "cpu-build": cpu_build,
    "no-libcuda": no_libcuda,
    "busy-gpu": busy_gpu,
    "small-gpu": small_gpu,
    "out-of-memory": lambda: pretend(OutOfMemory),
    "compile-error": lambda: pretend(CompileError),
    "wrong-kernel": lambda: pretend(WrongKernel),
    "crash": lambda: pretend(Crash),
    "capture-error": lambda: pretend(CaptureError),
    "wrong-graph": lambda: pretend(WrongGraph),
}


def install():
    from tokometer.engine import startup

    start_engine = startup.start_engine

    def start_with_fault(engine_config, *arguments):
        FAULTS[engine_config.path.name]()
        return start_engine(engine_config, *arguments)

    startup.start_engine = start_with_fault
