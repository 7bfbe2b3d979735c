"""The ledger of a watched engine. It holds only what the engine has told."""

import math
import re
import secrets
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ..books import RECENT_REQUESTS
from ..causes import Cause
from ..clients import id_digest
from ..engines.engine import Observation, Status
from ..figures import TimedBy, Watched
from ..histogram import SECONDS, TOKENS, Histogram
from ..ledger import Ledger, Objectives
from ..records import Done, ModelFacts, Refusal, Work
from ..refusals import reason_of
from ..setups import setup_id
from ..sinks import Sink
from .names import ModelNames
from .settings import Way

UNKNOWN_ENGINE = "unknown"
VERSION = re.compile(r"[\w.+-]{1,64}", re.ASCII)
# An engine's id is taken over if it is long enough to be unique, and too plain to hold a client's text.
ENGINE_ID = re.compile(r"[a-z]{3,8}[-_][A-Za-z0-9]{16,64}")
ID_BYTES = 12

FIRST_TOKENS = "time_to_first_token_seconds"
DURATIONS = "request_duration_seconds"
HISTOGRAMS = {  # by the figure that each observes
    "queue_seconds": ("request_queue_seconds", SECONDS),
    "prefill_seconds": ("request_prefill_seconds", SECONDS),
    "decode_seconds": ("request_decode_seconds", SECONDS),
    "prompt_tokens": ("request_prompt_tokens", TOKENS),
    "completion_tokens": ("request_output_tokens", TOKENS),
    "time_to_first_token": (FIRST_TOKENS, SECONDS),
    "seconds": (DURATIONS, SECONDS),
}
PHASE_CAUSES: dict[str, Cause] = {
    "queue_seconds": "waiting",
    "prefill_seconds": "own_prefill",
    "decode_seconds": "own_decode",
}
VERDICTS = {True: "slo_met", False: "slo_missed"}


@dataclass
class WatchedBooks:
    """One model's figures. One that has never been told has no key, and so is in no view."""

    counters: dict[str, float] = field(default_factory=dict)  # of figures, outcomes and verdicts
    gauges: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)  # by metric
    refusals: Counter[str] = field(default_factory=Counter)  # by reason
    recent: deque[Done] = field(default_factory=lambda: deque(maxlen=RECENT_REQUESTS))

    def count(self, amounts: Mapping[str, float]) -> None:
        for name, amount in amounts.items():
            self.counters[name] = self.counters.get(name, 0) + amount

    def histogram(self, figure: str) -> Histogram:
        name, bounds = HISTOGRAMS[figure]
        return self.histograms.setdefault(name, Histogram(bounds))


