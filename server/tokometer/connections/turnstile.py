"""Keeps each turn of the event loop short, however many clients are sending."""

import asyncio
from collections import deque

SMALL_BYTES = 4 << 10


class Lane:
    """Lets about `bytes_per_turn` through in each turn of the event loop, in order of arrival."""

    def __init__(self, bytes_per_turn: int) -> None:
        self._bytes_per_turn = bytes_per_turn
        self._passed = 0  # in this turn; while it is not 0, `_next_turn` is scheduled
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def admit(self, size: int) -> None:
        if self._passed < self._bytes_per_turn:
            return self._count(size)
        admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((size, admitted))
        return await admitted

    def _count(self, size: int) -> None:
        if size and not self._passed:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._passed += size

    def _next_turn(self) -> None:
        self._passed = 0
        while self._waiting and self._passed < self._bytes_per_turn:
            size, admitted = self._waiting.popleft()
            if not admitted.cancelled():
                admitted.set_result(None)
                self._count(size)


class Turnstile:
    """All input passes here before it is parsed. Small reads have a lane, so they wait for no upload."""

    def __init__(self, bytes_per_turn: int) -> None:
        self._small = Lane(bytes_per_turn)
        self._large = Lane(bytes_per_turn)

    async def admit(self, size: int) -> None:
        await (self._small if size <= SMALL_BYTES else self._large).admit(size)
