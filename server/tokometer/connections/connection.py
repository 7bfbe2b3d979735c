"""One client's connection: moves its bytes, and decides when it ends."""

import asyncio
import fcntl
import logging
import termios
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from hypercorn import Config
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError
from starlette.types import ASGIApp

from ..heap import Trimmer
from ..waiting import Countdown
from .handlers import Handlers
from .http1 import Http1
from .http2 import Http2
from .turnstile import Turnstile

log = logging.getLogger("tokometer.http")

READ_BYTES = 1 << 14  # parsed in one turn of the event loop, however small the frames or chunks
# By default 120 s. Clients' pools and proxies keep a connection for up to 90 s, and must be the first to
# give it up, or they would send a request as it closes.
KEEP_ALIVE_TIMEOUTS = 2
# A connection that has only just opened is about to be used, though a busy client, or a packet that is sent
# again, takes over a second.
UNUSED_SPARE_SECONDS = 2
# One that has been answered may be used again after a Retry-After, or by a pool that keeps it for 5 s.
USED_SPARE_SECONDS = 6
HALF_CLOSED_SECONDS = 0.25  # a client such as netcat ends its own side, and still reads a quick answer
LINGER_SECONDS = 30
LINGER_POLL_SECONDS = 0.25  # nothing tells us when the client has acknowledged the last byte
WRITE_NOW = "tokometer.write_now"  # in the state of a request's scope; see `Connection._write_now`
WRITE_NOW_BYTES = 4 << 10  # what is held of it adds to what a slow client must read within its next timeout


@dataclass(frozen=True)
class Site:
    """What the connections to one port have in common."""

    app: ASGIApp
    client_timeout: float
    config: Config
    context: WorkerContext
    turnstile: Turnstile
    trimmer: Trimmer


