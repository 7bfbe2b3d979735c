"""What a protocol's adapter provides."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, ClassVar, Protocol, TypeVar

from tokometer_exporter.responses import error_json

from ..errors import RequestError
from ..generation import Capability, Event, Generation, Reasoning, Reply, ScoredToken, Text
from ..serving.job import Job
from .json_pieces import json_pieces
from .store import Record, Records

T = TypeVar("T")
Json = dict[str, Any]
Events = list[tuple[int, Event]]  # each with its choice's index
Pieces = Iterable[str]  # of a text. They may be made only as they are read.
Offload = Callable[[Callable[[], dict[str, Record]]], Awaitable[dict[str, Record]]]


class JsonReader(Protocol):
    """Reads more JSON as a part of a request, within the same limits."""

    def hold(self, nbytes: int) -> None: ...

    async def parse(self, body: bytes, read: Callable[[Json], T]) -> T: ...


def named_events(payloads: list[Json]) -> Iterator[str]:
    for payload in payloads:
        yield f"event: {payload['type']}\ndata: "
        yield from json_pieces(payload)
        yield "\n\n"


def collect(job: Job, events: Events) -> list[Reply]:
    replies = [Reply() for _ in job.choices]
    # Adding each piece to a string would take quadratic time.
    texts: list[list[str]] = [[] for _ in replies]
    thoughts: list[list[str]] = [[] for _ in replies]
    for index, event in events:
        if isinstance(event, Text):
            texts[index].append(event.text)
        elif isinstance(event, Reasoning):
            thoughts[index].append(event.text)
        else:
            replies[index].add(event)
    for reply, text, thought in zip(replies, texts, thoughts, strict=True):
        reply.text = "".join(text)
        reply.reasoning = "".join(thought)
    return replies


def logprob_entry(score: ScoredToken) -> Json:
    """The form that OpenAI's chat API and Ollama share."""

    def entry(piece: bytes, logprob: float | None) -> Json:
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

    return entry(score.piece, score.logprob) | {
        "top_logprobs": [entry(*other) for other in score.alternatives]
    }


class BaseAdapter(ABC):
    """One request in one protocol. The constructor reads the body, and raises a RequestError for a bad one.

    An adapter sends nothing itself, and books nothing.
    """

    id_prefix: ClassVar[str]  # of the response's id
    model: str  # the name or alias that the response gives; set once it is resolved

    def __init__(self, body: Json, request_id: str) -> None:
        self.id = request_id
        self.created = int(time.time())

    @staticmethod
    def error_body(error: RequestError) -> Json:
        """An error in this API's shape. The default is OpenAI's."""
        return error_json(error.status, error.message, error.param, error.code)

    @property
    @abstractmethod
    def asked_model(self) -> str | None: ...

    @property
    @abstractmethod
    def capability(self) -> Capability:
        """What that model must be able to do."""

    @property
    @abstractmethod
    def keep_alive(self) -> float | None: ...

    async def recall(self, records: Records, room: int, reader: JsonReader) -> None:  # noqa: B027
        """Complete the request with the stored turns that it refers to.

        Raises a RequestError if one is missing, or if they take more than `room` bytes.
        """

    def answer_at_once(self) -> Json | None:
        """The answer to a request that asks for no work."""
        return None

    @property
    def only_unloads(self) -> bool:
        """The request asks for nothing but that its model leave memory."""
        return False


class Adapter(BaseAdapter):
    """Reads a request into a Generation, and writes the job's events back.

    The constructor calls `read`, and `recall` comes next. A whole response is then one call of `whole`. A
    stream is `opening`, then `stream` or `heartbeat` as time passes, and it ends with the last `stream` or
    with `failure`. `store` comes after the reply's last event is handed over, and before it is sent. `whole`
    and `stream` may be called on a thread. Their JSON is written by `json_pieces`, so a long array can be
    `mapped`.
    """

    stream_type: ClassVar[str] = "text/event-stream"
    keeps_events: ClassVar[bool] = False  # until the end of a stream, which repeats them
    job: Job  # set once the request is queued

    def __init__(self, body: Json, request_id: str) -> None:
        super().__init__(body, request_id)
        self.generation = self.read(body)

    @property
    def asked_model(self) -> str | None:
        return self.generation.model

    @property
    def capability(self) -> Capability:
        return "completion"

    @property
    def keep_alive(self) -> float | None:
        return self.generation.keep_alive

    @abstractmethod
    def read(self, body: Json) -> Generation: ...

    async def store(self, offload: Offload) -> None:
        """Put the finished response into the records that `recall` was given. `offload` serialises it."""

    @abstractmethod
    def whole(self, events: Events) -> Json: ...

    def opening(self) -> Pieces:
        return []

    @abstractmethod
    def stream(self, events: Events, last: bool) -> Pieces:
        """`last` says that these events complete the response."""

    @abstractmethod
    def heartbeat(self) -> Pieces:
        """A valid event that adds nothing."""

    def relayed(self, piece: bytes) -> None:
        """Another server wrote this piece of the stream, which holds whole events only.

        `failure` may have to go on from it.
        """

    @abstractmethod
    def failure(self, error: RequestError) -> Pieces:
        """Ends a stream that has begun."""
