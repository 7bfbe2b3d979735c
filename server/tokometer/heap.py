"""Hands freed memory back to the system, and keeps the garbage collector from needless work."""

import asyncio
import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

WORTH_TRIMMING_BYTES = 32 << 20
TRIM_DELAY_SECONDS = 2
# With more, a collection stops the event loop for too long, and their objects soon set one off anyway.
MOST_TASKS_TO_COLLECT = 256
LARGE_BLOCK_BYTES = 1 << 20
M_TRIM_THRESHOLD = -1  # from <malloc.h>
M_MMAP_THRESHOLD = -3


def map_large_blocks() -> None:
    """Give each large block a mapping of its own, which goes back to the system as soon as it is freed.

    By itself, glibc moves blocks of up to 32 MiB to the heap once it has seen one freed, and then keeps twice
    that for each thread. Small objects settle in the gaps that bodies leave there, and pin their pages.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES)
        mallopt(M_TRIM_THRESHOLD, 2 * LARGE_BLOCK_BYTES)


@contextmanager
def long_lived_objects() -> Iterator[None]:
    """For a large import. The collector would walk its objects again and again, and find few to free."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def trim_heap() -> None:
    """After a burst of allocations, glibc would otherwise keep its peak for good."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def collect_and_trim() -> None:
    gc.collect()  # it is set off by the number of new objects, so a few huge ones in a cycle would stay
    trim_heap()


class Trimmer:
    """Trims the heap, off the event loop, a moment after requests have let go of much memory."""

    def __init__(self) -> None:
        self._freed_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    def freed(self, nbytes: int) -> None:
        self._freed_bytes += nbytes
        if self._freed_bytes >= WORTH_TRIMMING_BYTES and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(TRIM_DELAY_SECONDS, self._trim)

    def _trim(self) -> None:
        self._freed_bytes = 0
        self._timer = None
        is_quiet = len(asyncio.all_tasks()) <= MOST_TASKS_TO_COLLECT
        asyncio.get_running_loop().run_in_executor(None, collect_and_trim if is_quiet else trim_heap)
