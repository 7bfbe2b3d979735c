"""Keeps the arrival of many large bodies from filling each turn of the event loop."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..heap import Trimmer

UNPACED_BYTES = 32 << 10
CHUNKS_PER_TURN = 2


class PaceBodies:
    """After their first bytes, all bodies take turns, those that are being discarded too.

    A connection whose body is not taken stops reading. So a turn of the event loop stays short however many
    clients are sending, and a small request waits for none of them.
    """

    def __init__(self, app: ASGIApp, trimmer: Trimmer) -> None:
        self._app = app
        self._trimmer = trimmer
        self._turns = asyncio.Semaphore(CHUNKS_PER_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0
        unfinished = True

        async def paced_receive() -> Message:
            nonlocal received, unfinished
            if unfinished and received > UNPACED_BYTES:
                async with self._turns:
                    await asyncio.sleep(0)
            message = await receive()
            received += len(message.get("body", b""))
            unfinished = message.get("more_body", False)
            return message

        try:
            await self._app(scope, paced_receive, send)
        finally:
            self._trimmer.freed(received)  # even a body that was refused has filled its connection's buffers
