"""Takes one request to the engine, and its reply back."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing

import httpx
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..engines.client import unreachable
from ..errors import RequestError
from .replies import Reply
from .tap import Tap
from .upstream import Upstream, end_to_end
from .usage import UsageRemover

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
        while (await self._receive())["type"] != "http.disconnect":
            pass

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
            if not passing.done() and (self._whole or (reply and reply.ended)):
                await asyncio.wait([passing], timeout=USAGE_SECONDS)
            if passing.done():
                passing.result()
            else:
                self.client_left = True
        except ClientDisconnect:
            self.client_left = True
        except httpx.RequestError as error:
            if self.status is None:
                message = f"The engine does not answer: {unreachable(error)}"
                raise RequestError(message, None, "unavailable", BAD_GATEWAY) from None
            self.broke_off = True
        finally:
            leaving.cancel()
            passing.cancel()
            await asyncio.wait([passing])

    async def _pass(self, reply: Reply | None, asking: bytes | None, remover: UsageRemover | None) -> None:
        incoming = self._incoming
        body = bytes(incoming.start) if incoming.ended.is_set() else incoming.pieces()
        response = await self._upstream.send(self._scope, asking or body, readable=reply is not None)
        if asking and response.status_code in REJECTED:  # the fault may be ours, so the client's own is tried
            await response.aclose()
            response = await self._upstream.send(self._scope, body, readable=True)
            remover = None
        async with aclosing(response):
            self.status = response.status_code
            if (
                reply
                and response.is_success
                and response.headers.get("content-encoding") in (None, "identity")
            ):
                self.tap = Tap(reply, response.headers.get("content-type", ""), remover)
            await self._pass_response(response, self.tap)

    async def _pass_response(self, response: httpx.Response, tap: Tap | None) -> None:
        headers = end_to_end(
            response.headers.raw, [b"content-length"] if tap and tap.changes_the_body else ()
        )
        headers = [(name.lower(), value) for name, value in headers]
        await self._send({"type": "http.response.start", "status": response.status_code, "headers": headers})
        async for piece in response.aiter_raw():
            if passed := tap.feed(piece, time.monotonic()) if tap else piece:
                await self._send({"type": "http.response.body", "body": passed, "more_body": True})
        self._whole = True
        await self._send({"type": "http.response.body", "body": tap.end(time.monotonic()) if tap else b""})
