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

    It counts short ticks, each from when the last was seen. So a process that was suspended, for however
    long, has lost one tick when it goes on, and does not blame a client or an engine for the silence.

    `start` and `pause` leave a timer that is already set alone, so they are cheap enough for every token.
    """

    def __init__(self, seconds: float, on_expiry: Callable[[], object]) -> None:
        self._ticks = max(FEWEST_TICKS, math.ceil(seconds / LONGEST_TICK_SECONDS))
        self._tick_seconds = seconds / self._ticks
        self._on_expiry = on_expiry
        self._loop = asyncio.get_running_loop()
        self._ticks_left = 0
        self._tick_ends = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """From the beginning, if it is already running."""
        self._ticks_left = self._ticks
        self._tick_ends = self._loop.time() + self._tick_seconds
        if not self._timer:
            self._set_timer()

    def pause(self) -> None:
        """Like `stop`, but the event loop holds on to this object for up to a tick."""
        self._ticks_left = 0

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _set_timer(self) -> None:
        self._timer = self._loop.call_at(self._tick_ends, self._tick, self._tick_ends)

    def _tick(self, ended: float) -> None:
        self._timer = None
        if not self._ticks_left:
            return
        if ended == self._tick_ends:  # or it has been started again since the timer was set
            self._ticks_left -= 1
            self._tick_ends = self._loop.time() + self._tick_seconds
        if self._ticks_left:
            self._set_timer()
        else:
            self._on_expiry()


@asynccontextmanager
async def awake_timeout(seconds: float) -> AsyncIterator[Countdown]:
    """Like `asyncio.timeout`, but on a `Countdown`, which the block may pause and start again."""
    async with asyncio.timeout(None) as timeout:
        countdown = Countdown(seconds, lambda: timeout.reschedule(0))
        countdown.start()
        try:
            yield countdown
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
