"""What a protocol's adapter provides."""

import json
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ..errors import RequestError
from ..generation import Event, Generation, Reply, ScoredToken
from ..serving.job import Job

Json = dict[str, Any]
Events = list[tuple[int, Event]]  # each with its choice's index


def to_json(value: Any) -> str:
    """ASCII only: some clients split a stream's lines at U+2028 and the like."""
    return json.dumps(value, separators=(",", ":"))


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


def openai_error(error: RequestError) -> Json:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


class Adapter(ABC):
    """One request in one protocol: reads it into a Generation, and writes the events back."""

    id_prefix: ClassVar[str]
    stream_type: ClassVar[str] = "text/event-stream"
    model: str  # set once it is found
    job: Job  # set once the request is queued

    def __init__(self, body: Json, request_id: str) -> None:
        self.id = request_id
        self.created = int(time.time())
        self.generation = self.read(body)

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return openai_error(error)

    @abstractmethod
    def read(self, body: Json) -> Generation: ...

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
