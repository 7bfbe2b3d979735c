"""Reads calls whose arguments are JSON: objects, lists of them, and name[ARGS]{...}."""

import re
from dataclasses import dataclass
from typing import Any

from ..formats import ARGS_TAG, CALL_ID_TAG, ToolFormat
from ..json_text import read_json, unique_keys, write_json
from ..shape import ReplyShape
from .parameters import ToolParameters
from .stream import SPACE, Reading, TextStream
from .written import Part, WrittenCall, is_call

FENCE = "```"
QUOTES = ('"', "'")
CLOSERS = {"{": "}", "[": "]"}
ARGUMENTS_KEYS = ("arguments", "parameters")  # models mix them up, whichever their template shows
SCALARS = re.compile(r"[\s\w.+,:-]*")  # all that stands between strings and brackets
NAME = re.compile(r"[^\s\[{]*")
SEPARATORS = re.compile(r"[\s,;}]*")  # with any closing brace too many


@dataclass(frozen=True)
class Body:
    """A call without its tags."""

    name: str
    arguments: dict[str, Any]
    repaired: bool
    has_arguments_key: bool = True


def take_string(stream: TextStream) -> Reading[str]:
    """Take the string whose quote comes next, or the rest of the text if it is not closed."""
    quote = stream.take(1)
    pieces = [quote]
    while True:
        pieces.append((yield from stream.take_until(quote, "\\")))
        mark = stream.take(1)
        pieces.append(mark)
        if mark != "\\":
            return "".join(pieces)
        pieces.append((yield from stream.take_character()))


