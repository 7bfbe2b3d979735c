"""Samples a watched engine for the history."""

from typing import get_args

from ..history.backlog import Backlog
from ..history.rows import day_of, polled_row
from ..history.sampler import Reading, Sampler
from ..records import Outcome
from ..setups import setup_id
from .ledger import FIRST_TOKENS, WatchLedger


class WatchSampler(Sampler):
    """If the engine lists no requests, the daily totals come from its counters too."""

    def __init__(self, ledger: WatchLedger) -> None:
        super().__init__(ledger, ledger.summaries)
        self._watched = ledger

    def _read(self) -> dict[str, Reading]:
        readings = {}
        for model, books in self._watched.watched.items():
            counters = dict(books.counters)
            if firsts := books.histograms.get(FIRST_TOKENS):
                counters |= {"first_tokens": sum(firsts.counts), "first_token_seconds": firsts.sum}
            readings[model] = Reading(counters, books.gauges, [self._watched.facts])
        return readings

    def _add_gains(self, backlog: Backlog, model: str, gains: dict[str, float], now: float) -> None:
        if self._watched.lists_requests or not any(gains.values()):
            return
        group = (day_of(now), model, setup_id(model, self._watched.facts) or "")
        backlog.polled.append(polled_row(*group, "", gains))
        for outcome in get_args(Outcome):
            if gains.get(outcome):
                backlog.polled.append(polled_row(*group, outcome, {"requests": gains[outcome]}))
