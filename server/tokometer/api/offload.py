"""Keeps the reading of a large request off the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
INLINE_BYTES = 64 << 10


async def by_size(size: int, read: Callable[[], T]) -> T:
    """Call `read` at once if it has few bytes to read, and otherwise on a thread."""
    if size <= INLINE_BYTES:
        return read()
    return await asyncio.to_thread(read)
