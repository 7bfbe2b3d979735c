"""Reads calls in Gemma 4's notation."""

import re

from ..gemma import CALL_CLOSE, CALL_OPEN, CALL_PREFIX, QUOTE
from ..json_text import read_json, write_json
from ..shape import ReplyShape
from .json_calls import CLOSERS, QUOTES, take_string
from .parameters import ToolParameters
from .stream import SPACE, Reading, TextStream
from .written import Part, WrittenCall, is_call

NAME = re.compile(r"[^\s<{]*")
BARE = re.compile(r"""[^,{}\[\]<"']*""")  # a key with its colon, a scalar, or both


class GemmaCallReader:
    """Reads the call that follows an opening tag, by rewriting its arguments as JSON.

    A call's end is found by its brackets, so a string may hold any tag. What proves not to be a call is
    left in the stream, to be cut as text.
    """

    def __init__(self, stream: TextStream, shape: ReplyShape, tools: ToolParameters, trusted: bool) -> None:
        """`trusted` says that the call is in the answer, and not a draft in the reasoning."""
        self._stream = stream
        self._shape = shape
        self._tools = tools
        self._trusted = trusted

    def read(self) -> Reading[list[Part]]:
        stream = self._stream
        has_prefix = bool((yield from stream.accept(CALL_PREFIX)))
        yield from stream.take_while(SPACE)
        name = yield from stream.take_while(NAME)
        yield from stream.take_while(SPACE)
        if not (yield from stream.peek("{")):
            return []
        try:
            text, lacks_brace = yield from self._object(self._tools.of(name).names)
            arguments, _ = read_json(text + "}" if lacks_brace else text)  # its template writes None itself
        except ValueError:
            return []
        yield from stream.take_while(SPACE)
        closed = bool((yield from stream.accept(CALL_CLOSE)))
        if not (closed or stream.ends_here("model", "stop_string") or (yield from stream.peek(CALL_OPEN))):
            return []
        if not is_call(self._shape, name, self._trusted and has_prefix and closed and not lacks_brace):
            return []
        return [WrittenCall(name, write_json(arguments), stream.cut())]

    def _object(self, names: set[str]) -> Reading[tuple[str, bool]]:
        """The JSON of as much as looks like an object, and whether that lacks nothing but its last brace."""
        stream = self._stream
        pieces: list[str] = []  # none is blank
        awaited: list[str] = []
        while True:
            mark = yield from stream.peek(QUOTE, *QUOTES, *CLOSERS, *CLOSERS.values(), ",", CALL_CLOSE)
            if mark in (*CLOSERS, *awaited[-1:], ","):
                pieces.append(stream.take(1))
                if mark in CLOSERS:
                    awaited.append(CLOSERS[mark])
                elif mark != ",":
                    awaited.pop()
            elif mark == QUOTE:
                pieces.append((yield from self._raw_string()))
            elif mark in QUOTES and pieces[-1][-1] in "{[,:":  # models fall back into JSON
                pieces.append((yield from take_string(stream)))
            else:
                # A number may have been cut short, and more members may have been meant after a comma.
                after_value = pieces[-1][-1] in '"}]'
                finished = mark == CALL_CLOSE or (stream.ends_here("model") and after_value)
                return " ".join(pieces), finished and awaited == ["}"]
            if not awaited:
                return " ".join(pieces), False
            if bare := (yield from stream.take_while(BARE)).strip():
                starts_member = awaited[-1] == "}" and pieces[-1] in ("{", ",")
                pieces.append(with_quoted_key(bare, names) if starts_member else bare)

    def _raw_string(self) -> Reading[str]:
        stream = self._stream
        stream.take(len(QUOTE))
        text = yield from stream.take_until(QUOTE)
        if not (yield from stream.accept(QUOTE)):
            raise ValueError("the string is not closed")
        return write_json(text)


def with_quoted_key(member: str, names: set[str]) -> str:
    """A key may hold colons, if no bare value follows it or the tool has a parameter of that name."""
    key, colon, value = member.rpartition(":")
    if value and key not in names:
        key, colon, value = member.partition(":")
    return write_json(key.strip()) + colon + value
