"""Memory on huge pages, for what each step reads from end to end, and the way to a GPU's memory."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

SLAB_BYTES = 256 << 20
CACHE_LINE = 64


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def map_bytes(size: int, huge_pages: bool = True) -> Tensor:
    """Zeroed bytes that take up memory only once they are touched."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(mapping, dtype=torch.uint8)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU queues behind the work there, and the host does not wait."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Arena:
    """Cuts many matrices from few mappings, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._left = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._left):
            self._left = map_bytes(max(size, SLAB_BYTES))
        taken = self._left[:size]
        self._left = self._left[round_up(size, CACHE_LINE) :]
        return taken