class JsonCallReader:
    """Reads the calls that follow one opening tag, or that start a reply without one.

    A call's end is found by its brackets, so a string may hold any tag. Reading stops at the first thing
    that is not a call, and leaves what it took of that in the stream, to be cut as text.
    """

    def __init__(
        self, stream: TextStream, shape: ReplyShape, tools: ToolParameters, format: ToolFormat, trusted: bool
    ) -> None:
        """`trusted` says that the format's tag has opened the calls, and in the answer."""
        self._stream = stream
        self._shape = shape
        self._tools = tools
        self._format = format
        self._trusted = trusted
        self._tags = (format.open, format.close) if format.close else (format.open,)
        self._fenced = False
        self._in_list = False
        self._separators = ""  # after the last object

    def read(self, parts: list[Part]) -> Reading[None]:
        """Add each call to `parts`, as soon as what follows it shows that it is whole."""
        stream = self._stream
        self._fenced = bool((yield from stream.accept(f"{FENCE}json", FENCE)))
        yield from stream.take_while(SPACE)
        if not (yield from stream.peek(*self._tags)):
            self._in_list = bool((yield from stream.accept("[")))
            yield from stream.take_while(SPACE)
        while True:
            try:
                body = yield from self._body()
                following = yield from self._following()
                end = stream.taken_length
                yield from self._check_ended(body, following)
            except ValueError:
                return
            if following == "{" and not (body.arguments or body.has_arguments_key or self._in_list):
                return  # the next object may be its arguments
            closed = not self._format.close or following in (self._format.close, "{")
            if not is_call(self._shape, body.name, self._trusted and closed and not body.repaired):
                return
            taken = stream.cut()
            source = taken[:end].rstrip()
            parts += [WrittenCall(body.name, write_json(body.arguments), source), taken[len(source) :]]
            if following in self._tags or (following is None and self._format.body != "named"):
                return
            if not (self._in_list or self._format.close):
                self._trusted = False  # what comes next may be prose

    def _body(self) -> Reading[Body]:
        """Raises a ValueError if no call comes next."""
        stream = self._stream
        if (yield from stream.peek("{")):
            text, lacks_brace = yield from self._object()
            value, repaired = read_json(text + "}" if lacks_brace else text)
            return self._unwrap(value, repaired or lacks_brace)
        if self._format.body != "named":
            raise ValueError("no object")
        name = yield from stream.take_while(NAME)
        yield from stream.take_while(SPACE)
        if (yield from stream.accept(self._format.id_tag or CALL_ID_TAG)):
            yield from stream.take_while(NAME)
        has_tag = yield from stream.accept(ARGS_TAG)
        yield from stream.take_while(SPACE)
        if not (yield from stream.peek("{")) or not (has_tag or self._trusted):
            raise ValueError("no arguments")
        text, _ = yield from self._object()  # a brace that is missing here is the arguments' own
        arguments, repaired = read_json(text)
        return Body(name, arguments, repaired or not has_tag)

    def _object(self) -> Reading[tuple[str, bool]]:
        """Take an object, as far as it looks like JSON. Also says if it lacks nothing but its last brace."""
        stream = self._stream
        pieces: list[str] = []  # none is blank
        awaited: list[str] = []
        while True:
            mark = yield from stream.peek(*self._tags, *CLOSERS, *CLOSERS.values(), *QUOTES, FENCE)
            if mark in CLOSERS:
                awaited.append(CLOSERS[mark])
                pieces.append(stream.take(1))
            elif mark == awaited[-1]:
                awaited.pop()
                pieces.append(stream.take(1))
            elif mark in QUOTES and pieces[-1][-1] in "{[,:":
                pieces.append((yield from take_string(stream)))
            else:
                finished = mark in (*self._tags, "]", FENCE) or stream.ends_here("model")
                return "".join(pieces), finished and awaited == ["}"] and pieces[-1] == "}"
            if not awaited:
                return "".join(pieces), False
            scalars = yield from stream.take_while(SCALARS)
            if scalars.strip():
                pieces.append(scalars.strip())

    def _following(self) -> Reading[str | None]:
        """Take the markup after a call, and return the tag or the brace that it leads to.

        Raises a ValueError if the call may not have ended.
        """
        stream = self._stream
        self._separators = yield from stream.take_while(SEPARATORS)
        if "," in self._separators and not self._shape.constrained and (yield from stream.peek(*QUOTES)):
            raise ValueError("a brace came too early, and more arguments follow")
        if self._in_list and (yield from stream.accept("]")):
            self._in_list = False
            yield from stream.take_while(SPACE)
        if self._fenced and (yield from stream.accept(FENCE)):
            yield from stream.take_while(SPACE)
        following = yield from stream.peek(*self._tags, "{")
        if following and following == self._format.close:
            stream.take(len(following))
        if self._format.close and not (following or stream.ends_here("model", "stop_string")):
            raise ValueError("the call is not closed")
        return following

    def _check_ended(self, body: Body, following: str | None) -> Reading[None]:
        """Raises a ValueError if what follows may be the rest of the call. It may take a line of prose."""
        stream = self._stream
        if self._shape.constrained:
            if body.repaired:
                raise ValueError("the grammar let it through as text, and did not hold it to a schema")
        elif following == "{":
            unused = self._tools.of(body.name).names - {*body.arguments, "name", "type"}
            if (yield from stream.peek(*(f'{{"{name}"' for name in unused))):
                raise ValueError("more arguments follow, in an object of their own")
        elif following is None and not set(self._separators) & set("\n,;"):
            rest_of_line = yield from stream.take_until("\n", *self._tags)
            if '"' in rest_of_line:
                raise ValueError("an unescaped quote ended a string too early")

    def _unwrap(self, members: dict[str, Any], repaired: bool) -> Body:
        """The call that an object stands for. Raises a ValueError unless every member is accounted for."""
        if members.get("type") == "function":
            del members["type"]
        if members.keys() - {"id"} == {"function"} and isinstance(members["function"], dict):
            members = members["function"]  # as OpenAI's API wraps it
            repaired = True
        name = members.pop("name", None)
        if not isinstance(name, str):
            raise ValueError("no name")
        parameters = self._tools.of(name)
        key = next((key for key in ARGUMENTS_KEYS if key in members), None)
        arguments = members.pop(key) if key else None
        if arguments in (None, "", []):
            arguments = {}
        elif isinstance(arguments, str):
            arguments, string_repaired = read_json(arguments)
            repaired = repaired or string_repaired
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        may_be_argument = "id" in parameters.names and "id" not in arguments
        if key and (self._format.id_key or not may_be_argument):
            members.pop("id", None)  # the call's own
        # What is left was laid beside the name.
        if not members.keys() <= parameters.names:
            raise ValueError("a member is neither part of a call nor one of the tool's parameters")
        if not (key or self._trusted or members.keys() >= parameters.required):
            raise ValueError("the object only has a tool's name")
        arguments = unique_keys([*arguments.items(), *members.items()])
        return Body(name, arguments, repaired, key is not None)
