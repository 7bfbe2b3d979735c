"""Chooses a back end, and warns when it is a slow one."""

import logging
import warnings
from typing import Literal

import torch

from .interface import Kernels
from .reference import ReferenceKernels

try:
    from . import cpu
except ImportError as error:  # the other back ends work without the extension
    CPU_IMPORT_ERROR: str | None = str(error)
else:
    CPU_IMPORT_ERROR = None

log = logging.getLogger("tokometer.kernels")


class NoGpu(ValueError):
    """PyTorch sees no GPU, and knows of nothing wrong."""


def select_kernels(
    threads: int,
    instruction_set: str | None = None,
    device: Literal["auto", "cpu", "cuda"] = "cpu",
    weights: torch.dtype = torch.bfloat16,
) -> Kernels:
    """The fastest kernels that the device runs, or the named ones. Only the CPU's have names."""
    if device == "cuda":
        if instruction_set:
            raise ValueError(
                "--instruction-set chooses among the CPU's kernels, so it rules out --device cuda"
            )
        return cuda_kernels(weights)
    if device == "auto" and not instruction_set:
        try:
            return cuda_kernels(weights)
        except NoGpu:
            pass
        except ValueError as error:
            log.warning("Using the CPU, which is many times slower: %s", error)
    return cpu_kernels(threads, instruction_set)


def has_gpu() -> bool:
    return bool(torch.version.cuda) and torch.cuda.is_available()  # ROCm builds answer to "cuda" too


def require_gpu() -> None:
    """Raises ValueError with what is wrong with the driver, which PyTorch tells only in a warning."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if has_gpu():
            return
    if complaints:
        complaint, _, _ = str(complaints[0].message).partition(" (Triggered internally")
        raise ValueError(f"CUDA cannot be used: {complaint}")
    reason = "no NVIDIA GPU is visible" if torch.version.cuda else "this PyTorch was built without it"
    raise NoGpu(f"CUDA cannot be used: {reason}")


def cuda_kernels(weights: torch.dtype) -> Kernels:
    """Raises ValueError."""
    require_gpu()
    try:
        # These import Triton, which is slow to load and which a machine with no GPU may lack.
        from .cuda.backend import CudaKernels
        from .cuda.gpu import find_gpu

        with warnings.catch_warnings(action="ignore"):  # PyTorch warns of an old GPU, which is refused here
            gpu = find_gpu()
    except Exception as error:  # Triton raises many kinds, and asserts that it has found libcuda
        raise ValueError(
            f"CUDA cannot be used: {error} (it needs an Ampere or later GPU, Triton 3.6 or later, "
            "the driver's libcuda.so.1, a C compiler and Python's headers)"
        ) from error
    # By default, cuBLAS may add up the parts of a split product in 16 bits.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    try:
        return CudaKernels(gpu, torch.float16 if weights == torch.float16 else torch.bfloat16)
    except RuntimeError as error:  # the first call that needs a context, which a full GPU has no room for
        complaint, _, _ = str(error).partition("\n")
        raise ValueError(f"CUDA cannot be used: {complaint}") from error


def cpu_kernels(threads: int, instruction_set: str | None) -> Kernels:
    if instruction_set == "reference":
        log.warning("Using the PyTorch reference kernels, which are many times slower than the compiled ones")
        return ReferenceKernels()
    if CPU_IMPORT_ERROR is not None:
        log.warning(
            "The compiled kernels did not load (%s); reinstall Tokometer to build them", CPU_IMPORT_ERROR
        )
        return cpu_kernels(threads, "reference")
    if instruction_set and instruction_set not in cpu.instruction_sets():
        choices = ", ".join([*cpu.instruction_sets(), "reference"])
        raise ValueError(
            f"this processor cannot run the instruction set {instruction_set!r}; it runs {choices}"
        )
    kernels = cpu.CpuKernels(threads, instruction_set)
    if kernels.instruction_set == "portable":
        log.warning("Using the portable kernels, which are several times slower than the AVX2 or NEON ones")
    return kernels
