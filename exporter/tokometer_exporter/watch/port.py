"""Serves a watcher's port with uvicorn. Our own server's connections need Linux."""

import asyncio
import logging
import signal
import socket

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

KEEP_ALIVE_SECONDS = 120  # clients' pools keep a connection for up to 90 s, and must be the first to close it
SIGNAL_SECONDS = 0.5  # between looks at whether one has come; each wake costs as much as a token
BOOKING_SECONDS = 1  # for the requests that the shutdown's deadline has cut short
CUT_SHORT = "ASGI callable returned without"  # how uvicorn reports a connection that we close on purpose
WRITE_CHUNK = "tokometer.write_chunk"  # in the state of a request's scope


class Connection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {WRITE_CHUNK: self._write_chunk}

    def _write_chunk(self, piece: bytes) -> bool:
        """A shortcut past ASGI for a piece of a chunked body. If it would have to wait, it writes nothing."""
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            return False
        self.transport.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        return True


class Server(uvicorn.Server):
    async def main_loop(self) -> None:
        while not await self.on_tick(0):  # noqa: ASYNC110 (a signal's handler can set no event)
            await asyncio.sleep(SIGNAL_SECONDS)


async def serve(app: ASGIApp, listener: socket.socket, shutdown_seconds: float) -> None:
    """Until SIGINT or SIGTERM."""
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,  # a query may hold a key
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=round(shutdown_seconds),
    )
    uvicorn_log = logging.getLogger("uvicorn.error")
    uvicorn_log.setLevel(logging.ERROR)  # its warnings are about single clients
    uvicorn_log.addFilter(lambda record: CUT_SHORT not in record.getMessage())
    server = Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again when it has ended
        signal.signal(number, server.handle_exit)
    await server.serve([listener])
    if cancelled := server.server_state.tasks:
        await asyncio.wait(cancelled, timeout=BOOKING_SECONDS)
