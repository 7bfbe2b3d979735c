"""Two ways to wait on the event loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

POLL_SECONDS = 0.05


async def first_of(*awaitables: Awaitable[Any]) -> None:
    """Wait for the first to end, and cancel the others. If it raised an exception, so does this."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for task in ended:
        task.result()


async def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    """Wait for at most `seconds`. This polls, so it is meant for shutdown only."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)
