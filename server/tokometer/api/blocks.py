"""Anthropic's API and OpenAI's Responses both cut a reply into numbered blocks."""

from abc import abstractmethod
from dataclasses import dataclass

from ..generation import End, Reasoning, Text, ToolCall
from .adapter import Adapter, Events, Json, named_event


@dataclass
class Block:
    index: int
    first: Text | Reasoning | ToolCall
    text: str = ""  # a call's arguments too


class BlockAdapter(Adapter):
    shows_reasoning = True  # otherwise its block stays empty

    def __init__(self, body: Json, request_id: str) -> None:
        super().__init__(body, request_id)
        self.blocks: list[Block] = []
        self.end: End | None = None

    @abstractmethod
    def block_opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def block_grew(self, block: Block, piece: str) -> list[Json]: ...

    @abstractmethod
    def block_closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def closing(self) -> list[Json]: ...

    @abstractmethod
    def response(self) -> Json:
        """The response as it stands."""

    def write(self, payloads: list[Json]) -> str:
        return "".join(map(named_event, payloads))

    def whole(self, events: Events) -> Json:
        self._advance(events)
        return self.response()

    def stream(self, events: Events, last: bool) -> str:
        payloads = self._advance(events)
        return self.write(payloads + self.closing() if last else payloads)

    def _advance(self, events: Events) -> list[Json]:
        payloads: list[Json] = []
        for _, event in events:
            if isinstance(event, End):
                self.end = event
                payloads += self._close_last()
            elif isinstance(event, Text | Reasoning | ToolCall):
                if (
                    isinstance(event, ToolCall)
                    or not self.blocks
                    or type(self.blocks[-1].first) is not type(event)
                ):
                    payloads += self._close_last()
                    self.blocks.append(Block(len(self.blocks), event))
                    payloads += self.block_opened(self.blocks[-1])
                piece = event.arguments if isinstance(event, ToolCall) else event.text
                piece = "" if isinstance(event, Reasoning) and not self.shows_reasoning else piece
                self.blocks[-1].text += piece
                payloads += self.block_grew(self.blocks[-1], piece)
        return payloads

    def _close_last(self) -> list[Json]:
        return self.block_closed(self.blocks[-1]) if self.blocks else []
