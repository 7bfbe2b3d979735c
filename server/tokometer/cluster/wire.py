"""Stands in for a client's connection, so that a replica runs the same application as a single server."""

import asyncio
from contextlib import suppress

from starlette.types import Message

BODY = "http.response.body"


class Wire:
    """`receive` and `send` are the application's end. The replica reads the other with `take`."""

    def __init__(self, body: bytes) -> None:
        self._unread: list[Message] = [{"type": "http.request", "body": body}]
        self._messages: list[Message] = []
        self._news = asyncio.Event()
        self.closed = asyncio.Event()

    async def receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        await self.closed.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == BODY and self._messages and self._messages[-1]["type"] == BODY:
            message = {**message, "body": self._messages.pop()["body"] + message["body"]}
        self._messages.append(message)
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
        return messages
