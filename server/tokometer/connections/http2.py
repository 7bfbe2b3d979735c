"""Hypercorn's HTTP/2, changed so that nothing which befalls one stream touches the others."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

import h2.events
from h2.connection import ConnectionState, H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import InvalidBodyLengthError, ProtocolError
from hypercorn.events import Closed
from hypercorn.protocol.events import Body, EndBody, Event, Request, StreamClosed
from hypercorn.protocol.h2 import H2Protocol
from hypercorn.protocol.http_stream import ASGIHTTPState, HTTPStream
from hypercorn.utils import filter_pseudo_headers
from starlette.types import Message, Receive, Scope, Send

from ..waiting import awake_timeout

STREAM_WINDOW_BYTES = 65535  # the protocol's default
# A handler outlives its stream a little, and a client may replace all of its 100 streams at once.
MOST_HANDLERS = 200
STARTS_PER_TURN = 2


class LenientConnection(H2Connection):
    """h2 ends the whole connection in two cases where RFC 9113 lets its streams go on."""

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        """Without an error, it only says that no more requests will come."""
        if frame.error_code:
            return super()._receive_goaway_frame(frame)
        event = h2.events.ConnectionTerminated()
        event.error_code = ErrorCodes.NO_ERROR
        return [], [event]

    def _receive_data_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        """A client that has had its refusal may end the body short of its Content-Length."""
        try:
            return super()._receive_data_frame(frame)
        except InvalidBodyLengthError:
            self.reset_stream(frame.stream_id, ErrorCodes.PROTOCOL_ERROR)
            if frame.flow_controlled_length:
                self.increment_flow_control_window(frame.flow_controlled_length)
            return [], [h2.events.StreamReset(stream_id=frame.stream_id)]


class Http2(H2Protocol):
    """Serves any number of requests, and gives each stream flow control of its own in both directions.

    A stream's window opens as its handler reads, so reading the socket never waits for a handler. A body
    that outlasts its response is discarded. A handler's `send` returns once the data is written. If the
    client gives it no window for `client_timeout`, the stream is reset, and the handler gets a disconnect.
    """

    within_head = False
    expects_input = True  # a client sends WINDOW_UPDATE as it reads
    task_group: Any  # the connection's Handlers

    def __init__(self, *arguments: Any, client_timeout: float) -> None:
        super().__init__(*arguments)
        settings = self.connection.local_settings
        self.connection = LenientConnection(self.connection.config)
        self.connection.local_settings = settings
        self.reusable = True
        self._client_timeout = client_timeout
        self._windows_changed = asyncio.Event()
        self._starts = asyncio.Semaphore(STARTS_PER_TURN)

    def farewell(self) -> bytes:
        """A GOAWAY, from which the client learns which requests it can safely send again."""
        if self.connection.state_machine.state is not ConnectionState.CLOSED:  # or one has named an error
            self.connection.close_connection()
        return self.connection.data_to_send()

    # From the client.

    async def _handle_events(self, events: list[h2.events.Event]) -> None:
        for event in events:
            match event:
                case h2.events.RequestReceived():
                    await self._create_stream(event)
                case h2.events.DataReceived():
                    await self._receive_body(event)
                case h2.events.StreamEnded() if event.stream_id in self.streams:
                    await self.streams[event.stream_id].handle(EndBody(event.stream_id))
                case h2.events.StreamReset():
                    await self._close_stream(event.stream_id)
                case h2.events.WindowUpdated() | h2.events.RemoteSettingsChanged():
                    self._windows_changed.set()
                case h2.events.ConnectionTerminated():
                    self.reusable = False
                    if event.error_code or not self.streams:
                        return await self.send(Closed())
        return await self._flush()

    async def _create_stream(self, request: h2.events.RequestReceived) -> None:
        stream_id = request.stream_id
        headers: list[Any] = request.headers
        fields = dict(headers)
        method, path = fields[b":method"], fields.get(b":path", b"/")
        if not method.isascii() or not path.partition(b"?")[0].isascii():
            return self._reset(stream_id, ErrorCodes.PROTOCOL_ERROR)
        if self.task_group.running >= MOST_HANDLERS:
            return self._reset(stream_id, ErrorCodes.REFUSED_STREAM)
        app = partial(self._run_app, stream_id)
        shared = (self.config, self.context, self.task_group, self.ssl, self.client, self.server)
        stream = HTTPStream(app, *shared, self.stream_send, stream_id)
        self.streams[stream_id] = stream
        head = Request(
            stream_id=stream_id,
            headers=filter_pseudo_headers(headers),
            http_version="2",
            method=method.decode().upper(),
            raw_path=path,
            state=self.connection_state,
        )
        return await stream.handle(head)

    async def _run_app(self, stream_id: int, scope: Scope, receive: Receive, send: Send) -> None:
        taken = 0

        async def receive_and_open_window() -> Message:
            nonlocal taken
            self._open_window(taken, stream_id)
            taken = 0
            await self._flush()
            message = await receive()
            taken = len(message.get("body", b""))
            return message

        if stream_id in self.streams:
            async with self._starts:
                await asyncio.sleep(0)  # the other connections' turn
        if stream_id in self.streams:  # or it was reset before its turn
            app: Any = self.app
            await app(scope, receive_and_open_window, send)

    async def _receive_body(self, event: h2.events.DataReceived) -> None:
        self._open_window(event.flow_controlled_length, stream_id=None)
        if stream := self.streams.get(event.stream_id):
            padding = event.flow_controlled_length - len(event.data)
            self._open_window(padding, event.stream_id)
            await stream.handle(Body(event.stream_id, event.data))
        else:
            self._open_window(event.flow_controlled_length, event.stream_id)

    def _open_window(self, size: int, stream_id: int | None) -> None:
        if size:
            with suppress(KeyError, ProtocolError):  # it has closed
                self.connection.increment_flow_control_window(size, stream_id)

    # To the client.

    async def send_task(self) -> None:
        """Handlers write for themselves. Hypercorn's task would buffer a reply without limit."""

    async def stream_send(self, event: Event) -> None:
        stream_id = event.stream_id
        if stream_id not in self.streams:
            return
        with suppress(ProtocolError):  # the connection has failed, and is about to close
            match event:
                case Body():
                    await self._send_body(stream_id, event.data)
                case EndBody():
                    self.connection.end_stream(stream_id)
                case StreamClosed():
                    await self._end_response(stream_id)
                case _:
                    await super().stream_send(event)
        await self._flush()

    async def _send_body(self, stream_id: int, data: bytes) -> None:
        unsent = memoryview(data)
        while unsent and (window := await self._wait_for_window(stream_id)):
            size = min(window, STREAM_WINDOW_BYTES, self.connection.max_outbound_frame_size)
            self.connection.send_data(stream_id, bytes(unsent[:size]))
            unsent = unsent[size:]
            await self._flush()
            if unsent:
                await asyncio.sleep(0)  # the other streams' turn

    async def _wait_for_window(self, stream_id: int) -> int:
        """How many bytes may be sent, or 0 if the stream has ended."""
        if stream_id in self.streams and (window := self.connection.local_flow_control_window(stream_id)) > 0:
            return window  # with no timer to set and cancel for each token
        try:
            async with awake_timeout(self._client_timeout):
                while stream_id in self.streams:
                    if (window := self.connection.local_flow_control_window(stream_id)) > 0:
                        return window
                    self._windows_changed.clear()
                    await self._windows_changed.wait()
        except TimeoutError:
            self._reset(stream_id, ErrorCodes.CANCEL)
            await self._close_stream(stream_id)
        return 0

    async def _end_response(self, stream_id: int) -> None:
        if self.streams[stream_id].state is not ASGIHTTPState.CLOSED:  # its handler gave up half way
            self._reset(stream_id, ErrorCodes.INTERNAL_ERROR)
        elif self._is_uploading(stream_id):  # some clients read no response until they have sent all
            self._open_window(STREAM_WINDOW_BYTES, stream_id)
        await self._close_stream(stream_id)

    def _is_uploading(self, stream_id: int) -> bool:
        stream = self.connection.streams.get(stream_id)
        return bool(stream and stream.open)

    def _reset(self, stream_id: int, reason: ErrorCodes) -> None:
        with suppress(ProtocolError):  # it has closed
            self.connection.reset_stream(stream_id, reason)

    async def _close_stream(self, stream_id: int) -> None:
        await super()._close_stream(stream_id)
        self._windows_changed.set()
