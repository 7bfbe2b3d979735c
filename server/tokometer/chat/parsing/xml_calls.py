"""Reads a call of the form <function=name><parameter=key>value</parameter></function>."""

import re
import textwrap
from dataclasses import dataclass

from ..formats import FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE, PARAMETER_OPEN, ToolFormat
from ..json_text import write_json
from ..shape import ReplyShape
from .parameters import ToolParameters
from .stream import SPACE, Reading, TextStream
from .written import Part, WrittenCall, is_call
from .xml_values import typed_arguments

NAME = re.compile(r"[^<>\n]*")
PARAMETER_TAG = PARAMETER_OPEN.removesuffix("=")  # however it goes on
TAGS = (FUNCTION_OPEN, FUNCTION_CLOSE, PARAMETER_OPEN, PARAMETER_CLOSE)
LAST_TAG = re.compile(r"</[\w-]*>?\Z")


class Ambiguous(Exception):
    """A tag may be markup or part of a value, and nothing tells which."""


@dataclass(frozen=True)
class Value:
    key: str
    text: str
    closed: bool  # by its own closing tag


def without_layout(text: str) -> str:
    """A value as it stands between its tags, less the line breaks and indentation that set it off."""
    if text.startswith("\r\n"):
        return text.removeprefix("\r\n").removesuffix("\r\n")
    lines, _, indent = text.rpartition("\n")
    if text.startswith("\n") and indent.isspace():  # the closing tag is indented, and so the value is
        return textwrap.dedent(lines.removeprefix("\n"))
    return text.removeprefix("\n").removesuffix("\n")