class Connection:
    """Takes the place of Hypercorn's TCPServer, which holds a socket long after its client has gone.

    A connection is idle while no handler runs for it. It closes when the client does, when a request's head
    has taken `client_timeout`, or when it has been idle between requests for KEEP_ALIVE_TIMEOUTS of those.
    Its handlers then get a disconnect, and may outlive it.

    Input for a released socket draws a reset, which destroys what the kernel has yet to deliver. So a closed
    connection lingers, and discards its input, for up to LINGER_SECONDS. It calls `on_change` when `spare`
    or `released` changes.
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
        self.released = asyncio.Event()  # its descriptor is free
        self._site = site
        self._reader = reader
        self._writer = writer
        self._on_change = on_change
        self._handlers = Handlers(self._handlers_changed)
        self._received_bytes = 0
        self._client_left = False
        self._awaiting_head = False
        self._at_turnstile = False
        self._deadline = Countdown(site.client_timeout, self.close)
        self._until_spare = Countdown(UNUSED_SPARE_SECONDS, lambda: self._set_spare(True))
        self._until_spare_again = Countdown(USED_SPARE_SECONDS, lambda: self._set_spare(True))
        self._protocol: Http1 | Http2 = Http1(*self._protocol_arguments(), turnstile=site.turnstile)
        # A `send` then returns only when the kernel has all data so far, so `close` has nothing to wait for.
        writer.transport.set_write_buffer_limits(0)

    async def run(self) -> None:
        """Returns once the socket is released and the handlers have ended."""
        self._await_head()
        try:
            async with self._handlers:
                await self._read()
                await self._hang_up()
        except Exception:
            log.exception("A connection failed")
        finally:
            self.release()
            self._site.trimmer.freed(self._received_bytes)  # even a refused body has filled buffers

    @property
    def delivered(self) -> bool:
        """Whether the client's machine has acknowledged all that was sent."""
        if self._writer.is_closing():
            return True
        unacknowledged = fcntl.ioctl(self._writer.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))
        return not any(unacknowledged)

    @property
    def has_work_in_transit(self) -> bool:
        """Whether a release would lose input that waits to be parsed, or a reply that is on its way."""
        return (self._at_turnstile and not self.closed) or not self.delivered

    def close(self) -> None:
        if self.closed:
            return
        stopped_reading = self._writer.transport.get_write_buffer_size() > 0
        if stopped_reading or (self.delivered and not self._protocol.expects_input):
            self.release()
        else:
            self._linger()

    def release(self) -> None:
        """Close with no lingering."""
        if not self.released.is_set():
            self._say_farewell()
            self.released.set()
            self._deadline.stop()
            self._until_spare.stop()
            self._writer.transport.abort()
            self._on_change(self)

    def close_if_idle(self) -> None:
        if not self._handlers.running:
            self.close()

    def _say_farewell(self) -> None:
        if not self.closed and not self._writer.is_closing():
            self._writer.write(self._protocol.farewell())
        self.closed = True

    def _linger(self) -> None:
        self._say_farewell()
        with suppress(OSError):  # the client has reset it, which `_read` is about to see
            self._writer.write_eof()
        self._until_spare.start()
        self._set_deadline(LINGER_SECONDS, self.release)
        if not self._protocol.expects_input:
            self._release_once_delivered()

    def _release_once_delivered(self) -> None:
        if self.delivered:
            self.release()
        else:
            asyncio.get_running_loop().call_later(LINGER_POLL_SECONDS, self._release_once_delivered)

    def _protocol_arguments(self) -> tuple[object, ...]:
        site = self._site
        client, server = (self._writer.get_extra_info(name) for name in ("peername", "sockname"))
        addresses = (client and client[:2], server[:2])
        uses_tls = False
        state = {WRITE_NOW: self._write_now}
        return (site.app, site.config, site.context, self._handlers, state, uses_tls, *addresses, self._send)

    async def _read(self) -> None:
        try:
            while (data := await self._reader.read(READ_BYTES)) and not self.released.is_set():
                self._received_bytes += len(data)
                self._at_turnstile = True
                await self._site.turnstile.admit(len(data))
                self._at_turnstile = False
                if self.closed:
                    continue
                await self._receive(data)
                if self._protocol.within_head and not self._awaiting_head:
                    self._await_head()
        except OSError:
            self.release()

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
        if isinstance(event, RawData) and not self.closed and not self._writer.is_closing():
            try:
                self._writer.write(event.data)
                await self._writer.drain()
            except OSError:
                await self._send(Closed())
        elif isinstance(event, Closed):
            self.close()
            await self._protocol.handle(Closed())

    def _write_now(self, body: bytes) -> bool:
        """A shortcut for a small piece of a streamed body, past the middleware, Hypercorn and h11.

        It never waits. If it returns False, it has written nothing, and the piece must go through `send`.
        That is so whenever the kernel has yet to take an earlier piece, so at most one is held here.
        """
        protocol = self._protocol
        transport = self._writer.transport
        if not 0 < len(body) <= WRITE_NOW_BYTES:  # an empty chunk would end the body
            return False
        if not (isinstance(protocol, Http1) and protocol.connection.sends_chunks):
            return False
        if self.closed or transport.is_closing() or transport.get_write_buffer_size():
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(body), body))
        return True

    async def _hang_up(self) -> None:
        """Until we write to it, a client that has left looks like one that has only ended its own side."""
        self._client_left = True
        if self._handlers.running and not self.closed and not self._protocol.expects_input:
            self._set_deadline(HALF_CLOSED_SECONDS, self.release)
        else:
            self.release()
        await self._protocol.handle(Closed())

    def _handlers_changed(self) -> None:
        if self.closed:
            return
        if self._client_left:
            if not self._handlers.running:
                self.release()
        elif self._handlers.running:
            self._awaiting_head = False
            self._deadline.stop()
            self._until_spare.stop()
            self._until_spare = self._until_spare_again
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
            self._set_deadline(seconds, self.close)

    def _set_deadline(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._deadline.stop()
        self._deadline = Countdown(seconds, on_expiry)
        self._deadline.start()

    def _set_spare(self, spare: bool) -> None:
        if spare != self.spare:
            self.spare = spare
            self._on_change(self)
