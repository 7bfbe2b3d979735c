"""Hypercorn's HTTP/1, changed to go on reading while a request is answered, so that it sees a hang-up."""

from typing import Any

import h11
from h11._receivebuffer import ReceiveBuffer
from h11._writers import ChunkedWriter
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol.h11 import H11Protocol

from .turnstile import Turnstile

HEAD_BYTES = 1 << 16
HEAD_LINES = 256
PIPELINED_BYTES = 1 << 16
SENDING_A_REQUEST = (h11.IDLE, h11.SEND_BODY)


class FewLines(ReceiveBuffer):
    """Refuses a head or a trailer of over HEAD_LINES, since h11 parses all of its lines in one go."""

    def maybe_extract_lines(self) -> list[bytearray] | None:
        lines = super().maybe_extract_lines()
        if lines and len(lines) > HEAD_LINES:
            raise h11.LocalProtocolError("too many header lines", error_status_hint=431)
        return lines


class OneRequest(h11.Connection):
    """Parses one request, and leaves what follows it in `trailing_data`.

    h11 would call those bytes an error or say PAUSED, at which Hypercorn stops reading.
    """

    def __init__(self) -> None:
        super().__init__(h11.SERVER, max_incomplete_event_size=HEAD_BYTES)
        self._receive_buffer = FewLines()

    @property
    def sends_chunks(self) -> bool:
        """Whether a response's body is under way, in chunked encoding. A chunk changes no state here."""
        return type(self._writer) is ChunkedWriter

    def next_event(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        return super().next_event() if self.their_state in SENDING_A_REQUEST else h11.NEED_DATA


class Http1(H11Protocol):
    """Requests that are sent ahead wait for their turn, up to PIPELINED_BYTES of them.

    Past that they are discarded, and the connection closes after the current response. A client that
    pipelines must then send them again (RFC 9112, 9.3.2).
    """

    connection: OneRequest

    def __init__(self, *arguments: Any, turnstile: Turnstile) -> None:
        super().__init__(*arguments)
        self.connection = OneRequest()
        self.reusable = True
        self._turnstile = turnstile
        self._overflowed = False

    @property
    def expects_input(self) -> bool:
        """Whether the client was last seen in the middle of sending."""
        return self._overflowed or self.connection.their_state in (h11.SEND_BODY, h11.ERROR)

    @property
    def within_head(self) -> bool:
        """Whether a request has begun to arrive, but not yet all of its headers."""
        return self.connection.their_state is h11.IDLE and bool(self._unparsed)

    def farewell(self) -> bytes:
        return b""

    async def handle(self, event: Event) -> None:
        if isinstance(event, RawData):
            await self._receive(event.data)
        else:
            self.reusable = False
            await super().handle(event)

    @property
    def _unparsed(self) -> bytes:
        return self.connection.trailing_data[0]

    async def _receive(self, data: bytes) -> None:
        if self.connection.their_state not in SENDING_A_REQUEST:
            if self._overflowed or len(self._unparsed) + len(data) > PIPELINED_BYTES:
                self._overflowed = True
                self.reusable = False
                return
        elif self.connection.their_state is h11.IDLE and not self._unparsed:
            data = data.lstrip(b"\r\n")  # some clients end a body with an empty line (RFC 9112, 2.2)
        if data:  # h11 takes no data for the end of the connection
            await super().handle(RawData(data))

    async def _maybe_recycle(self) -> None:
        """Hypercorn calls this when a response has ended."""
        if self.reusable and self._unparsed:  # it was only stored when it arrived
            await self._turnstile.admit(len(self._unparsed))
        await super()._maybe_recycle()
        if not self.reusable:
            await self.send(Closed())
        elif self.connection.their_state is h11.IDLE:
            pipelined = self._unparsed
            self.connection = OneRequest()
            await self._receive(pipelined)

    async def _check_protocol(self, event: h11.Request) -> None:
        """Only the first request may switch to HTTP/2: a later one may be parsed in a handler's task."""
        if not self.keep_alive_requests:
            await super()._check_protocol(event)
