"""Splits a reply's text into reasoning, answer and tool calls, wherever its pieces are cut."""

import re
import secrets
import string
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from tokometer_exporter.records import Finish

from ..generation import Event, Reasoning, Text, ToolCall
from .formats import NO_ANCHOR, read_calls
from .shape import ReplyShape

# Nine letters and digits are the only form of id that Mistral's templates take back.
CALL_ID_LENGTH = 9
CALL_ID_ALPHABET = string.ascii_letters + string.digits


def response_template(shape: ReplyShape) -> dict[str, Any]:
    """The reply's regions, for transformers' ResponseParser. Text outside any tags is the answer."""
    fields: dict[str, Any] = {"answer": {}}
    if tags := shape.reasoning:
        fields["reasoning"] = {"open_pattern": rf"\A\s*{re.escape(tags.open)}", "close": tags.close}
    if format := shape.tool_format:
        # Read as text, so that a malformed call can be handed over as it was written.
        fields["calls"] = {
            "open_pattern": f"(?P<open>{format.open_pattern})",
            "content_args": {"strip": False},
            "transform": ["{open}", "{content}"],
        }
        if format.close:
            fields["calls"]["close"] = format.close
    return {"start_anchor": NO_ANCHOR, "fields": fields}


def new_call_id() -> str:
    return "".join(secrets.choice(CALL_ID_ALPHABET) for _ in range(CALL_ID_LENGTH))


class ReplyParser:
    """Turns one reply's text into events. Feed it each piece in order, and then call `finish` once.

    transformers' parser finds the regions, and holds back whatever may be the start of a tag. This class
    decides what each region becomes:

    - Reasoning and the answer are passed on as they come. Reasoning counts only at the reply's start.
    - Calls are held until their region closes. If they are malformed or cut short, they become text.
    - White space next to reasoning, before a call, or at the end of a reply with calls is layout, and is
      dropped. All other text is kept.
    """

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._parser = ResponseParser(response_template(shape), prefix="")
        self._held_space = ""  # trailing white space, until more text shows that it is not layout
        self._after_think_tag = False  # only white space has followed the tag so far
        self._finish: Finish | None = None  # why the reply ended, once it has
        self.in_reasoning = False
        self.call_count = 0
        if shape.reasoning and shape.starts_reasoning:
            self.feed(shape.reasoning.open + "\n")

    @property
    def complete(self) -> bool:
        """The reply has made the one call that it may. Further text is ignored."""
        return self._shape.single_call and self.call_count > 0

    def feed(self, text: str) -> list[Event]:
        return self._translate(self._parser.feed(text))

    def finish(self, finish: Finish) -> list[Event]:
        """Close the region that is still open, and give up all that was held back."""
        self._finish = finish
        _, region_events = self._parser.finalize()
        events = self._translate(region_events)
        if self._held_space and not self.call_count:
            events.append(Text(self._held_space))
        return events

    def _translate(self, region_events: list[dict[str, Any]]) -> list[Event]:
        events: list[Event] = []
        for region in region_events:
            if self.complete:
                break
            match region["field"], region["type"]:
                case "answer" | "reasoning", "region_chunk":
                    events += self._text(region["text"])
                case "reasoning", "region_open" | "region_close":
                    self.in_reasoning = region["type"] == "region_open"
                    self._held_space = ""
                    self._after_think_tag = True
                case "calls", "region_close":
                    opening, body = region["value"]
                    events += self._calls(opening, body)
        return events

    def _text(self, piece: str) -> list[Event]:
        text = piece.lstrip() if self._after_think_tag else self._held_space + piece
        if text:
            self._after_think_tag = False
        visible = text.rstrip()
        self._held_space = text[len(visible) :]
        if not visible:
            return []
        return [Reasoning(visible) if self.in_reasoning else Text(visible)]

    def _calls(self, opening: str, body: str) -> list[Event]:
        """`opening` is what opened the region: the format's tag, or the first brace of a bare call."""
        format = self._shape.tool_format
        assert format
        cut_short = self._finish not in (None, "stop")
        untagged = opening.removeprefix(format.open) + body
        tools = [{"name": tool.name, "parameters": tool.parameters or {}} for tool in self._shape.tools]
        calls = [] if cut_short else read_calls(untagged, format, tools)
        if not calls:
            closed_by_tag = self._finish is None  # and not by the reply's end
            closing = format.close if format.close and closed_by_tag else ""
            return self._text(opening + body + closing)
        if self._shape.single_call:
            calls = calls[:1]
        self.call_count += len(calls)
        self._held_space = ""
        return [ToolCall(new_call_id(), name, arguments) for name, arguments in calls]
