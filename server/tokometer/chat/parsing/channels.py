"""Reads a reply in the Harmony format, whose messages are its reasoning, its answer and its calls."""

import re
from dataclasses import dataclass

from ...generation import Reasoning
from ..harmony import (
    ANALYSIS,
    CHANNEL,
    CHANNELS,
    CONSTRAIN,
    END,
    FINAL,
    JSON,
    MESSAGE,
    NAMESPACE,
    RECIPIENT,
    ROLE,
    START,
)
from ..json_text import read_json, write_json
from ..shape import ReplyShape
from .json_calls import take_string
from .parameters import ToolParameters
from .stream import SPACE, Ending, Reading, TextStream
from .written import Section, WrittenCall, is_call

WORD = re.compile(r"[\w.-]*")
NAME = re.compile(r"[^\s<{]*")
HEADER_STARTS = (START, CHANNEL, MESSAGE, RECIPIENT + NAMESPACE)
UNANNOUNCED_HEADERS = (START + ROLE, *(CHANNEL + name for name in CHANNELS))  # with no END before them
BETWEEN_MESSAGES = "\n\n"


@dataclass
class Header:
    channel: str = ""
    recipient: str | None = None  # a message that has one is a call
    complete: bool = False  # it ended with its tag


class ChannelSplitter:
    """Feed it each piece, and then call `finish` once. Both return the new sections, in order.

    The analysis channel is reasoning, and any other is the answer. Headers are dropped, except that a call
    that cannot be read becomes answer as it was written. A tag that leads to no header is text.
    """

    answer_closed = False  # white space before a message's end is text

    def __init__(self, shape: ReplyShape, tools: ToolParameters) -> None:
        self._shape = shape
        self._tools = tools
        self._stream = TextStream()
        self._sections: list[Section] = []
        self._separators = {True: "", False: ""}  # owed before more reasoning, and before more answer
        self._reading = self._read()
        self.in_reasoning = shape.starts_reasoning

    def feed(self, text: str) -> list[Section]:
        self._stream.add(text)
        next(self._reading, None)
        sections = self._sections
        self._sections = []
        return sections

    def finish(self, ending: Ending) -> list[Section]:
        self._stream.end(ending)
        return self.feed("")

    def _read(self) -> Reading[None]:
        stream = self._stream
        if self._shape.starts_reasoning:
            yield from self._text(ANALYSIS)
        elif self._shape.starts_answer or not (yield from self._starts_with_header()):
            yield from self._text(FINAL)
        while not stream.exhausted:
            header = yield from self._header()
            if header.recipient is not None:
                yield from self._call(header.recipient, header.complete)
                continue
            stream.cut()
            # A grammar lets nothing follow the answer, so whatever its strings spell is no tag.
            yield from self._text(header.channel, is_last=header.channel == FINAL and self._shape.constrained)

    def _starts_with_header(self) -> Reading[bool]:
        yield from self._stream.take_while(SPACE)
        return bool((yield from self._stream.peek(*HEADER_STARTS)))

    def _header(self) -> Reading[Header]:
        """Its fields come in any order. It ends at the first thing that is none, if its tag is missing."""
        stream = self._stream
        header = Header()
        while True:
            yield from stream.take_while(SPACE)
            field = yield from stream.accept(MESSAGE, START, CHANNEL, CONSTRAIN, RECIPIENT, JSON + MESSAGE)
            if field in (MESSAGE, JSON + MESSAGE):
                header.complete = True
                return header
            if field == CHANNEL:
                known = yield from stream.accept(*CHANNELS)
                header.channel = known or (yield from stream.take_while(WORD))
            elif field == RECIPIENT:
                header.recipient = yield from stream.take_while(NAME)
            elif field:
                yield from stream.take_while(SPACE)
                yield from stream.take_while(WORD)  # the role, or the content's type
            elif header.recipient is None or not (yield from stream.take_while(WORD)):
                return header

    def _text(self, channel: str, is_last: bool = False) -> Reading[None]:
        """Pass a message's text on as it comes, and take its end."""
        stream = self._stream
        is_reasoning = channel == ANALYSIS
        unannounced = () if channel == FINAL else UNANNOUNCED_HEADERS
        tags = () if is_last else (END, START, CHANNEL)
        has_text = False
        while True:
            self.in_reasoning = is_reasoning
            stream.take_ready(*tags)
            if text := stream.cut():
                text = self._separators[is_reasoning] + text
                self._separators[is_reasoning] = ""
                self._sections.append(Reasoning(text) if is_reasoning else text)
                has_text = True
            if stream.at(*tags):
                self.in_reasoning = False
                if (yield from self._message_ends(unannounced)):
                    break
            elif stream.ended:
                return
            else:
                yield
        stream.cut()
        if has_text:
            self._separators[is_reasoning] = BETWEEN_MESSAGES

    def _message_ends(self, unannounced: tuple[str, ...]) -> Reading[bool]:
        """At a tag. It is taken, unless it starts the next header."""
        stream = self._stream
        if (yield from stream.accept(END)):
            return (yield from self._starts_with_header()) or stream.exhausted
        if (yield from stream.peek(*unannounced)):
            return True
        yield from stream.accept(START, CHANNEL)
        return False

    def _call(self, recipient: str, has_tag: bool) -> Reading[None]:
        """The stream holds its header."""
        stream = self._stream
        header = stream.cut().removeprefix(START + ROLE)
        body = yield from self._arguments()
        ended_by_model = stream.ending == "model" or not stream.exhausted
        name = recipient.removeprefix(NAMESPACE)
        may_be_empty = has_tag and ended_by_model and not self._tools.of(name).required
        try:
            arguments, repaired = read_json("{}" if may_be_empty and not body.strip() else body)
        except ValueError:
            arguments, repaired = None, True
        is_read = isinstance(arguments, dict) and self._shape.tool_format is not None
        if is_read and is_call(self._shape, name, has_tag and not repaired):
            self._sections.append(WrittenCall(name, write_json(arguments), header + body))
        else:
            self._sections.append(self._separators[False] + header + body)
            self._separators[False] = BETWEEN_MESSAGES

    def _arguments(self) -> Reading[str]:
        """The text up to the message's end, which is taken too. A string may hold any tag."""
        stream = self._stream
        pieces = []
        while True:
            yield from stream.take_until('"', END, START, CHANNEL)
            pieces.append(stream.cut())
            if stream.at('"'):
                yield from take_string(stream)
            elif stream.exhausted or (yield from self._message_ends(UNANNOUNCED_HEADERS)):
                stream.cut()
                return "".join(pieces)
