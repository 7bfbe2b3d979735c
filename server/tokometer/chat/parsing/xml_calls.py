"""Reads a call of the form <function=name><parameter=key>value</parameter></function>."""

import re
from dataclasses import dataclass

from ..formats import FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE, PARAMETER_OPEN, ToolFormat
from ..json_text import write_json
from ..shape import ReplyShape
from .parameters import Parameters
from .stream import Reading, TextStream
from .written import Part, WrittenCall, is_call
from .xml_values import typed_arguments

NAME = re.compile(r"[^<>\n]*")


@dataclass
class Value:
    """Where a parameter's value lies in the call's text."""

    key: str
    start: int
    inline: bool  # it starts on the line of its tag, so a tag need not start a line to end it
    end: int | None = None  # as far as is known: later text can show that the value goes on
    closed: bool = False  # by its own closing tag
    sure: bool = False  # and that tag stands where the format puts it
    quotes_tags: bool = False  # a parameter's tag stands amid one of its lines, so closing tags may too


class XmlCallReader:
    """Reads one call, from its function tag.

    Values are not escaped, so any tag may be part of one, and only what follows a closing tag shows whether
    it closed anything. A value ends at a tag that is followed by the next parameter or by the call's end.
    The call ends where the next call starts or the reply ends, unless another `</parameter>` comes first.
    A function tag that starts a line inside a value opens an example, whose tags are all text.
    """

    def __init__(self, stream: TextStream, shape: ReplyShape, format: ToolFormat, trusted: bool) -> None:
        """`trusted` says that the format's tag has opened the call, and in the answer."""
        self._stream = stream
        self._shape = shape
        self._format = format
        self._trusted = trusted
        self._values: list[Value] = []
        self._examples = 0  # how many are open
        self._end: int | None = None  # of the call's last closing tag, as far as is known
        self._closers: set[str] = set()  # the tags that close the call there
        self._prose_follows = False

    def read(self, tagged: bool) -> Reading[list[Part]]:
        """The call and any text after it, or else all that was read, as text."""
        self._stream.take(len(FUNCTION_OPEN))
        name = yield from self._name()
        if name is None:
            return [self._stream.cut()]
        in_order = yield from self._body()
        source = self._stream.cut()
        if not (in_order and self._is_whole(tagged)):
            return [source]
        well_formed = self._trusted and len(self._closers) == 2 and all(v.closed for v in self._values)
        if not is_call(self._shape, name, well_formed):
            return [source]
        try:
            arguments = self._arguments(source, Parameters(self._shape.tool(name)))
        except (ValueError, RecursionError):
            return [source]
        end = self._end or len(source)
        return [WrittenCall(name, arguments, source[:end]), source[end:]]

    def _name(self) -> Reading[str | None]:
        """The rest of an opening tag."""
        name = yield from self._stream.take_while(NAME)
        if not (yield from self._stream.accept(">")):
            return None
        return name.strip().strip("\"'") or None

    def _body(self) -> Reading[bool]:
        """Read up to the next call or the reply's end. False if there is text that belongs to no value."""
        stream = self._stream
        openers = (self._format.open, FUNCTION_OPEN)
        tags = (*self._format.markers, FUNCTION_OPEN, FUNCTION_CLOSE, PARAMETER_OPEN, PARAMETER_CLOSE)
        while True:
            text = yield from stream.take_until(*tags)
            if text.strip():
                if self._end is not None and (not self._values or self._values[-1].sure):
                    self._prose_follows = True
                elif self._values:
                    self._resume_value()
                else:
                    return False
            tag = stream.at(*tags)
            if tag is None or (tag in openers and not self._in_value):
                return True
            if not self._values and (tag == PARAMETER_CLOSE or (tag == PARAMETER_OPEN and self._end)):
                return False
            starts_line = text.endswith("\n")
            start = stream.taken_length
            stream.take(len(tag))
            if tag == FUNCTION_OPEN and starts_line:
                self._examples += 1
            elif self._examples:
                if tag == FUNCTION_CLOSE:
                    self._examples -= 1
            elif tag == PARAMETER_OPEN:
                if not (yield from self._open_parameter(start, starts_line)):
                    return False
            elif tag == PARAMETER_CLOSE:
                self._close_parameter(start, starts_line)
            elif tag not in openers:
                self._close_call(tag, start, starts_line)

    @property
    def _in_value(self) -> bool:
        return bool(self._values) and self._values[-1].end is None

    def _resume_value(self) -> None:
        """The tags that seemed to end the last value were part of it."""
        value = self._values[-1]
        value.end = None
        value.closed = value.sure = False
        self._end = None
        self._closers.clear()
        self._prose_follows = False

    def _open_parameter(self, start: int, starts_line: bool) -> Reading[bool]:
        """False if the call's first tag is malformed."""
        key = yield from self._name()
        if self._values and (key is None or self._end is not None):
            self._resume_value()
        if key is None:
            return bool(self._values)
        if self._in_value:
            if not (starts_line or self._values[-1].inline):
                self._values[-1].quotes_tags = True
                return True
            self._values[-1].end = start
        inline = (yield from self._stream.peek("\n")) is None
        self._values.append(Value(key, self._stream.taken_length, inline))
        return True

    def _close_parameter(self, start: int, starts_line: bool) -> None:
        self._resume_value()
        value = self._values[-1]
        if value.quotes_tags and not starts_line:
            return
        value.end = start
        value.closed = True
        value.sure = starts_line or value.inline

    def _close_call(self, tag: str, start: int, starts_line: bool) -> None:
        if self._in_value:
            if tag != FUNCTION_CLOSE or not (starts_line or self._values[-1].inline):
                return
            self._values[-1].end = start
        if not self._prose_follows:
            self._end = self._stream.taken_length
            self._closers.add(tag)

    def _is_whole(self, tagged: bool) -> bool:
        """Whether the model finished the call, even if it left out some of the tags."""
        if self._in_value:
            return False
        if not self._closers:
            return bool(self._values) and self._stream.ends_here("model")
        if self._format.close in self._closers and (not self._values or self._values[-1].closed):
            return True
        if self._stream.ends_here("stop_string", "length"):
            return False
        return tagged or not self._prose_follows  # with neither outer tag, amid prose, it is an example

    def _arguments(self, source: str, parameters: Parameters) -> str:
        """Raises a ValueError if an argument might be wrong or missing."""
        texts = [
            (value.key, source[value.start : value.end].removeprefix("\n").removesuffix("\n"))
            for value in self._values
        ]
        keys = {key for key, _ in texts}
        if not self._closers and not keys >= parameters.required:
            raise ValueError("the call breaks off")
        for value, (key, text) in zip(self._values, texts, strict=True):
            last_line = text.rstrip().rpartition("\n")[2]
            if not value.closed and (f"</{key}>" in last_line or "</param" in last_line):
                raise ValueError("a misspelt closing tag would become part of a value")
        if not all(value.sure for value in self._values[:-1]):
            holds_tags = any(PARAMETER_CLOSE in text for _, text in texts)
            if holds_tags or not keys <= parameters.names:
                raise ValueError("what looks like a parameter may be part of the value before it")
        return write_json(typed_arguments(texts, parameters))
