"""Reads a reply's bytes on their way to the client."""

import re

from ..engines.values import parsed
from .replies import Reply
from .usage import UsageRemover, data_of

MOST_HELD_BYTES = 8 << 20  # of one event or body; the rest of a larger one passes unread
EVENT_END = re.compile(rb"\r\n\r\n|\n\n")
LINE_END = re.compile(rb"\n")
LONGEST_END = 4
# Events are parsed many at a time, since one alone meets cold caches, and takes several times as long.
MOST_UNREAD_BYTES = 1 << 14


class Tap:
    """Gives a `Reply` the events in the pieces that pass, however they were cut.

    Each piece passes at once. Only with a `remover` is an event held until it is whole. The reply is up to
    date after `catch_up` or `end`.
    """

    def __init__(self, reply: Reply, content_type: str, remover: UsageRemover | None) -> None:
        self.streamed = "text/event-stream" in content_type or "ndjson" in content_type
        self.has_events = "text/event-stream" in content_type and not reply.streams_lines
        self._reply = reply
        self._remover = remover if self.has_events else None
        self._unfinished = bytearray()
        self._unread: list[tuple[bytes, float]] = []  # events, and when each came
        self._unread_bytes = 0
        self.gave_up = False

    @property
    def changes_the_body(self) -> bool:
        return self._remover is not None

    def feed(self, piece: bytes, at: float) -> bytes:
        """Returns what the client gets now."""
        if self.gave_up:
            return piece
        if self.streamed and not self._unfinished and self._is_one_event(piece):  # as for nearly every token
            passed = self._read(piece, at)
            return passed if self._remover else piece
        searched = max(0, len(self._unfinished) - LONGEST_END)
        self._unfinished += piece
        passed = b""
        while self.streamed and (end := self._end_of_event(searched)):
            passed += self._read(bytes(self._unfinished[:end]), at)
            del self._unfinished[:end]
            searched = 0
        if len(self._unfinished) > MOST_HELD_BYTES:
            self.gave_up = True
            passed += self._rest()
        return passed if self._remover else piece

    def catch_up(self) -> None:
        for raw, at in self._unread:
            self._take(raw, at)
        self._unread.clear()
        self._unread_bytes = 0

    def end(self, at: float) -> bytes:
        """The body has ended. Returns what the client has yet to get."""
        self.catch_up()
        rest = bytes(self._unfinished)
        if self.streamed:
            self._take(rest, at)
        else:  # it may be lines of JSON under the wrong type, or a list of replies
            body = parsed(rest)
            events = [parsed(line) for line in rest.splitlines()] if body is None else [body]
            for event in body if isinstance(body, list) else events:
                self._reply.take(event, at)
            self._reply.is_whole = True
        return self._rest()

    def _is_one_event(self, piece: bytes) -> bool:
        ending = b"\n\n" if self.has_events else b"\n"
        return piece.endswith(ending) and piece.count(b"\n") == len(ending)

    def _end_of_event(self, start: int) -> int | None:
        match = (EVENT_END if self.has_events else LINE_END).search(self._unfinished, start)
        return match.end() if match else None

    def _take(self, raw: bytes, at: float) -> None:
        data = data_of(raw) if self.has_events else raw
        self._reply.is_whole |= data.strip() == b"[DONE]"
        self._reply.take(parsed(data), at)

    def _read(self, raw: bytes, at: float) -> bytes:
        self._unread.append((raw, at))
        self._unread_bytes += len(raw)
        if self._unread_bytes > MOST_UNREAD_BYTES:
            self.catch_up()
        return self._remover.without_usage(raw) if self._remover else b""

    def _rest(self) -> bytes:
        rest = self._remover.rest() + self._unfinished if self._remover else b""
        self._unfinished.clear()
        return rest
