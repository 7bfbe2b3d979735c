"""One request to the engine and its response, on a connection of their own.

An HTTP client library would wake a task for each token, which takes more than twice the CPU time.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar, cast

import h11

T = TypeVar("T")

READ_BYTES = 1 << 15
WHOLE_CHUNK = re.compile(rb"([0-9a-fA-F]{1,4})\r\n(.+)\r\n", re.DOTALL)
Broken = (OSError, h11.ProtocolError)  # what an exchange raises


class Exchange(asyncio.BufferedProtocol):
    """Call `send`, then `head`, then `body` until it is empty, and always `close`.

    It reads only while one of them waits, so a slow client slows the engine, and fills no memory here.
    """

    def __init__(self) -> None:
        self._http = h11.Connection(h11.CLIENT)
        self._buffer = memoryview(bytearray(READ_BYTES))
        self._writable = asyncio.Event()
        self._writable.set()
        self._answered = False  # or closed
        self._chunk = b""  # the content of the last read, if that was exactly one chunk
        self._between_chunks = False  # h11 has just had such a read, and `body` waits for the next
        self._reset: Exception | None = None
        self._waiting: tuple[asyncio.Future[Any], Callable[[], Any]] | None = None

    async def send(self, request: h11.Request, body: AsyncIterator[bytes]) -> None:
        """An engine that answers early, as with an error, is not sent the rest."""
        unsent = self._http.send(request)
        async for piece in body:
            self._transport.write(unsent + self._http.send(h11.Data(piece)) if piece else unsent)
            unsent = b""
            await self._writable.wait()
            if self._answered:
                return
        self._transport.write(unsent + self._http.send(h11.EndOfMessage()))

    async def head(self) -> h11.Response:
        def step() -> h11.Response | None:
            while isinstance(event := self._next_event(), h11.InformationalResponse):
                pass
            return event if isinstance(event, h11.Response) else None

        return await self._until(step)

    async def body(self, take: Callable[[bytes], bytes]) -> bytes:
        """Calls `take` with each piece as it arrives. Returns the first bytes that it gives back."""

        def step() -> bytes | None:
            if self._between_chunks:
                left = take(self._chunk)
                self._between_chunks = not left  # the caller is then away, and only h11 can keep what comes
                return left or None
            last = None
            while isinstance(event := self._next_event(), h11.Data):
                last = event
                if left := take(bytes(event.data)):
                    return left
            if last and last.chunk_start and last.chunk_end:
                self._between_chunks = last.data == self._chunk
            return b"" if isinstance(event, h11.EndOfMessage) else None

        return await self._until(step)

    def close(self) -> None:
        self._transport.abort()

    def _next_event(self) -> object:
        event = self._http.next_event()
        if event is h11.NEED_DATA and self._reset:
            raise self._reset
        if event is h11.PAUSED or isinstance(event, h11.ConnectionClosed):
            raise ConnectionAbortedError
        return event

    async def _until(self, step: Callable[[], T | None]) -> T:
        """`step` runs again in the socket's callback, until it finds something."""
        if (found := step()) is not None:
            return found
        waiter: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting = (waiter, step)
        self._transport.resume_reading()
        return await waiter

    def _take_step(self) -> None:
        if not self._answered:
            self._answered = True
            self._writable.set()
        if not self._waiting or self._waiting[0].done():
            self._transport.pause_reading()
            return
        waiter, step = self._waiting
        try:
            if (found := step()) is not None:
                waiter.set_result(found)
        except Exception as error:
            waiter.set_exception(error)

    # What asyncio calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(self._buffer[:nbytes])
        # A read is mostly one token in one chunk, which would leave h11 as it is now.
        match = WHOLE_CHUNK.fullmatch(data)
        self._chunk = match[2] if match and int(match[1], 16) == len(match[2]) else b""
        if not (self._chunk and self._between_chunks):
            self._between_chunks = False
            self._http.receive_data(data)
        self._take_step()

    def connection_lost(self, exc: Exception | None) -> None:
        self._between_chunks = False
        if exc:
            self._reset = exc
        else:
            self._http.receive_data(b"")
        self._writable.set()
        self._take_step()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
