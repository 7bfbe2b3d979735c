"""Splits a reply's text into reasoning, answer and tool calls, wherever its pieces are cut."""

import secrets
import string

from tokometer_exporter.records import Finish

from ..generation import Event, Reasoning, Text, ToolCall
from .formats import FUNCTION_CLOSE, GEMMA
from .parsing.calls import CallScanner
from .parsing.channels import ChannelSplitter
from .parsing.parameters import ToolParameters
from .parsing.sections import SectionSplitter
from .parsing.splitter import Splitter
from .parsing.stream import Ending
from .parsing.thoughts import ThoughtSplitter
from .parsing.written import Part, Section, WrittenCall
from .shape import ReplyShape
from .stops import StopScanner
from .tables import ReplyTables

# Nine letters and digits are the only form of id that Mistral's templates take back.
CALL_ID_LENGTH = 9
CALL_ID_ALPHABET = string.ascii_letters + string.digits


def new_call_id() -> str:
    return "".join(secrets.choice(CALL_ID_ALPHABET) for _ in range(CALL_ID_LENGTH))


def splitter_of(shape: ReplyShape, tools: ToolParameters) -> Splitter:
    if shape.channels:
        return ChannelSplitter(shape, tools)
    return ThoughtSplitter(shape) if shape.reasoning == GEMMA else SectionSplitter(shape)


class TrailingSpace:
    """Holds white space back until more text shows that it is not layout."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        visible = text.rstrip()
        passed = self.release() + visible if visible else ""
        self._held.append(text[len(visible) :])
        return passed

    def release(self) -> str:
        held = "".join(self._held)
        self._held = []
        return held


class ReplyParser:
    """Turns one reply's text into events. Feed it each piece in order, and then call `finish` once.

    - Reasoning and the answer are passed on as they come. Reasoning counts only at the reply's start,
      except in Harmony and Gemma 4.
    - A call is held until it is whole. If it cannot be recovered, or is cut short, it becomes text.
    - Calls inside reasoning are drafts, and stay reasoning, unless the model ends the reply with them.
    - White space next to reasoning, before a call, or at either end of the text of a reply that has made
      a call is layout, and is dropped. All other text is kept.
    """

    def __init__(self, shape: ReplyShape, tables: ReplyTables | None = None) -> None:
        tables = tables or ReplyTables(shape)
        self._shape = shape
        self._tools = tables.tools
        self._sections = splitter_of(shape, tables.tools)
        self._stops = StopScanner(tables.stops_in_answer)
        self._reasoning_calls = CallScanner(shape, tables.tools, in_reasoning=True)
        self._answer_calls = CallScanner(shape, tables.tools)
        self._reasoning_space = TrailingSpace()
        self._answer_space = TrailingSpace()
        self._drafts: list[Part] = []  # the calls that end the reasoning so far, and the space after each
        self._reasoning_is_open = False  # some has come, and its end has not been handled
        self._has_text = False
        self.call_count = 0

    @property
    def in_reasoning(self) -> bool:
        return self._sections.in_reasoning

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the reply, of those that apply only outside the reasoning."""
        return self._stops.found

    @property
    def complete(self) -> bool:
        """The reply has made the one call that it may, or turned to another author. The rest is ignored."""
        return self._has_its_call or self._sections.reply_ended

    @property
    def _has_its_call(self) -> bool:
        return self._shape.single_call and self.call_count > 0

    def enable_stops(self, enabled: bool) -> None:
        self._stops.enabled = enabled

    def feed(self, text: str) -> list[Event]:
        return self._route(self._sections.feed(text))

    def finish(self, finish: Finish, stop_string: str | None = None) -> list[Event]:
        """Give up all that was held back. `stop_string` is one that ended the text before it came here."""
        events = self._route(self._sections.finish(self._ending(finish, stop_string)))
        ending = self._ending(finish, self.stop_string or stop_string)  # the last text may have held one
        if self.in_reasoning:
            events += self._end_reasoning(make_calls=ending == "model")
        events += self._answer(self._answer_calls.feed(self._stops.flush()))
        events += self._answer(self._answer_calls.finish(ending))
        space = self._answer_space.release()
        if space and not (self.call_count or self._sections.answer_closed):
            events.append(Text(space))
        return events

    def _ending(self, finish: Finish, stop_string: str | None) -> Ending:
        if stop_string is None:
            return "model" if finish == "stop" else "length"
        format = self._shape.tool_format
        if format and format.close and stop_string.lstrip().startswith((format.close, FUNCTION_CLOSE)):
            return "model"  # it was closing its call
        return "stop_string"

    def _route(self, sections: list[Section]) -> list[Event]:
        events: list[Event] = []
        for section in sections:
            if self.stop_string or self._has_its_call:
                break
            if isinstance(section, Reasoning):
                events += self._reasoning(self._reasoning_calls.feed(section.text))
                self._reasoning_is_open = True
                continue
            if self._reasoning_is_open:
                events += self._end_reasoning(make_calls=False)
            if isinstance(section, WrittenCall):
                events += self._answer([self._stops.flush(), section])
            else:
                events += self._answer(self._answer_calls.feed(self._stops.feed(section)))
        if self._reasoning_is_open and not self.in_reasoning:
            events += self._end_reasoning(make_calls=False)
        return events

    def _reasoning(self, parts: list[Part]) -> list[Event]:
        texts = []
        for part in parts:
            if isinstance(part, WrittenCall) or (self._drafts and not part.strip()):
                self._drafts.append(part)
            else:
                texts += [self._release_drafts(), part]
        visible = self._reasoning_space.feed("".join(texts))
        return [Reasoning(visible)] if visible else []

    def _release_drafts(self) -> str:
        text = "".join(part if isinstance(part, str) else part.source for part in self._drafts)
        self._drafts = []
        return text

    def _end_reasoning(self, make_calls: bool) -> list[Event]:
        """The calls that end the reasoning are made, or else kept as reasoning."""
        self._reasoning_is_open = False
        events = self._reasoning(self._reasoning_calls.finish("model"))
        self._reasoning_calls = CallScanner(self._shape, self._tools, in_reasoning=True)  # more may come
        if make_calls:
            return events + self._answer(self._drafts)
        return events + self._reasoning([self._release_drafts()])

    def _answer(self, parts: list[Part]) -> list[Event]:
        events: list[Event] = []
        for part in parts:
            if self._has_its_call:
                break
            if isinstance(part, WrittenCall):
                self._answer_space.release()
                self.call_count += 1
                events.append(ToolCall(new_call_id(), part.name, part.arguments))
                continue
            only_calls_so_far = self.call_count and not self._has_text
            if visible := self._answer_space.feed(part.lstrip() if only_calls_so_far else part):
                self._has_text = True
                events.append(Text(visible))
        return events
