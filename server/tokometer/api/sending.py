"""Sends a response's body in chunks, so that neither its size nor its reader holds anything up."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..connections.connection import WRITE_NOW
from ..waiting import Countdown, awake_timeout
from .caller import Caller
from .json_pieces import json_pieces

START = "http.response.start"
BODY = "http.response.body"
# Marks a message that ends inside an event or a JSON value. A replica holds it back until the rest is there.
UNFINISHED = "tokometer.unfinished"
CHUNK_BYTES = 64 << 10


def next_chunk(pieces: Iterator[str]) -> bytes:
    """Only the last is shorter than CHUNK_BYTES."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece.encode()
        if len(chunk) >= CHUNK_BYTES:
            break
    return bytes(chunk)


class Sender:
    """Sends one response. Get it from `sending`.

    A text's first chunk is made on the event loop. Any others are made on a thread, each when the
    client has taken the one before, so large responses take turns and none is ever in memory whole.
    """

    def __init__(self, caller: Caller, scope: Scope, send: Send, deadline: Countdown) -> None:
        self._caller = caller
        self._send = send
        # A replica has no connection, and so no shortcut.
        self._write_now: Callable[[bytes], bool] = scope.get("state", {}).get(WRITE_NOW, lambda _: False)
        self._deadline = deadline  # runs only while a send waits for the client

    async def start(self, headers: dict[str, str], unfinished: bool = False) -> None:
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._pass_on({"type": START, "status": 200, "headers": raw}, unfinished)

    async def write(self, chunk: bytes, last: bool = False, unfinished: bool = False) -> None:
        if self._caller.gone.done():
            raise ConnectionResetError
        if last or not self._write_now(chunk):
            await self._pass_on({"type": BODY, "body": chunk, "more_body": not last}, unfinished)

    async def write_text(self, text: Iterable[str], last: bool = False) -> None:
        pieces = iter(text)
        await self._write_from(next_chunk(pieces), pieces, last)

    async def send_json(self, value: Any, headers: dict[str, str]) -> None:
        """The whole response. It has a Content-Length if it is one chunk."""
        pieces = json_pieces(value)
        chunk = next_chunk(pieces)
        length = {"Content-Length": str(len(chunk))} if len(chunk) < CHUNK_BYTES else {}
        await self.start(headers | length | {"Content-Type": "application/json"}, unfinished=True)
        await self._write_from(chunk, pieces, last=True)

    async def _write_from(self, chunk: bytes, pieces: Iterator[str], last: bool) -> None:
        while len(chunk) >= CHUNK_BYTES:
            await self.write(chunk, unfinished=True)
            chunk = await self._caller.write(CHUNK_BYTES, lambda: next_chunk(pieces))
        await self.write(chunk, last)

    async def _pass_on(self, message: Message, unfinished: bool) -> None:
        self._deadline.start()
        await self._send({**message, UNFINISHED: True} if unfinished else message)
        self._deadline.pause()


@asynccontextmanager
async def sending(caller: Caller, scope: Scope, send: Send) -> AsyncIterator[Sender]:
    """The block ends with an OSError once the client has left or has stopped reading."""
    async with awake_timeout(caller.settings.client_timeout) as deadline:
        deadline.pause()
        yield Sender(caller, scope, send, deadline)


class LargeJsonResponse(Response):
    """For a value whose size the client chose. Bytes are taken to be JSON already."""

    def __init__(self, caller: Caller, value: Any) -> None:
        super().__init__()
        self._caller = caller
        self._value = value

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(OSError):
            async with sending(self._caller, scope, send) as sender:
                if isinstance(self._value, bytes):
                    await self._send_bytes(sender, self._value)
                else:
                    await sender.send_json(self._value, {})

    async def _send_bytes(self, sender: Sender, body: bytes) -> None:
        await sender.start({"Content-Length": str(len(body)), "Content-Type": "application/json"})
        for start in range(0, len(body), CHUNK_BYTES):
            await sender.write(body[start : start + CHUNK_BYTES], last=start + CHUNK_BYTES >= len(body))
            await asyncio.sleep(0)  # a send to a fast reader does not wait
