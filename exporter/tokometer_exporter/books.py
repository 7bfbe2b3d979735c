"""Everything that is booked for one model."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Protocol

from .causes import CAUSES, Cause, EngineTime
from .depths import DepthTotals
from .histogram import Histograms
from .records import CacheUse, Done, ModelStatus, Outcome, SequenceCounts, Work, ratio
from .records import ModelFacts as ModelFacts  # a released import path
from .records import Step as Step  # a released import path
from .setups import setup_id

RECENT_REQUESTS = 512
THROUGHPUT_SECONDS = 5


class InFlight(Protocol):
    """What the books read of an open account."""

    waiting_since: float | None

    @property
    def sequences(self) -> SequenceCounts: ...


@dataclass
class EngineTotals:
    """A model's engine counters, which count a step once however many requests share it."""

    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    stall_seconds: float = 0.0
    bytes_read: int = 0
    operations: int = 0
    evicted_pages: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    restarts: int = 0
    loads: int = 0
    best_bytes_per_second: float = 0.0  # of any one step
    best_operations_per_second: float = 0.0
    image_seconds: float = 0.0  # a part of `prefill_seconds`
    encoded_images: int = 0
    draft_seconds: float = 0.0  # a part of `decode_seconds`


@dataclass(eq=False)
class Books:
    """One model's counters and gauges. The views read them; only the ledger and its accounts write them."""

    model: str
    last_step_at: float
    facts: ModelFacts = field(default_factory=ModelFacts)
    ready: bool = False  # requests are accepted, though they may have to wait for a load
    loaded: bool = False
    used_pages: int = 0
    cached_pages: int = 0
    used_state_slots: int = 0
    work: Work = field(default_factory=Work)
    engine: EngineTotals = field(default_factory=EngineTotals)
    histograms: Histograms = field(default_factory=Histograms)
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    slo_met: int = 0
    slo_missed: int = 0
    accounts: set[InFlight] = field(default_factory=set)
    recent: deque[Done] = field(default_factory=lambda: deque(maxlen=RECENT_REQUESTS))
    # For each step of the last THROUGHPUT_SECONDS: when it ended, and its prefill and decode tokens.
    window: deque[tuple[float, int, int]] = field(default_factory=deque)
    preparing: int = 0  # requests that wait for or use a tokenizer thread or the grammar compiler
    refusals: Counter[str] = field(default_factory=Counter)  # by reason
    causes: dict[Cause, float] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0.0))  # seconds
    prefill_depths: DepthTotals = field(default_factory=DepthTotals)
    decode_depths: DepthTotals = field(default_factory=DepthTotals)
    setup: str | None = None  # its id
    waits_for_turn: bool = False  # its engine has work, and other models have the cores
    turn_changed_at: float = -math.inf
    seconds_without_turn: float = 0.0  # up to then
    used_window_pages: int = 0

    def set_status(self, status: ModelStatus) -> None:
        self.facts = status.facts
        self.setup = setup_id(self.model, status.facts)
        self.ready = status.ready
        self.loaded = status.loaded
        if not status.loaded:
            self.set_cache_use(CacheUse())

    def set_cache_use(self, use: CacheUse) -> None:
        self.used_pages = use.used_pages
        self.cached_pages = use.cached_pages
        self.used_state_slots = use.used_state_slots
        self.used_window_pages = use.used_window_pages

    def set_turn(self, at: float, waits: bool) -> None:
        if waits != self.waits_for_turn:
            self.seconds_without_turn = self.engine_time(at).without_turn
            self.waits_for_turn = waits
            self.turn_changed_at = at

    @property
    def stepping_since(self) -> float | None:
        """The earliest that a step under way can have begun. None if none can be, or none was ever booked."""
        if self.waits_for_turn or not (self.engine.prefill_seconds or self.engine.decode_seconds):
            return None
        return max(self.last_step_at, self.turn_changed_at)

    def engine_time(self, at: float) -> EngineTime:
        without_turn = self.seconds_without_turn
        if self.waits_for_turn:
            without_turn += max(0.0, at - self.turn_changed_at)
        totals = self.engine
        return EngineTime(totals.prefill_seconds, totals.decode_seconds, without_turn, totals.image_seconds)

    def book_step(self, at: float, step: Step) -> None:
        self.last_step_at = at
        if step.encoding:
            self._book_encoding(step)
        else:
            self._book_tokens(at, step)

    def _book_encoding(self, step: Step) -> None:
        """It is prefill time, but no batch: the figures of steps that compute tokens leave it out."""
        self.engine.prefill_seconds += step.seconds
        self.engine.image_seconds += step.seconds
        self.engine.encoded_images += step.encoded_images

    def _book_tokens(self, at: float, step: Step) -> None:
        """The step's seconds are split between prefill and decode by its tokens."""
        totals = self.engine
        prefill_seconds = step.seconds_of(step.prefill_tokens, decoding=False)
        totals.prefill_seconds += prefill_seconds
        totals.decode_seconds += step.seconds - prefill_seconds
        totals.draft_seconds += step.draft_seconds
        totals.stall_seconds += prefill_seconds * step.decoding_sequences
        totals.bytes_read += step.bytes_read
        totals.operations += step.operations
        totals.best_bytes_per_second = max(totals.best_bytes_per_second, ratio(step.bytes_read, step.seconds))
        totals.best_operations_per_second = max(
            totals.best_operations_per_second, ratio(step.operations, step.seconds)
        )
        totals.evicted_pages += step.evicted_pages
        totals.drafted_tokens += step.drafted_tokens
        totals.accepted_tokens += step.accepted_tokens
        self.histograms.batch_size.observe(step.sequences)
        decoded = step.decoding_sequences + step.accepted_tokens  # a rejected draft is no output
        self.window.append((at, step.prefill_tokens, decoded))
        while self.window[0][0] < at - THROUGHPUT_SECONDS:
            self.window.popleft()

    def throughput(self, now: float) -> tuple[float, float]:
        """Prefill and decode tokens a second, over the last seconds."""
        since = now - THROUGHPUT_SECONDS
        prefill = sum(tokens for at, tokens, _ in self.window if at >= since)
        decode = sum(tokens for at, _, tokens in self.window if at >= since)
        return prefill / THROUGHPUT_SECONDS, decode / THROUGHPUT_SECONDS

    @property
    def waiting_since(self) -> list[float]:
        return [account.waiting_since for account in self.accounts if account.waiting_since is not None]

    @property
    def waiting(self) -> int:
        return len(self.waiting_since)

    @property
    def running(self) -> int:
        return len(self.accounts) - self.waiting

    @property
    def sequences(self) -> SequenceCounts:
        return sum((account.sequences for account in self.accounts), SequenceCounts())
