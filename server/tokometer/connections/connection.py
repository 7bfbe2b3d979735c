"""One client's connection: moves its bytes, and decides when it ends."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from hypercorn import Config
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError
from starlette.types import ASGIApp

from ..waiting import Countdown
from .handlers import Handlers
from .http1 import Http1
from .http2 import Http2

log = logging.getLogger("tokometer.http")

READ_BYTES = 1 << 14  # parsed in one turn of the event loop, however small the frames or chunks
# By default 120 s. Clients' pools and proxies keep a connection for up to 90 s, and must be the first to
# give it up, or they would send a request as it closes.
KEEP_ALIVE_TIMEOUTS = 2
SPARE_AFTER_SECONDS = 1  # a connection that has only just opened, or been answered, is about to be used
HALF_CLOSED_SECONDS = 0.25  # a client such as netcat ends its own side, and still reads a quick answer


@dataclass(frozen=True)
class Site:
    """What the connections to one port have in common."""

    app: ASGIApp
    client_timeout: float
    config: Config
    context: WorkerContext


class Connection:
    """Takes the place of Hypercorn's TCPServer, which holds a socket long after its client has gone.

    A connection is idle while no handler runs for it. It closes when the client does, when a request's head
    has taken `client_timeout`, or when it has been idle between requests for KEEP_ALIVE_TIMEOUTS of those.
    Its handlers then get a disconnect, and may outlive it. It calls `on_change` when `spare` or `closed`
    changes.
    """

    def __init__(
        self,
        site: Site,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        on_change: Callable[["Connection"], None],
    ) -> None:
        self.spare = False  # idle for long enough to give way to a new connection
        self.closed = False
        self._site = site
        self._reader = reader
        self._writer = writer
        self._on_change = on_change
        self._handlers = Handlers(self._handlers_changed)
        self._client_left = False
        self._awaiting_head = False
        self._deadline = Countdown(site.client_timeout, self.close)
        self._until_spare = Countdown(SPARE_AFTER_SECONDS, lambda: self._set_spare(True))
        self._protocol: Http1 | Http2 = Http1(*self._protocol_arguments())
        # A `send` then returns only when the kernel has its data, so `close` has nothing to wait for.
        writer.transport.set_write_buffer_limits(0)

    async def run(self) -> None:
        """Returns once the socket is closed and the handlers have ended."""
        self._await_head()
        try:
            async with self._handlers:
                await self._read()
                await self._hang_up()
        except Exception:
            log.exception("A connection failed")
        finally:
            self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._deadline.stop()
        self._until_spare.stop()
        if not self._writer.is_closing():
            self._writer.write(self._protocol.farewell())
            self._writer.transport.abort()
        self._on_change(self)

    def close_if_idle(self) -> None:
        if not self._handlers.running:
            self.close()

    def _protocol_arguments(self) -> tuple[object, ...]:
        site = self._site
        client, server = (self._writer.get_extra_info(name) for name in ("peername", "sockname"))
        addresses = (client and client[:2], server[:2])
        uses_tls = False
        return (site.app, site.config, site.context, self._handlers, {}, uses_tls, *addresses, self._send)

    async def _read(self) -> None:
        try:
            while (data := await self._reader.read(READ_BYTES)) and not self.closed:
                await self._receive(data)
                if self._protocol.within_head and not self._awaiting_head:
                    self._await_head()
                if len(data) == READ_BYTES:  # more may be buffered, and `read` would not yield
                    await asyncio.sleep(0)
        except OSError:
            self.close()

    async def _receive(self, data: bytes) -> None:
        try:
            await self._protocol.handle(RawData(data))
        except (H2ProtocolAssumedError, H2CProtocolRequiredError) as switch:
            await self._switch_to_http2(switch)

    async def _switch_to_http2(self, switch: H2ProtocolAssumedError | H2CProtocolRequiredError) -> None:
        self._protocol = Http2(*self._protocol_arguments(), client_timeout=self._site.client_timeout)
        if isinstance(switch, H2ProtocolAssumedError):
            await self._protocol.initiate()
        else:
            try:
                await self._protocol.initiate(switch.headers, switch.settings)
            except Exception:  # three libraries read the HTTP2-Settings header, each with errors of its own
                return self.close()
        return await self._protocol.handle(RawData(switch.data))

    async def _send(self, event: Event) -> None:
        if isinstance(event, RawData) and not self._writer.is_closing():
            try:
                self._writer.write(event.data)
                await self._writer.drain()
            except OSError:
                await self._send(Closed())
        elif isinstance(event, Closed):
            self.close()
            await self._protocol.handle(Closed())

    async def _hang_up(self) -> None:
        self._client_left = True
        await self._protocol.handle(Closed())
        self._close_in(HALF_CLOSED_SECONDS)

    def _handlers_changed(self) -> None:
        if self.closed or self._client_left:  # `run` closes it when the last handler ends
            return
        if self._handlers.running:
            self._awaiting_head = False
            self._deadline.stop()
            self._until_spare.stop()
            self._set_spare(False)
        elif self._site.context.terminated.is_set() or not self._protocol.reusable:
            self.close()
        elif self._protocol.within_head:
            self._await_head()
        else:
            self._idle_for(KEEP_ALIVE_TIMEOUTS * self._site.client_timeout)

    def _await_head(self) -> None:
        """The time is for the whole head, so a client that trickles gains none."""
        if not self._handlers.running:
            self._awaiting_head = True
            self._idle_for(self._site.client_timeout)

    def _idle_for(self, seconds: float) -> None:
        if not self.closed:
            self._set_spare(False)
            self._until_spare.start()
            self._close_in(seconds)

    def _close_in(self, seconds: float) -> None:
        if not self.closed:
            self._deadline.stop()
            self._deadline = Countdown(seconds, self.close)
            self._deadline.start()

    def _set_spare(self, spare: bool) -> None:
        if spare != self.spare:
            self.spare = spare
            self._on_change(self)
