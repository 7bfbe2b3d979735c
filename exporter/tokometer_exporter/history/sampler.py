"""Reads the counters, the gauges and the setups at intervals."""

import json
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..ledger import Ledger
from ..records import ModelFacts, ratio
from ..setups import setup_id, setup_of
from ..summary import Summary
from .backlog import Backlog
from .rows import Row

IDLE_SECONDS = 30  # between an idle server's signs of life, which leave a laptop's disk mostly at rest
LONGEST_INTERVAL_SECONDS = 1.0  # for which a gauge's reading counts; a server may have been suspended
WORK_COUNTERS = (
    "prompt_tokens",
    "cached_prompt_tokens",
    "late_prompt_tokens",
    "prefill_tokens",
    "completion_tokens",
    "decode_tokens",
    "prefill_seconds",
    "decode_seconds",
)
COUNTERS = (*WORK_COUNTERS, "engine_prefill_seconds", "engine_decode_seconds")
LEVELS = ("active", "running", "waiting", "waiting_choice")
PEAKS = ("kv_usage", "kv_tokens")

ReadSummaries = Callable[[], Iterable[Summary]]  # a model may have several, and their sums never fall


class Reading(NamedTuple):
    """One model at one moment. A figure that is unknown has no key."""

    counters: dict[str, float]
    gauges: dict[str, float]  # of LEVELS and PEAKS
    facts: list[ModelFacts]  # of each server that runs it


def reading_of(summaries: list[Summary]) -> Reading:
    counters = {name: sum(getattr(each.work, name) for each in summaries) for name in WORK_COUNTERS}
    counters["engine_prefill_seconds"] = sum(each.engine_prefill_seconds for each in summaries)
    counters["engine_decode_seconds"] = sum(each.engine_decode_seconds for each in summaries)
    gauges = {
        "active": sum(each.running + each.waiting for each in summaries),
        "running": sum(each.running for each in summaries),
        "waiting": sum(each.waiting for each in summaries),
        "waiting_choice": sum(each.sequences.waiting for each in summaries),
        "kv_usage": max((ratio(s.used_pages, s.facts.total_pages) for s in summaries), default=0.0),
        "kv_tokens": max((each.used_pages * each.facts.page_size for each in summaries), default=0),
    }
    return Reading(counters, gauges, [each.facts for each in summaries])


def sample_of(gains: dict[str, float], gauges: dict[str, float], seconds: float) -> Row:
    return {
        **{name: gains.get(name) for name in COUNTERS},
        **{f"{name}_seconds": seconds * gauges[name] if name in gauges else None for name in LEVELS},
        **{f"peak_{name}": gauges.get(name) for name in PEAKS},
    }


class Sampler:
    """Each `take` gives what the counters have gained since the last, so the samples sum to the counters.

    Call it on the ledger's thread.
    """

    def __init__(self, ledger: Ledger, read_summaries: ReadSummaries) -> None:
        self._ledger = ledger
        self._read_summaries = read_summaries
        self._started_at = ledger.started + ledger.unix_offset
        self._taken_at = self._started_at
        self._announced_at: float | None = None
        self._counters: dict[str, dict[str, float]] = {}
        self._setups: dict[str, Row] = {}

    def take(self, now: float, last: bool = False) -> Backlog:
        readings = self._read()
        seconds = min(max(0.0, now - self._taken_at), LONGEST_INTERVAL_SECONDS)
        self._taken_at = now
        backlog = Backlog()
        new_setups = []
        for model, reading in readings.items():
            before = self._counters.get(model, {})
            self._counters[model] = reading.counters
            gains = {name: value - before.get(name, 0) for name, value in reading.counters.items()}
            self._add_gains(backlog, model, gains, now)
            sample = sample_of(gains, reading.gauges, seconds)
            if any(sample.values()):
                backlog.samples.append({"time": int(now - seconds / 2), "model": model, **sample})
            new_setups += [self._note_setup(model, facts, now) for facts in reading.facts]

        due = self._announced_at is None or abs(now - self._announced_at) >= IDLE_SECONDS
        if backlog or any(new_setups) or due or last:
            self._announced_at = now
            backlog.servers = {model: self._server_row(model, now) for model in self._counters}
            backlog.setups = self._setups.copy()  # again each time, for a file that has been replaced
        return backlog

    def _read(self) -> dict[str, Reading]:
        summaries = list(self._read_summaries())
        return {
            model: reading_of([summary for summary in summaries if summary.model == model])
            for model in self._ledger.books
        }

    def _add_gains(self, backlog: Backlog, model: str, gains: dict[str, float], now: float) -> None:
        """For a sampler whose totals no requests make."""

    def _note_setup(self, model: str, facts: ModelFacts, now: float) -> bool:
        """Says whether it is new to this server."""
        setup = setup_id(model, facts)
        if not setup or setup in self._setups:
            return False
        self._setups[setup] = {
            "id": setup,
            "model": model,
            "parts": json.dumps(setup_of(facts)),
            "started_at": now,
            "kv_tokens": facts.total_pages * facts.page_size,
            "slo_ttft": self._ledger.objectives.time_to_first_token,
            "slo_token_gap": self._ledger.objectives.token_gap,
        }
        return True

    def _server_row(self, model: str, now: float) -> Row:
        setups = [setup for setup, row in self._setups.items() if row["model"] == model]
        return {
            "instance_id": self._ledger.instance_id,
            "model": model,
            "setup": setups[-1] if setups else None,
            "started_at": self._started_at,
            "seen_at": now,
        }
