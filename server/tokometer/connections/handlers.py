"""Runs the application for each request of a connection, and hands it the request's body."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from hypercorn import Config
from hypercorn.asyncio.task_group import TaskGroup

log = logging.getLogger("tokometer.http")

UNREAD_BYTES = 1 << 16  # over an HTTP/2 stream's window, so that only HTTP/1 ever waits in `put`

Message = Any  # Hypercorn and Starlette each have their own types for ASGI's dictionaries


class Inbox:
    """What one request's `receive` returns: the body as it arrives, then a disconnect for every call.

    Hypercorn's queue makes the disconnect wait for room, which never comes if the body is not read.
    """

    def __init__(self) -> None:
        self._body = bytearray()
        self._end_unread = False
        self._disconnect: Message = None
        self._changed = asyncio.Event()

    async def put(self, message: Message) -> None:
        """Returns once there is room for more."""
        if message["type"] == "http.request":
            self._body += message["body"]
            self._end_unread = not message["more_body"]
        elif message["type"].endswith(".disconnect"):
            self._disconnect = message
        self._changed.set()
        await self._until(lambda: len(self._body) <= UNREAD_BYTES or self._disconnect)

    async def get(self) -> Message:
        await self._until(lambda: self._body or self._end_unread or self._disconnect)
        if not self._body and not self._end_unread:
            return self._disconnect
        message = {"type": "http.request", "body": bytes(self._body), "more_body": not self._end_unread}
        self._body.clear()
        self._end_unread = False
        self._changed.set()
        return message

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()


class Handlers(TaskGroup):
    """The tasks that answer one connection's requests. It calls `on_change` when one starts or ends."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        super().__init__(asyncio.get_running_loop())
        self.running = 0
        self._on_change = on_change

    async def spawn_app(
        self, app: Any, config: Config, scope: Any, send: Callable[[Message], Awaitable[None]]
    ) -> Callable[[Message], Awaitable[None]]:
        inbox = Inbox()
        self.spawn(self._answer, app, scope, inbox, send)
        self.running += 1
        self._on_change()
        return inbox.put

    async def _answer(
        self, app: Any, scope: Any, inbox: Inbox, send: Callable[[Message], Awaitable[None]]
    ) -> None:
        try:
            await app(scope, inbox.get, send)
        except Exception:
            log.exception("A request's handler failed")
        await send(None)  # Hypercorn then ends the response, with a 500 if none has begun
        self.running -= 1
        self._on_change()
