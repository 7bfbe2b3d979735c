"""Discards the rest of a request's body when its answer is ready before it has been read."""

import asyncio
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..waiting import awake_timeout, first_of


def has_http1_body(scope: Scope) -> bool:
    """In HTTP/2 a response can end before its request, and the connection discards the rest."""
    if scope["type"] != "http" or scope.get("http_version") == "2":
        return False
    headers = Headers(scope=scope)
    return "transfer-encoding" in headers or headers.get("content-length", "0") != "0"


class DiscardUnreadBody:
    """Hypercorn would drop an HTTP/1 connection unannounced.

    The client would then see a network error in place of a 401 or a 413, or on its next request.
    """

    def __init__(self, app: ASGIApp, seconds: float) -> None:
        self._app = app
        self._seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not has_http1_body(scope):
            return await self._app(scope, receive, send)
        all_read = asyncio.Event()

        async def noting_receive() -> Message:
            message = await receive()
            if not message.get("more_body"):
                all_read.set()
            return message

        async def discard() -> None:
            while not all_read.is_set():
                await noting_receive()

        async def patient_send(message: Message) -> None:
            if all_read.is_set() or message["type"] != "http.response.body" or message.get("more_body"):
                return await send(message)
            # The answer has a Content-Length, so the client has all of it after this.
            await send({**message, "more_body": True})
            with suppress(TimeoutError):
                async with awake_timeout(self._seconds):
                    await first_of(discard(), all_read.wait())  # another task may be receiving too
            return await send({**message, "body": b""})

        return await self._app(scope, noting_receive, patient_send)
