"""What the kernels need to know of a GPU to choose their tiles."""

from typing import NamedTuple

import torch
import triton

LEAST_MAJOR_CAPABILITY = 8  # Ampere, the first with bf16 tensor cores
WARP_THREADS = 32
ROW_ELEMENTS_PER_WARP = 16 * WARP_THREADS  # where one program takes a whole row


class Gpu(NamedTuple):
    device: str  # as PyTorch names it
    architecture: str
    processors: int  # streaming multiprocessors
    shared_bytes: int  # the most that one program may use


def find_gpu() -> Gpu:
    """The first visible GPU. Raises RuntimeError if it is too old, or if Triton cannot use it."""
    major, minor = torch.cuda.get_device_capability()
    if major < LEAST_MAJOR_CAPABILITY:
        raise RuntimeError(f"{torch.cuda.get_device_name()} has compute capability {major}.{minor}")
    limits = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
    return Gpu("cuda", f"sm_{major}{minor}", limits["multiprocessor_count"], limits["max_shared_mem"])


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def block_for(size: int) -> int:
    """The smallest power of two that holds `size`. Triton's own helpers cost microseconds a call."""
    return 1 << (size - 1).bit_length()
