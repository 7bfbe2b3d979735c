"""Cuts a reply into segments, which Anthropic calls content blocks and OpenAI's Responses output items."""

from abc import abstractmethod
from dataclasses import dataclass, field

from ..generation import End, Reasoning, ScoredToken, Text, ToolCall
from .adapter import Adapter, Events, Json, Pieces, named_events
from .stencil import BLANK, Stencil, are_plain


@dataclass
class Segment:
    """A run of text, a run of reasoning, or one tool call."""

    index: int
    first: Text | Reasoning | ToolCall  # the event that opened it, whose type is the segment's kind
    pieces: list[str] = field(default_factory=list)  # of a call's arguments too
    stencil: Stencil | None = None  # of the event that makes it grow

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class SegmentAdapter(Adapter):
    """An adapter for a protocol that has one choice, and sends it as numbered segments.

    A segment is opened, grows, and is closed before the next one opens. A subclass gives the protocol's
    payloads for each of these steps. A whole response takes the same steps and discards their payloads.
    """

    keeps_events = True
    shows_reasoning = True  # otherwise its segment stays empty

    def __init__(self, body: Json, request_id: str) -> None:
        super().__init__(body, request_id)
        self.segments: list[Segment] = []
        self.end: End | None = None

    def token_scored(self, score: ScoredToken) -> None:
        """Only a protocol that asks for log-probabilities is given any."""

    @abstractmethod
    def segment_opened(self, segment: Segment) -> list[Json]: ...

    @abstractmethod
    def segment_grew(self, segment: Segment, piece: str) -> list[Json]: ...

    @abstractmethod
    def segment_closed(self, segment: Segment) -> list[Json]: ...

    @abstractmethod
    def closing(self) -> list[Json]:
        """The payloads that end a stream, after its last segment is closed."""

    @abstractmethod
    def response(self) -> Json:
        """The response as it stands."""

    def write(self, payloads: list[Json]) -> Pieces:
        """The payloads must not change afterwards."""
        return named_events(payloads)

    def write_growth(self, segment: Segment, piece: str) -> str:
        """What `write` makes of `segment_grew`, for a plain piece."""
        if not segment.stencil:
            segment.stencil = Stencil(self.write(self.segment_grew(segment, BLANK)))
        return segment.stencil.fill(piece)

    def whole(self, events: Events) -> Json:
        self.advance(events)
        return self.response()

    def stream(self, events: Events, last: bool) -> Pieces:
        if not last and are_plain(events) and all(self._continues_last(event) for _, event in events):
            return [self.write_growth(self.segments[-1], self._keep(event)) for _, event in events]
        payloads = self.advance(events)
        return self.write(payloads + self.closing() if last else payloads)

    def advance(self, events: Events) -> list[Json]:
        payloads: list[Json] = []
        for _, event in events:
            if isinstance(event, End):
                self.end = event
                payloads += self._close_last()
            elif isinstance(event, ScoredToken):
                self.token_scored(event)
            else:
                if not self._continues_last(event):
                    payloads += self._close_last()
                    payloads += self._open(event)
                payloads += self.segment_grew(self.segments[-1], self._keep(event))
        return payloads

    def _continues_last(self, event: Text | Reasoning | ToolCall) -> bool:
        if isinstance(event, ToolCall) or not self.segments:
            return False
        return type(self.segments[-1].first) is type(event)

    def _open(self, event: Text | Reasoning | ToolCall) -> list[Json]:
        segment = Segment(len(self.segments), event)
        self.segments.append(segment)
        return self.segment_opened(segment)

    def _keep(self, event: Text | Reasoning | ToolCall) -> str:
        """Add the event's piece to the last segment, and return it."""
        piece = event.arguments if isinstance(event, ToolCall) else event.text
        if isinstance(event, Reasoning) and not self.shows_reasoning:
            piece = ""
        self.segments[-1].pieces.append(piece)
        return piece

    def _close_last(self) -> list[Json]:
        return self.segment_closed(self.segments[-1]) if self.segments else []
