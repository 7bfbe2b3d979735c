"""What a protocol's adapter provides."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from tokometer_exporter.responses import error_json, to_json

from ..errors import RequestError
from ..generation import Event, Generation, Reply, ScoredToken
from ..serving.job import Job
from .store import Records

Json = dict[str, Any]
Events = list[tuple[int, Event]]  # each with its choice's index


def named_event(payload: Json) -> str:
    return f"event: {payload['type']}\ndata: {to_json(payload)}\n\n"


def collect(job: Job, events: Events) -> list[Reply]:
    replies = [Reply() for _ in job.choices]
    for index, event in events:
        replies[index].add(event)
    return replies


def logprob_entry(score: ScoredToken) -> Json:
    """The form that OpenAI's chat API and Ollama share."""

    def entry(piece: bytes, logprob: float | None) -> Json:
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

    return entry(score.piece, score.logprob) | {
        "top_logprobs": [entry(*other) for other in score.alternatives]
    }


class Adapter(ABC):
    """One request in one protocol: reads it into a Generation, and writes the job's events back.

    The constructor calls `read`, which raises a RequestError for a bad body. `recall` comes next. A whole
    response is then one call of `whole`. A stream is `opening`, then `stream` or `heartbeat` as time passes,
    and it ends with the last `stream` or with `failure`. An adapter sends nothing itself, and books nothing.
    """

    id_prefix: ClassVar[str]  # of the response's id
    stream_type: ClassVar[str] = "text/event-stream"
    model: str  # set once its name is resolved
    job: Job  # set once the request is queued

    def __init__(self, body: Json, request_id: str) -> None:
        self.id = request_id
        self.created = int(time.time())
        self.generation = self.read(body)

    @staticmethod
    def error_body(error: RequestError) -> Json:
        """An error in this API's shape. The default is OpenAI's."""
        return error_json(error.status, error.message, error.param, error.code)

    @abstractmethod
    def read(self, body: Json) -> Generation: ...

    async def recall(self, records: Records, room: int) -> int:
        """Complete `generation` with the stored turns that the request refers to, and return their bytes.

        Raises a RequestError if one is missing, or if they take more than `room` bytes. The adapter may
        put its own response into `records`.
        """
        return 0

    def answer_at_once(self) -> Json | None:
        """The answer to a request that asks for no generation."""
        return None

    @abstractmethod
    def whole(self, events: Events) -> Json: ...

    def opening(self) -> str:
        return ""

    @abstractmethod
    def stream(self, events: Events, last: bool) -> str:
        """`last` says that these events complete the response."""

    @abstractmethod
    def heartbeat(self) -> str:
        """A valid event that adds nothing."""

    def relayed(self, piece: bytes) -> None:  # noqa: B027 (most protocols need nothing)
        """Another server wrote this piece of the stream, which holds whole events only.

        `failure` may have to go on from it.
        """

    @abstractmethod
    def failure(self, error: RequestError) -> str:
        """Ends a stream that has begun."""
