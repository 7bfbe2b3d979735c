"""What the watcher needs of an engine, and the plain values that it gets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from ..clients import Client
from ..figures import Figures, TimedBy
from ..histogram import Histogram
from ..records import Finish, Trace
from .client import EngineClient, EngineFault, Unpollable
from .values import objects_at, parsed, text_at

# Sets of counters that an engine is sure to tell. They start at 0, so that a rate misses no first request.
USAGE = ("prompt_tokens", "completion_tokens", "decode_tokens", "decode_seconds")
PREFILL = ("prefill_tokens", "prefill_seconds")
CACHED = ("cached_prompt_tokens", *PREFILL)

FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "eos", "word", "completed"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "limit", "incomplete"), "length"),
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("cancel", "abort"), "aborted"),
    **dict.fromkeys(("error", "failed"), "failed"),
}


@dataclass(frozen=True)
class Status:
    """An engine that is up."""

    version: str | None = None
    models: Sequence[str] | None = None  # all that it serves; None if it does not say
    loaded: Mapping[str, int | None] | None = None  # each with its context, if that is told


@dataclass(frozen=True)
class Poll:
    """One model's own counters at one moment, in our meanings. What is not told has no key."""

    instance: str | None = None  # it changes when the counters start again
    counters: dict[str, float] = field(default_factory=dict)  # of Figures, outcomes and the engine's seconds
    gauges: dict[str, float] = field(default_factory=dict)
    first_tokens: Histogram | None = None  # of an engine that lists no requests


@dataclass(frozen=True)
class Observation:
    """A request that has ended. `model` is the engine's word, and may be a client's."""

    figures: Figures
    model: str | None = None
    finish: Finish | None = None  # None for one that completed in a way that is not told
    id: str | None = None
    seconds: float | None = None
    time_to_first_token: float | None = None
    ctx: int | None = None
    timed_by: TimedBy = "engine"
    key: str | None = None
    client: Client = field(default_factory=Client)
    trace: Trace | None = None
    expects_output: bool = True


class Polled(NamedTuple):
    models: dict[str, Poll]  # those that could be asked
    requests: Sequence[Observation] = ()  # those that have ended since the poll before


def finish_of(reason: str | None) -> Finish | None:
    return FINISHES.get(reason or "")


class LogReader:
    """Turns an engine's log into requests. It keeps figures and models' names, and none of the rest."""

    engine: ClassVar[str]
    tells: ClassVar[tuple[str, ...]]

    def __init__(self) -> None:
        self.version: str | None = None
        self.model: str | None = None  # the one that was last seen to load
        self.advice: str | None = None  # set when the log shows that it leaves requests out

    @staticmethod
    def claims(line: str) -> bool:
        """Whether this engine wrote the line."""
        raise NotImplementedError

    def read(self, line: str) -> Iterator[Observation]:
        raise NotImplementedError

    def settle(self) -> Iterator[Observation]:
        """The log has gone quiet, so no further line belongs to a request that has ended."""
        raise NotImplementedError


class Engine:
    """One kind of engine. An instance follows one address, and may remember things between polls.

    No method may make the engine load or wake a model. Those that ask it raise an EngineFault.
    """

    name: ClassVar[str]
    lists_requests: ClassVar[bool] = False  # in its polls
    least_pause: ClassVar[float] = 0  # seconds between two polls
    # Through the proxy:
    tells: ClassVar[tuple[str, ...]] = USAGE
    timed_by: ClassVar[TimedBy] = "watcher"  # as a rule
    needs_usage: ClassVar[bool] = True  # a stream has no counts unless they are asked for
    moves_to_usage: tuple[str, ...] = ()  # fields that then leave the last chunk for the usage's

    def __init__(self, client: EngineClient) -> None:
        self.client = client

    async def recognise(self) -> bool:
        """Whether the address is an engine of this kind."""
        raise NotImplementedError

    async def status(self) -> Status:
        return Status(models=await self.listed_models())

    async def poll(self, status: Status) -> Polled:
        raise Unpollable(f"{self.name} has no counters to poll; add --proxy, or give its log with --log")

    def figures(self, usual: Figures, body: Any, choices: int) -> Figures:
        """Corrects what the API's own fields gave for a proxied reply. `body` is the event that had them."""
        return usual

    async def listed_models(self) -> list[str] | None:
        response = await self.client.get("/v1/models")
        if response.is_server_error:
            raise EngineFault(f"/v1/models answers {response.status_code}")
        listing = response.is_success and objects_at(parsed(response.content), "data")
        return [name for model in listing if (name := text_at(model, "id"))] if listing else None

    async def is_owner(self, owner: str) -> bool:
        """Whether /v1/models gives this as a model's owner."""
        listing = objects_at(await self.client.optional("/v1/models"), "data")
        return any(model.get("owned_by") == owner for model in listing)