class XmlCallReader:
    """Reads one call, from its function tag.

    Values are not escaped, so any tag may be part of one. Under a grammar, a value ends at the first
    `</parameter>` that starts a line. Otherwise tags may also be missing or out of line, and what follows a
    tag shows whether it is markup. Where nothing shows that, the rest of the reply is text: a guess could
    give a wrong argument, or make a call of an example.
    """

    def __init__(
        self, stream: TextStream, shape: ReplyShape, tools: ToolParameters, format: ToolFormat, trusted: bool
    ) -> None:
        """`trusted` says that the format's tag has opened the call, and in the answer."""
        assert format.close
        self._stream = stream
        self._shape = shape
        self._tools = tools
        self._call_open = format.open
        self._call_close = format.close
        self._trusted = trusted

    def read(self, tagged: bool) -> Reading[list[Part]]:
        """The call and any text after it, or else all that was read, as text."""
        stream = self._stream
        stream.take(len(FUNCTION_OPEN))
        name = yield from self._name()
        if name is None:
            return [stream.cut()]
        try:
            values = yield from self._values()
            closers = yield from self._closers()
            if not (values or closers):
                return [stream.cut()]
            end = stream.taken_length
            prose = yield from self._prose(closers)
        except Ambiguous:
            yield from stream.take_until()
            return [stream.cut()]
        source = stream.cut()
        well_formed = self._trusted and len(closers) == 2 and all(value.closed for value in values)
        is_example = bool(prose) and not (tagged or self._call_close in closers)  # it has neither outer tag
        if is_example or not (self._is_whole(values, closers) and is_call(self._shape, name, well_formed)):
            return [source]
        try:
            arguments = self._arguments(name, values, breaks_off=not closers)
        except (ValueError, RecursionError):
            return [source]
        written = source[:end].rstrip()
        return [WrittenCall(name, arguments, written), source[len(written) :]]

    def _name(self) -> Reading[str | None]:
        """The rest of an opening tag."""
        name = yield from self._stream.take_while(NAME)
        if not (yield from self._stream.accept(">")):
            return None
        return name.strip().strip("\"'") or None

    def _values(self) -> Reading[list[Value]]:
        stream = self._stream
        values: list[Value] = []
        while True:
            yield from stream.take_while(SPACE)
            if (yield from stream.accept(PARAMETER_OPEN)):
                key = yield from self._name()
                if key is None:
                    raise Ambiguous
                read = self._held_value if self._shape.constrained else self._free_value
                text, closed = yield from read()
                values.append(Value(key, text, closed))
            elif values and (yield from stream.accept(PARAMETER_CLOSE)):  # written twice
                if PARAMETER_TAG in values[-1].text:  # or the first closed a tag within the value
                    raise Ambiguous
            else:
                return values

    def _held_value(self) -> Reading[tuple[str, bool]]:
        close = f"\n{PARAMETER_CLOSE}"
        text = yield from self._stream.take_until(close)
        if not (yield from self._stream.accept(close)):
            raise Ambiguous
        return text.removeprefix("\n"), True

    def _free_value(self) -> Reading[tuple[str, bool]]:
        """The value, and whether its own tag closed it."""
        stream = self._stream
        inline = (yield from stream.peek("\n", "\r\n")) is None  # then no tag need start a line
        pieces = []
        while True:
            pieces.append((yield from stream.take_until(*TAGS)))
            starts_line = "".join(pieces[-2:]).endswith("\n")
            tag = stream.at(*TAGS)
            if tag is None:
                raise Ambiguous
            if tag == FUNCTION_OPEN:
                pieces.append((yield from self._example()))
                continue
            if tag == PARAMETER_OPEN and (starts_line or inline):
                return without_layout("".join(pieces)), False
            stream.take(len(tag))
            space = yield from stream.take_while(SPACE)
            # What follows the tag shows whether it was markup.
            if tag == PARAMETER_CLOSE:
                ends = starts_line or (yield from self._at(PARAMETER_OPEN, FUNCTION_CLOSE, self._call_close))
            else:
                ends = (starts_line or inline) and (yield from self._at(self._call_close))
            if ends:
                return without_layout("".join(pieces)), tag == PARAMETER_CLOSE
            pieces.append(tag + space)

    def _example(self) -> Reading[str]:
        """A function tag within a value, with any parameters that follow it, and its closing tag."""
        stream = self._stream
        pieces = [stream.take(len(FUNCTION_OPEN)), (yield from stream.take_while(NAME))]
        if not (yield from stream.accept(">")):
            return "".join(pieces)
        pieces.append(">")
        while True:
            pieces.append((yield from stream.take_while(SPACE)))
            tag = yield from stream.accept(PARAMETER_OPEN, FUNCTION_CLOSE)
            if tag != PARAMETER_OPEN:
                return "".join(pieces) + (tag or "")
            pieces += [tag, (yield from stream.take_until(PARAMETER_CLOSE))]
            pieces.append(stream.take(len(PARAMETER_CLOSE)))

    def _at(self, *tags: str) -> Reading[bool]:
        """Whether one of the tags comes next, or else the reply's end."""
        return bool((yield from self._stream.peek(*tags))) or self._stream.exhausted

    def _closers(self) -> Reading[list[str]]:
        closers = []
        for tag in (FUNCTION_CLOSE, self._call_close):
            if (yield from self._stream.accept(tag)):
                closers.append(tag)
                if tag == FUNCTION_CLOSE:
                    yield from self._stream.take_while(SPACE)
        return closers

    def _prose(self, closers: list[str]) -> Reading[str]:
        """The text up to the next call. A parameter's tag in it shows that the call had not ended."""
        stream = self._stream
        if self._shape.constrained:
            return ""
        prose = yield from stream.take_until(self._call_open, FUNCTION_OPEN, PARAMETER_OPEN, PARAMETER_CLOSE)
        if stream.at(PARAMETER_OPEN, PARAMETER_CLOSE) or (prose.strip() and not closers):
            raise Ambiguous
        return prose.strip()

    def _is_whole(self, values: list[Value], closers: list[str]) -> bool:
        """Whether the model finished the call, even if it left out some of the tags."""
        if self._call_close in closers:
            return True
        if closers or not values[-1].closed:
            return not self._stream.ends_here("stop_string", "length")
        return self._stream.ends_here("model")

    def _arguments(self, name: str, values: list[Value], breaks_off: bool) -> str:
        """Raises a ValueError if an argument might be wrong or missing."""
        texts = [(value.key, value.text) for value in values]
        tool = self._shape.tool(name)
        parameters = self._tools.of(name)
        keys = {value.key for value in values}
        if breaks_off and not keys >= parameters.required:
            raise ValueError("the call breaks off")
        for value in values:
            if not value.closed and (PARAMETER_TAG in value.text or LAST_TAG.search(value.text.rstrip())):
                raise ValueError("a misspelt tag would become part of a value")
        if not (all(value.closed for value in values[:-1]) or keys <= parameters.names):
            raise ValueError("what looks like a parameter may be part of the value before it")
        return write_json(
            typed_arguments(texts, parameters.narrowed(texts), exact=bool(tool and tool.strict))
        )
