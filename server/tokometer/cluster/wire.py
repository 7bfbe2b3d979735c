"""Stands in for a client's connection, so that a replica runs the same application as a single server."""

import asyncio
from contextlib import suppress

from starlette.types import Message

from ..api.sending import BODY, UNFINISHED


def joined(messages: list[Message]) -> list[Message]:
    """The response's start, if it is among them, and one message for all the pieces of its body."""
    start = [message for message in messages if message["type"] != BODY]
    pieces = [message for message in messages if message["type"] == BODY]
    if not pieces:
        return start
    return [*start, {**pieces[-1], "body": b"".join(piece["body"] for piece in pieces)}]


class Wire:
    """`receive` and `send` are the application's end. The replica reads the other with `take`.

    It passes on whole events only, so that the entry point can end a stream whose replica is lost.
    """

    def __init__(self, body: bytes) -> None:
        self._unread: list[Message] = [{"type": "http.request", "body": body}]
        self._messages: list[Message] = []
        self._unfinished: list[Message] = []
        self._news = asyncio.Event()
        self.closed = asyncio.Event()

    async def receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        await self.closed.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        self._unfinished.append(message)
        if message.get(UNFINISHED):
            return
        self._messages += self._unfinished
        self._unfinished = []
        self._news.set()
        if message["type"] == BODY and not message.get("more_body"):
            self.close()

    def close(self, _: object = None) -> None:
        self.closed.set()
        self._news.set()

    async def take(self, pause: float) -> list[Message]:
        """All that the application has sent, after a pause that the response's end cuts short."""
        if pause:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self.closed.wait()
        await self._news.wait()
        self._news.clear()
        messages, self._messages = self._messages, []
        return joined(messages)
