"""Hypercorn's HTTP/1, changed to go on reading while a request is answered, so that it sees a hang-up."""

from typing import Any

import h11
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol.h11 import H11Protocol

HEAD_BYTES = 1 << 16
PIPELINED_BYTES = 1 << 16
SENDING_A_REQUEST = (h11.IDLE, h11.SEND_BODY)


class OneRequest(h11.Connection):
    """Parses one request, and leaves what follows it in `trailing_data`.

    h11 would call those bytes an error or say PAUSED, at which Hypercorn stops reading.
    """

    def __init__(self) -> None:
        super().__init__(h11.SERVER, max_incomplete_event_size=HEAD_BYTES)

    def next_event(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        return super().next_event() if self.their_state in SENDING_A_REQUEST else h11.NEED_DATA


class Http1(H11Protocol):
    """Requests that are sent ahead wait for their turn, up to PIPELINED_BYTES of them.

    Past that they are discarded, and the connection closes after the current response. A client that
    pipelines must then send them again (RFC 9112, 9.3.2).
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.connection = OneRequest()
        self.reusable = True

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
            if len(self._unparsed) + len(data) > PIPELINED_BYTES:
                self.reusable = False
                return
        elif self.connection.their_state is h11.IDLE and not self._unparsed:
            data = data.lstrip(b"\r\n")  # some clients end a body with an empty line (RFC 9112, 2.2)
        if data:  # h11 takes no data for the end of the connection
            await super().handle(RawData(data))

    async def _maybe_recycle(self) -> None:
        """Hypercorn calls this when a response has ended."""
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
