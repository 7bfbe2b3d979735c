"""Threads for work whose length a client chooses."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

T = TypeVar("T")
# A cost is in bytes of plain text that would take as long.
LEAST_COST = 1 << 10
LARGE_COST = 64 << 10  # work above this gets a thread apart from the rest


@dataclass(eq=False)
class Work:
    cost: int
    call: Callable[[], Any]
    result: asyncio.Future[Any]

    def do(self) -> Any:
        CURRENT_WORK.set(self)
        return self.call()


CURRENT_WORK = ContextVar[Work]("work")


class Abandoned(Exception):
    """Ends work whose result nobody waits for."""


def stop_if_abandoned() -> None:
    """Long work calls this between its pieces. Outside a `Worker` it does nothing."""
    work = CURRENT_WORK.get(None)
    if work and work.result.cancelled():
        raise Abandoned


class Worker:
    """One thread, and the work that waits for it. It is used from the event loop.

    The oldest work and the cheapest share the thread evenly, by cost. So cheap work waits for at most two
    dear pieces, however many are queued, and nothing starves. Work that is cancelled as it waits is not done.
    """

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)
        self._waiting: list[Work] = []  # oldest first
        self._busy = False
        self._owed_to_cheapest = 0

    async def run(self, cost: int, call: Callable[[], T]) -> T:
        work = Work(max(cost, LEAST_COST), call, asyncio.get_running_loop().create_future())
        self._waiting.append(work)
        self._start_next()
        try:
            result: T = await work.result
            return result
        finally:
            if work in self._waiting:
                self._waiting.remove(work)

    def _start_next(self) -> None:
        if self._busy or not self._waiting:
            return
        work = self._take_next()
        self._busy = True
        running = asyncio.get_running_loop().run_in_executor(self._executor, Context().run, work.do)
        running.add_done_callback(partial(self._finish, work.result))

    def _take_next(self) -> Work:
        if self._owed_to_cheapest > 0:
            work = min(self._waiting, key=attrgetter("cost"))
            self._owed_to_cheapest = max(0, self._owed_to_cheapest - work.cost)
        else:
            work = self._waiting[0]
            self._owed_to_cheapest = work.cost
        self._waiting.remove(work)
        return work

    def _finish(self, result: asyncio.Future[Any], running: asyncio.Future[Any]) -> None:
        self._busy = False
        if running.cancelled():  # the loop is closing
            return
        error = running.exception()
        if not result.cancelled():
            if error:
                result.set_exception(error)
            else:
                result.set_result(running.result())
        self._start_next()


class Workers:
    """A worker for small work and one for large, since work that has begun keeps its thread."""

    def __init__(self, name: str) -> None:
        self._small = Worker(name)
        self._large = Worker(f"{name}-large")

    async def run(self, cost: int, call: Callable[[], T]) -> T:
        worker = self._large if cost > LARGE_COST else self._small
        return await worker.run(cost, call)
