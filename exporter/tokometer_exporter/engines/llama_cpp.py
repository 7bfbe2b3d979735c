"""llama.cpp's server, alone or as a router. `llama_cpp_log` reads its log."""

import math
from dataclasses import dataclass, field
from typing import Any

from ..figures import Figures
from .client import EngineClient, Unpollable, samples_of
from .engine import CACHED, USAGE, Engine, Poll, Polled, Status
from .timings import with_timings
from .values import count_at, known, load_gauges, objects_at, text_at, value_at

STEP_SECONDS = 60  # it answers these routes only between two steps
PRINTED_PRECISION = 1e-5  # of its counters, which have six digits
NOT_LOADED = 400
NO_METRICS = 501
SLEEP_FLAG = "--sleep-idle-seconds"


@dataclass
class Decode:
    """Takes the first tokens out of its generated ones. Its counters count no requests, but /slots has them.

    Tokens and seconds are counted only once the requests seen to end there explain all of the tokens.
    """

    instance: str | None
    tokens: float = 0
    seconds: float = 0.0
    _explained: tuple[float, float] = (0, 0.0)  # the engine's tokens and seconds so far
    _ended: set[int | None] = field(default_factory=set)  # the tasks that are in those

    def follow(self, slots: list[dict[str, Any]], tokens: float, seconds: float) -> None:
        """The slots must be as they were when the counters were read."""
        idle = {count_at(slot, "id_task"): slot for slot in slots if not slot.get("is_processing")}
        progress = [progress_of(slot) for task, slot in idle.items() if task not in self._ended]
        # One whose client left still has a next token, and is in no counter.
        lengths = [count_at(each, "n_decoded") for each in progress if not each.get("has_next_token")]
        replies = [length for length in lengths if length]
        gained = tokens - self._explained[0]
        if replies and math.isclose(sum(replies), gained, abs_tol=tokens * PRINTED_PRECISION):
            self.tokens += sum(replies) - len(replies)
            self.seconds += max(0.0, seconds - self._explained[1])
        self._explained = (tokens, seconds)
        self._ended = set(idle)


def progress_of(slot: dict[str, Any]) -> dict[str, Any]:
    """Older builds have the object, and newer ones a list of it."""
    progress = slot.get("next_token")
    return progress if isinstance(progress, dict) else next(iter(objects_at(slot, "next_token")), {})


def tasks_of(slots: list[dict[str, Any]]) -> list[tuple[Any, Any]]:
    return [(slot.get("id_task"), slot.get("is_processing")) for slot in slots]


@dataclass
class Rest:
    """A scrape counts as activity, so a server that sleeps when idle gets ever longer pauses."""

    last: Poll | None = None
    idle_polls: int = 0

    def is_due(self) -> bool:
        self.idle_polls += 1
        return self.idle_polls.bit_count() == 1

    def note(self, poll: Poll) -> None:
        if poll != self.last or poll.gauges.get("active"):
            self.idle_polls = 0
        self.last = poll


class LlamaCpp(Engine):
    name = "llama.cpp"
    # It looks for a client's hang-up once a second has passed without any answer, and a scrape is one.
    least_pause = 1.1
    tells = (*USAGE, *CACHED)
    timed_by = "engine"
    needs_usage = False  # every stream ends with `timings`, which asking would move to another chunk

    def __init__(self, client: EngineClient) -> None:
        super().__init__(client)
        self._is_router = False
        self._decodes: dict[str, Decode] = {}
        self._rests: dict[str, Rest] = {}  # of the models that are known to sleep

    async def recognise(self) -> bool:
        health = await self.client.get("/health")
        return health.headers.get("server") == "llama.cpp" or await self.is_owner("llamacpp")

    async def status(self) -> Status:
        listing = objects_at(await self.client.json("/v1/models"), "data")
        props = await self.client.optional("/props")
        self._is_router = any("status" in model for model in listing)
        models = {name: model for model in listing if (name := text_at(model, "id"))}
        alone = "sleeping" if value_at(props, "is_sleeping") else "loaded" if props else "unknown"
        loaded = {}
        for name, model in models.items():
            state = text_at(model, "status", "value") or alone
            if state == "loaded":
                loaded[name] = count_at(model, "meta", "n_ctx")
            if state == "sleeping":
                self._rests[name] = Rest()
            elif SLEEP_FLAG in str(value_at(model, "status", "args")):
                self._rests.setdefault(name, Rest())
        return Status(text_at(props, "build_info"), list(models), loaded if props else None)

    async def poll(self, status: Status) -> Polled:
        if status.loaded is None:  # it may be asleep, and a scrape would wake it
            await self.client.json("/props")  # raises the reason
        polls = {}
        for model in status.loaded or ():
            rest = self._rests.get(model, Rest())
            if rest.is_due() and (poll := await self._scrape(model)):
                rest.note(poll)
            if rest.last:
                polls[model] = rest.last
        return Polled(polls)

    async def _scrape(self, model: str) -> Poll | None:
        query = {"model": model, "autoload": "false"} if self._is_router else {}
        before = objects_at(await self.client.optional("/slots", STEP_SECONDS, **query))
        response = await self.client.get("/metrics", STEP_SECONDS, **query)
        after = objects_at(await self.client.optional("/slots", STEP_SECONDS, **query))
        if self._is_router and response.status_code == NOT_LOADED:  # since its status was read
            return None
        if response.status_code == NO_METRICS:
            raise Unpollable(
                "llama.cpp has no counters without --metrics; start it so, or use --proxy or --log"
            )
        own = {sample.name.removeprefix("llamacpp:"): sample.value for sample in samples_of(response)}
        instance = response.headers.get("process-start-time-unix")
        counters = known(
            prefill_tokens=own.get("prompt_tokens_total"),
            prefill_seconds=own.get("prompt_seconds_total"),
            cached_prompt_tokens=own.get("prompt_tokens_cached_total"),
            completion_tokens=own.get("tokens_predicted_total"),
            drafted_tokens=own.get("spec_decode_num_draft_tokens_total"),
            accepted_tokens=own.get("spec_decode_num_accepted_tokens_total"),
        )
        if counters.keys() >= {"prefill_tokens", "cached_prompt_tokens"}:
            counters["prompt_tokens"] = counters["prefill_tokens"] + counters["cached_prompt_tokens"]
        if after and own.keys() >= {"tokens_predicted_total", "tokens_predicted_seconds_total"}:
            if model not in self._decodes or self._decodes[model].instance != instance:
                self._decodes[model] = Decode(instance)
            decode = self._decodes[model]
            if tasks_of(before) == tasks_of(after):
                decode.follow(after, own["tokens_predicted_total"], own["tokens_predicted_seconds_total"])
            counters |= {"decode_tokens": decode.tokens, "decode_seconds": decode.seconds}
        gauges = load_gauges(own.get("requests_processing"), own.get("requests_deferred"))
        return Poll(instance, counters, gauges)

    def figures(self, usual: Figures, body: Any, choices: int) -> Figures:
        """Of several choices it tells of one alone, which would be wrong for the request."""
        return with_timings(usual, body) if choices == 1 else Figures()
