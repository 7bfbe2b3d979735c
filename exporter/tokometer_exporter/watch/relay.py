"""Takes one request to the engine, and its reply back."""

import asyncio
from collections.abc import AsyncIterator
from time import perf_counter as clock  # on Windows, `monotonic` moves in steps of 16 ms

import h11
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..engines.client import unreachable
from ..errors import RequestError
from ..responses import hang_up
from .exchange import Broken, Exchange
from .port import WRITE_CHUNK
from .replies import Reply
from .tap import Tap
from .upstream import Upstream, end_to_end
from .usage import UsageRemover

REDIRECT = 300  # the first status that is no success
BAD_GATEWAY = 502
REJECTED = (400, 422)
USAGE_SECONDS = 1.0  # that the usage gets to arrive, after a client has left at the reply's last word


class Incoming:
    """A request's body as it arrives, and then its client's leaving."""

    def __init__(self, receive: Receive) -> None:
        self.start = bytearray()  # what `read_more` has taken
        self.ended = asyncio.Event()
        self._receive = receive

    async def read_more(self) -> None:
        self.start += await self._next()

    async def pieces(self) -> AsyncIterator[bytes]:
        """The whole body."""
        yield bytes(self.start)
        while not self.ended.is_set():
            yield await self._next()

    async def leaving(self) -> None:
        await self.ended.wait()
        await hang_up(self._receive)

    async def _next(self) -> bytes:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        if not message.get("more_body"):
            self.ended.set()
        piece: bytes = message.get("body", b"")
        return piece


class Relay:
    """Passes a reply on as it comes, and shows it to `reply`, if there is one.

    A client that leaves closes the engine's connection, and an engine that breaks off closes the client's.
    Afterwards the attributes say how it went.
    """

    def __init__(self, upstream: Upstream, scope: Scope, incoming: Incoming, send: Send) -> None:
        self.status: int | None = None  # the engine's
        self.tap: Tap | None = None
        self.client_left = False
        self.broke_off = False
        self._upstream = upstream
        self._scope = scope
        self._incoming = incoming
        self._send = send
        self._whole = False  # the engine has sent all of it

    async def run(
        self, reply: Reply | None = None, asking: bytes | None = None, remover: UsageRemover | None = None
    ) -> None:
        """`asking` replaces the body, and `remover` undoes that. Raises RequestError if nothing answers."""
        passing = asyncio.create_task(self._pass(reply, asking, remover))
        leaving = asyncio.create_task(self._incoming.leaving())
        try:
            await asyncio.wait([passing, leaving], return_when=asyncio.FIRST_COMPLETED)
            self._catch_up()
            if not passing.done() and (self._whole or (reply and reply.ended)):
                await asyncio.wait([passing], timeout=USAGE_SECONDS)
            if passing.done():
                passing.result()
            else:
                self.client_left = True
        except ClientDisconnect:
            self.client_left = True
        except Broken as error:
            if self.status is None:
                message = f"The engine does not answer: {unreachable(error)}"
                raise RequestError(message, None, "unavailable", BAD_GATEWAY) from None
            self.broke_off = True
        finally:
            leaving.cancel()
            passing.cancel()
            await asyncio.wait([passing])
            self._catch_up()

    def _catch_up(self) -> None:
        if self.tap:
            self.tap.catch_up()

    async def _pass(self, reply: Reply | None, asking: bytes | None, remover: UsageRemover | None) -> None:
        if asking:
            async with self._upstream.exchange(self._scope, whole(asking), len(asking), True) as exchange:
                head = await exchange.head()
                # A rejection may be our fault, so the client's own body is then tried.
                if head.status_code not in REJECTED:
                    return await self._pass_response(exchange, head, reply, remover)
        incoming = self._incoming
        length = len(incoming.start) if incoming.ended.is_set() else None
        async with self._upstream.exchange(self._scope, incoming.pieces(), length, bool(reply)) as exchange:
            return await self._pass_response(exchange, await exchange.head(), reply, None)

    async def _pass_response(
        self, exchange: Exchange, head: h11.Response, reply: Reply | None, remover: UsageRemover | None
    ) -> None:
        self.status = head.status_code
        given = Headers(raw=list(head.headers))
        if reply and self.status < REDIRECT and given.get("content-encoding", "identity") == "identity":
            self.tap = Tap(reply, given.get("content-type", ""), remover)
        tap = self.tap
        has_length = "content-length" in given and "transfer-encoding" not in given
        has_length &= not (tap and tap.changes_the_body)
        headers = end_to_end(head.headers, () if has_length else [b"content-length"])
        await self._send({"type": "http.response.start", "status": self.status, "headers": headers})

        is_chunked = not has_length and self._scope["http_version"] == "1.1"
        write_chunk = self._scope["state"][WRITE_CHUNK] if is_chunked else None

        def take(piece: bytes) -> bytes:
            passed = tap.feed(piece, clock()) if tap else piece
            return b"" if passed and write_chunk and write_chunk(passed) else passed

        while left := await exchange.body(take):
            await self._send({"type": "http.response.body", "body": left, "more_body": True})
        self._whole = True
        await self._send({"type": "http.response.body", "body": tap.end(clock()) if tap else b""})


async def whole(body: bytes) -> AsyncIterator[bytes]:
    yield body
