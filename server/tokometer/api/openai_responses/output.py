"""The items of a response's output, and the events that build each in a stream."""

import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ...generation import Reasoning, ScoredToken, Text, ToolCall
from ..adapter import Json, logprob_entry
from ..json_pieces import Mapped, mapped
from ..segments import Segment
from ..tools import custom_input
from .scores import without_markup
from .stored import item_id
from .tools import Address, Toolset


class OutputItem(ABC):
    """One segment of the reply. Its events are those of `opened`, of each `grew`, and of `closed`."""

    id_prefix: ClassVar[str]

    def __init__(self, segment: Segment, response_id: str) -> None:
        self._segment = segment
        self._id = item_id(self.id_prefix, response_id, segment.index)
        self._status = "in_progress"

    def json(self) -> Json:
        return {"id": self._id, "status": self._status, **self._fields()}

    def opened(self) -> list[Json]:
        return [self._event("output_item.added", item=self.json())]

    @abstractmethod
    def grew(self, piece: str, scores: list[ScoredToken]) -> list[Json]:
        """`scores` are of the tokens since the last piece of any item."""

    def closed(self, status: str) -> list[Json]:
        self._status = status
        return [*self._content_done(), self._event("output_item.done", item=self.json())]

    @abstractmethod
    def _fields(self) -> Json: ...

    @abstractmethod
    def _content_done(self) -> list[Json]: ...

    def _event(self, kind: str, **fields: Any) -> Json:
        return {
            "type": f"response.{kind}",
            "item_id": self._id,
            "output_index": self._segment.index,
            **fields,
        }


class TextItem(OutputItem):
    """An item whose content is one part."""

    def opened(self) -> list[Json]:
        return [
            self._event("output_item.added", item=self.json() | {"content": []}),
            self._part_event("content_part.added", part=self._part()),
        ]

    @abstractmethod
    def _part(self) -> Json: ...

    def _part_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, content_index=0, **fields)


class MessageItem(TextItem):
    id_prefix = "msg"

    def __init__(self, segment: Segment, response_id: str) -> None:
        super().__init__(segment, response_id)
        self._scores: list[ScoredToken] = []

    def grew(self, piece: str, scores: list[ScoredToken]) -> list[Json]:
        if not self._scores:
            scores = without_markup(scores, piece)
        self._scores += scores
        return [self._part_event("output_text.delta", delta=piece, logprobs=mapped(logprob_entry, scores))]

    def _logprobs(self) -> Mapped | list[Json]:
        return mapped(logprob_entry, list(self._scores))

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._part()]}

    def _part(self) -> Json:
        text = self._segment.text
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs()}

    def _content_done(self) -> list[Json]:
        return [
            self._part_event("output_text.done", text=self._segment.text, logprobs=self._logprobs()),
            self._part_event("content_part.done", part=self._part()),
        ]


class ReasoningItem(TextItem):
    """Its events have OpenAI's names. Open Responses has `reasoning.delta`, which OpenAI's SDKs lack."""

    id_prefix = "rs"

    def grew(self, piece: str, scores: list[ScoredToken]) -> list[Json]:
        return [self._part_event("reasoning_text.delta", delta=piece)]

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": [self._part()]}

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": self._segment.text}

    def _content_done(self) -> list[Json]:
        return [
            self._part_event("reasoning_text.done", text=self._segment.text),
            self._part_event("content_part.done", part=self._part()),
        ]


class CallItem(OutputItem):
    """A call opens without arguments, and then gets them in one piece."""

    def __init__(self, segment: Segment, response_id: str, call_id: str, address: Address) -> None:
        super().__init__(segment, response_id)
        self._call_id = call_id
        self._address = address


class FunctionCallItem(CallItem):
    id_prefix = "fc"

    def grew(self, piece: str, scores: list[ScoredToken]) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=piece)]

    def _fields(self) -> Json:
        return {
            "type": "function_call",
            "call_id": self._call_id,
            **self._address.fields(),
            "arguments": self._segment.text,
        }

    def _content_done(self) -> list[Json]:
        arguments = self._segment.text
        return [self._event("function_call_arguments.done", arguments=arguments, name=self._address.name)]


class CustomCallItem(CallItem):
    id_prefix = "ctc"
    _input = ""

    def grew(self, piece: str, scores: list[ScoredToken]) -> list[Json]:
        self._input = custom_input(piece)
        return [self._event("custom_tool_call_input.delta", delta=self._input)]

    def _fields(self) -> Json:
        return {
            "type": "custom_tool_call",
            "call_id": self._call_id,
            **self._address.fields(),
            "input": self._input,
        }

    def _content_done(self) -> list[Json]:
        return [self._event("custom_tool_call_input.done", input=self._input)]


class ToolSearchItem(CallItem):
    """Its arguments are an object, and have no events of their own."""

    id_prefix = "tsc"

    def grew(self, piece: str, scores: list[ScoredToken]) -> list[Json]:
        return []

    def _fields(self) -> Json:
        arguments = json.loads(self._segment.text or "{}")
        return {
            "type": "tool_search_call",
            "call_id": self._call_id,
            "execution": "client",
            "arguments": arguments,
        }

    def _content_done(self) -> list[Json]:
        return []


CALL_ITEMS: dict[str, type[CallItem]] = {
    "function": FunctionCallItem,
    "custom": CustomCallItem,
    "tool_search": ToolSearchItem,
}


def output_item(segment: Segment, response_id: str, toolset: Toolset) -> OutputItem:
    match segment.first:
        case Text():
            return MessageItem(segment, response_id)
        case Reasoning():
            return ReasoningItem(segment, response_id)
        case ToolCall(call_id, flat_name):
            offer = toolset.called(flat_name)
            return CALL_ITEMS[offer.kind](segment, response_id, call_id, offer.address)
