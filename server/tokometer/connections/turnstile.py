"""Keeps each turn of the event loop short, however many clients are sending."""

import asyncio
import heapq
from itertools import count


class Turnstile:
    """Lets about `bytes_per_turn` of input be parsed in each turn of the event loop, by fair queueing.

    So a small read passes the large ones that wait, and no number of small ones holds a large one for ever.
    """

    def __init__(self, bytes_per_turn: int) -> None:
        self._bytes_per_turn = bytes_per_turn
        self._passed = 0  # in this turn; while it is not 0, `_next_turn` is scheduled
        self._share = 0.0  # the bytes that each waiter would have had so far, if all were served at once
        self._waiting: list[tuple[float, int, int, asyncio.Future[None]]] = []
        self._arrivals = count()

    async def admit(self, size: int) -> None:
        if self._passed < self._bytes_per_turn:
            return self._count(size)
        admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (self._share + size, next(self._arrivals), size, admitted))
        return await admitted

    def _count(self, size: int) -> None:
        if size and not self._passed:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._passed += size

    def _next_turn(self) -> None:
        self._passed = 0
        while self._waiting and self._passed < self._bytes_per_turn:
            *_, size, admitted = heapq.heappop(self._waiting)
            if not admitted.cancelled():
                admitted.set_result(None)
                self._share += size / (len(self._waiting) + 1)
                self._count(size)
