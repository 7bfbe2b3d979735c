"""Reads the counters, the gauges and the setups at intervals."""

import json
from collections.abc import Callable, Iterable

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
    "completion_tokens",
    "decode_tokens",
    "prefill_seconds",
    "decode_seconds",
)

ReadSummaries = Callable[[], Iterable[Summary]]  # a model may have several, and their sums never fall


def counters_of(summaries: list[Summary]) -> dict[str, float]:
    counters = {name: sum(getattr(each.work, name) for each in summaries) for name in WORK_COUNTERS}
    counters["engine_prefill_seconds"] = sum(each.engine_prefill_seconds for each in summaries)
    counters["engine_decode_seconds"] = sum(each.engine_decode_seconds for each in summaries)
    return counters


def gauges_of(summaries: list[Summary], seconds: float) -> dict[str, float]:
    return {
        "running_seconds": seconds * sum(each.running for each in summaries),
        "waiting_seconds": seconds * sum(each.waiting for each in summaries),
        "waiting_choice_seconds": seconds * sum(each.sequences.waiting for each in summaries),
        "peak_kv_usage": max((ratio(s.used_pages, s.facts.total_pages) for s in summaries), default=0.0),
        "peak_kv_tokens": max((each.used_pages * each.facts.page_size for each in summaries), default=0),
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
        self._counters = {model: counters_of([]) for model in ledger.books}
        self._setups: dict[str, Row] = {}

    def take(self, now: float, last: bool = False) -> Backlog:
        summaries = list(self._read_summaries())
        seconds = min(max(0.0, now - self._taken_at), LONGEST_INTERVAL_SECONDS)
        self._taken_at = now
        backlog = Backlog()
        for model, before in self._counters.items():
            own = [summary for summary in summaries if summary.model == model]
            counters = self._counters[model] = counters_of(own)
            sample = {name: counters[name] - before[name] for name in counters} | gauges_of(own, seconds)
            if any(sample.values()):
                backlog.samples.append({"time": int(now - seconds / 2), "model": model, **sample})

        new_setups = [self._note_setup(summary.model, summary.facts, now) for summary in summaries]
        due = self._announced_at is None or abs(now - self._announced_at) >= IDLE_SECONDS
        if backlog or any(new_setups) or due or last:
            self._announced_at = now
            backlog.servers = {model: self._server_row(model, now) for model in self._counters}
            backlog.setups = self._setups.copy()  # again each time, for a file that has been replaced
        return backlog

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