class WatchLedger(Ledger):
    """A ledger whose `books` stay empty: its models' figures are in `watched`, and come from outside.

    The counters are our own sums of what the engine has gained, so they only rise, whatever the engine's do.
    A polled engine's counters and its list of requests come apart, through `count` and `list_request`.
    """

    def __init__(
        self, way: Way, names: ModelNames, keys: Iterable[str], objectives: Objectives, sinks: Iterable[Sink]
    ) -> None:
        super().__init__((), keys, objectives, sinks=sinks)
        self.way = way
        self.names = names
        self.watched: dict[str, WatchedBooks] = {}
        self.engine = UNKNOWN_ENGINE
        self.version = ""
        self.up: bool | None = None  # None if there is no telling, as from a log alone
        self.fault: str | None = None  # why it is down
        self.lists_requests = way != "poll"
        self._usual_clock: TimedBy = "engine"
        self._clocks: set[TimedBy] = set()  # that have timed a request
        self._expected: tuple[str, ...] = ()

    @property
    def timed_by(self) -> str:
        return "both" if len(self._clocks) > 1 else next(iter(self._clocks), self._usual_clock)

    @property
    def facts(self) -> ModelFacts:
        """A watched engine's setup is its name and its version."""
        return ModelFacts(version=f"{self.engine} {self.version}".strip())

    @property
    def loaded_models(self) -> list[str]:
        return [model for model, books in self.watched.items() if books.gauges.get("loaded")]

    # The engine

    def name_engine(self, engine: str, version: str | None) -> None:
        self.engine = engine
        self.version = version if version and VERSION.fullmatch(version) else ""

    def expect(self, names: Iterable[str], timed_by: TimedBy = "engine") -> None:
        """These counters and histograms are sure to be told, so each model has them from its start."""
        self._expected = tuple(names)
        self._usual_clock = timed_by
        for books in self.watched.values():
            self._declare(books)

    def publish_status(self, status: Status) -> None:
        """The engine is up."""
        self.up = True
        self.fault = None
        self.names.listed = status.models
        if status.models and len(status.models) == 1:
            self.books_of(self.names.of_engine(status.models[0]))
        if status.loaded is None:
            return
        contexts = {self.names.of_engine(name): ctx for name, ctx in status.loaded.items()}
        for model, ctx in contexts.items():
            self.books_of(model).gauges |= {"ctx": ctx} if ctx else {}
        for model, books in self.watched.items():
            books.gauges["loaded"] = 1 if model in contexts else 0

    def publish_fault(self, reason: str) -> None:
        """The engine is down."""
        self.up = False
        self.fault = reason
        for books in self.watched.values():
            books.gauges.pop("loaded", None)

    # Its models

    def books_of(self, model: str) -> WatchedBooks:
        """`model` is a label that `names` gave."""
        if model not in self.watched:
            self.watched[model] = WatchedBooks()
            self._declare(self.watched[model])
        return self.watched[model]

    def count(self, model: str, amounts: Mapping[str, float]) -> None:
        self.books_of(model).count(amounts)

    def count_first_tokens(self, model: str, counts: Iterable[int], seconds: float) -> None:
        """So many more in each bucket."""
        histogram = self.books_of(model).histogram("time_to_first_token")
        histogram.counts = [old + new for old, new in zip(histogram.counts, counts, strict=True)]
        histogram.sum += seconds

    def publish_load(self, gauges: Mapping[str, Mapping[str, float]]) -> None:
        """Replace the gauges of requests and caches. A model that is not named has none."""
        for model in gauges:
            self.books_of(model)
        for model, books in self.watched.items():
            lasting = {name: value for name, value in books.gauges.items() if name in ("ctx", "loaded")}
            books.gauges = lasting | dict(gauges.get(model, {}))

    @contextmanager
    def in_flight_under(self, model: str) -> Iterator[None]:
        """A proxied request is active meanwhile."""
        gauges = self.books_of(model).gauges
        gauges["active"] = gauges.get("active", 0) + 1
        try:
            yield
        finally:
            gauges["active"] -= 1

    # Its requests

    def book(self, model: str, request: Observation) -> None:
        """Count a request, and list it."""
        done = self._record(model, request)
        amounts = request.figures.countable()
        self.count(model, amounts | {done.outcome: 1})
        if request.key:
            user = self.keys[request.key]
            user.requests += 1
            user.work.add({name: amount for name, amount in amounts.items() if name != "prefill_tokens"})
        self._list(done)

    def list_request(self, model: str, request: Observation) -> None:
        """List a request whose tokens and outcome the engine's counters have."""
        self._list(self._record(model, request))

    def refuse(self, refusal: Refusal) -> None:
        books = self.books_of(refusal.model)
        books.count({"refused": 1})
        books.refusals[reason_of(refusal.code)] += 1
        self.enter(refusal)

    def _declare(self, books: WatchedBooks) -> None:
        for name in self._expected:
            if name in HISTOGRAMS:
                books.histogram(name)
            if name == "active":
                books.gauges.setdefault(name, 0)
            elif name not in ("time_to_first_token", "seconds"):
                books.counters.setdefault(name, 0)

    def _record(self, model: str, request: Observation) -> Done:
        told = request.figures.told()
        causes = causes_of(told, request.seconds or math.inf)
        request_id = request.id
        client = request.client
        if not (request_id and ENGINE_ID.fullmatch(request_id)):
            if request_id and not client.id_digest:  # so that the id which the client saw still finds it
                client = replace(client, id_digest=id_digest(request_id.encode(errors="replace")))
            request_id = new_id()
        return Done(
            request_id,
            model,
            request.key,
            request.finish,
            Work(),
            ctx=request.ctx or int(self.books_of(model).gauges.get("ctx", 0)),
            seconds=request.seconds or sum(causes.values()),
            time_to_first_token=request.time_to_first_token,
            trace=request.trace,
            causes=causes,
            depth=int(told.get("prompt_tokens", 0) + told.get("completion_tokens", 0) // 2),
            client=client,
            setup=setup_id(model, self.facts),
            watched=Watched(self.engine, request.timed_by, request.figures),
            expects_output=request.expects_output,
        )

    def _list(self, done: Done) -> None:
        assert done.watched
        books = self.books_of(done.model)
        books.recent.append(done)
        books.gauges |= {"ctx": done.ctx} if done.ctx else {}
        if (verdict := self.objectives.verdict(done)) is not None:
            books.count({VERDICTS[verdict]: 1, VERDICTS[not verdict]: 0})
        figures = done.figures
        if figures.keys() & {"prefill_seconds", "decode_seconds"}:
            self._clocks.add(done.watched.timed_by)
        if not figures.get("decode_tokens"):
            figures.pop("decode_seconds", None)
        exemplar = {"request_id": done.id} | ({"trace_id": done.trace.trace_id} if done.trace else {})
        times = {"time_to_first_token": done.time_to_first_token, "seconds": done.seconds or None}
        for name, value in (figures | times).items():
            if name in HISTOGRAMS and value is not None:
                books.histogram(name).observe(value, exemplar, self.clock())
        self.enter(done)


def causes_of(told: Mapping[str, float], seconds: float) -> dict[Cause, float]:
    """No more than `seconds` in all, although the decode times of several choices are summed."""
    causes: dict[Cause, float] = {}
    for name, cause in PHASE_CAUSES.items():
        if name in told:
            causes[cause] = min(told[name], max(0.0, seconds - sum(causes.values())))
    return causes


def new_id() -> str:
    return f"req-{secrets.token_hex(ID_BYTES)}"
