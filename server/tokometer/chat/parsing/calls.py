"""Finds the tool calls in a text."""

from ..formats import FUNCTION_OPEN, ToolFormat
from ..shape import ReplyShape
from .gemma_calls import GemmaCallReader
from .json_calls import JsonCallReader
from .parameters import ToolParameters
from .stream import SPACE, Ending, Reading, TextStream
from .written import Part
from .xml_calls import XmlCallReader


class CallScanner:
    """Splits text into calls and the text around them. Feed it each piece, and then call `finish` once.

    Text is passed on as soon as it cannot be part of a call. What starts as a call and proves not to be one
    is passed on as it was written.
    """

    def __init__(self, shape: ReplyShape, tools: ToolParameters, in_reasoning: bool = False) -> None:
        """In reasoning there are no bare calls, and none of unknown tools."""
        self._shape = shape
        self._tools = tools
        self._in_reasoning = in_reasoning
        self._stream = TextStream()
        self._parts: list[Part] = []
        # In Harmony a call is a message of its own, and never a part of a text.
        self._reading = self._read(shape.tool_format) if shape.tool_format and not shape.channels else None

    def feed(self, text: str) -> list[Part]:
        if not self._reading:
            return [text]
        self._stream.add(text)
        next(self._reading, None)
        parts = self._parts.copy()
        self._parts.clear()
        return parts

    def finish(self, ending: Ending) -> list[Part]:
        """A call that lacks its end is recovered only if the model itself ended the text there."""
        self._stream.end(ending)
        return self.feed("")

    def _read(self, format: ToolFormat) -> Reading[None]:
        stream = self._stream
        # A grammar does not hold an untagged list to any tool's schema.
        list_word = None if self._in_reasoning or self._shape.constrained else format.list_word
        if list_word or (format.bare and not self._in_reasoning):
            yield from stream.take_while(SPACE)
            if (yield from stream.peek("[" if list_word else "{")):
                yield from self._json_calls(format, trusted=False)
        openers = [format.open, FUNCTION_OPEN] if format.body == "xml" else [format.open]
        if list_word:
            openers.append(f"{list_word}[")
        while True:
            stream.take_ready(*openers)
            self._parts.append(stream.cut())
            if stream.exhausted:
                return
            if list_word and stream.at(f"{list_word}["):
                stream.take(len(list_word))
                yield from self._json_calls(format, trusted=False)
            elif stream.at(*openers):
                yield from self._calls(format)
            else:
                yield

    def _calls(self, format: ToolFormat) -> Reading[None]:
        stream = self._stream
        tagged = False
        while (yield from stream.accept(format.open)):  # models may write it twice
            tagged = True
            yield from stream.take_while(SPACE)
        trusted = tagged and not self._in_reasoning
        if format.body == "gemma":
            parts = yield from GemmaCallReader(stream, self._shape, self._tools, trusted).read()
            self._parts.extend(parts)
        elif format.body == "xml" and (yield from stream.peek(FUNCTION_OPEN)):
            parts = yield from XmlCallReader(stream, self._shape, self._tools, format, trusted).read(tagged)
            self._parts.extend(parts)
        else:
            yield from self._json_calls(format, trusted)

    def _json_calls(self, format: ToolFormat, trusted: bool) -> Reading[None]:
        return JsonCallReader(self._stream, self._shape, self._tools, format, trusted).read(self._parts)
