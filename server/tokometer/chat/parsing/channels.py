"""Reads a reply in the Harmony format, whose messages are its reasoning, its answer and its calls."""

from ..harmony import ANALYSIS, CHANNEL, CHANNELS, END, FINAL, MESSAGE, NAMESPACE, OTHER_ROLES, ROLE, START
from ..json_text import read_json, write_json
from ..shape import ReplyShape
from .headers import Header, HeaderReader
from .json_calls import take_string
from .parameters import ToolParameters
from .splitter import Splitter
from .stream import Reading
from .written import WrittenCall, is_call

# These start a message even with no END before them.
FOREIGN_HEADERS = (START + NAMESPACE, *(START + role + MESSAGE for role in OTHER_ROLES))
UNANNOUNCED_HEADERS = (START + ROLE, *(CHANNEL + name for name in CHANNELS), *FOREIGN_HEADERS)
BETWEEN_MESSAGES = "\n\n"


class ChannelSplitter(Splitter):
    """The analysis channel is reasoning, and any other is the answer. Another author ends the reply.

    Headers are dropped, except that a call that cannot be read becomes answer as it was written. On the final
    channel, a tag that leads to no header is text.
    """

    def __init__(self, shape: ReplyShape, tools: ToolParameters) -> None:
        super().__init__(shape)
        self._tools = tools
        self._headers = HeaderReader(self._stream, shape)

    def _read(self) -> Reading[None]:
        stream = self._stream
        if self._shape.starts_reasoning:
            yield from self._text(is_reasoning=True)
        elif self._shape.starts_answer or not (yield from self._headers.is_next()):
            yield from self._text(is_final=True)
        while not stream.exhausted:
            header = (yield from self._headers.read()) if (yield from self._headers.is_next()) else Header()
            if header.foreign:
                self.reply_ended = True
                return
            if header.recipient is not None:
                yield from self._call(header.recipient, header.complete)
                continue
            stream.cut()
            is_final = header.channel == FINAL and header.complete
            if is_final and self._shape.constrained:  # nothing may follow, so no string in it spells a tag
                yield from self._pass_up_to()
            else:
                yield from self._text(header.channel == ANALYSIS, is_final)

    def _text(self, is_reasoning: bool = False, is_final: bool = False) -> Reading[None]:
        """Pass a message's text on as it comes, and take its end."""
        while True:
            self.in_reasoning = is_reasoning
            if not (yield from self._pass_up_to(END, START, CHANNEL)):
                return
            self.in_reasoning = False
            if (yield from self._message_ends(is_final)):
                break
        self._stream.cut()
        self._separate(is_reasoning, BETWEEN_MESSAGES)

    def _message_ends(self, is_final: bool = False) -> Reading[bool]:
        """At a tag. It is taken, unless it starts the next header."""
        stream = self._stream
        if (yield from stream.accept(END)):
            return (yield from self._headers.is_next()) or stream.exhausted or not is_final
        if (yield from stream.peek(*(FOREIGN_HEADERS if is_final else UNANNOUNCED_HEADERS))):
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
            self._pass(header + body)
            self._separate(False, BETWEEN_MESSAGES)

    def _arguments(self) -> Reading[str]:
        """The text up to the message's end, which is taken too. A string may hold any tag."""
        stream = self._stream
        pieces = []
        while True:
            yield from stream.take_until('"', END, START, CHANNEL)
            pieces.append(stream.cut())
            if stream.at('"'):
                yield from take_string(stream)
            elif stream.exhausted or (yield from self._message_ends()):
                stream.cut()
                return "".join(pieces)
