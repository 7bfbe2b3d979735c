"""Ways to wait on the event loop."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

POLL_SECONDS = 0.05
LONGEST_TICK_SECONDS = 1.0
FEWEST_TICKS = 4


class Countdown:
    """Calls `on_expiry` once the event loop has been awake for `seconds` since the last `start`.

    It counts short ticks and reads no clock. So a process that was suspended, for however long, has lost one
    tick when it goes on, and does not blame a client or an engine for the silence.
    """

    def __init__(self, seconds: float, on_expiry: Callable[[], object]) -> None:
        self._ticks = max(FEWEST_TICKS, math.ceil(seconds / LONGEST_TICK_SECONDS))
        self._tick_seconds = seconds / self._ticks
        self._on_expiry = on_expiry
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """From the beginning, if it is already running."""
        self.stop()
        self._tick(self._ticks)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self, left: int) -> None:
        if left:
            self._timer = asyncio.get_running_loop().call_later(self._tick_seconds, self._tick, left - 1)
        else:
            self._on_expiry()


@asynccontextmanager
async def awake_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but on a `Countdown`."""
    async with asyncio.timeout(None) as timeout:
        countdown = Countdown(seconds, lambda: timeout.reschedule(0))
        countdown.start()
        try:
            yield
        finally:
            countdown.stop()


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
    with suppress(TimeoutError):
        async with awake_timeout(seconds):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
