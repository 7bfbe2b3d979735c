"""Turns an engine's own counters, which start again whenever it does, into ours, which only rise."""

from collections import Counter, defaultdict
from dataclasses import replace

from ..engines.client import NoAnswer
from ..engines.engine import Engine, Poll, Status
from .ledger import WatchLedger

OF_LISTED_REQUESTS = ("seconds", "time_to_first_token", "slo_met", "slo_missed")
RISES_UNTIL_A_RESTART = ("completion_tokens", "prompt_tokens", "prefill_seconds")


def has_restarted(before: Poll, now: Poll) -> bool:
    """A fall also tells of it, in an engine that names no instance."""
    both = before.counters.keys() & now.counters.keys() & set(RISES_UNTIL_A_RESTART)
    return before.instance != now.instance or any(now.counters[name] < before.counters[name] for name in both)


class Poller:
    """Books what each model's counters have gained since the poll before.

    What they held when the watch began is left out: an earlier watcher may have booked it. Set `began` if
    the engine was not running then, so that all it counts is new.
    """

    def __init__(self, ledger: WatchLedger) -> None:
        self.began = False
        self._ledger = ledger
        self._last: dict[str, Poll] = {}  # by the engine's name for the model

    async def poll(self, engine: Engine, status: Status) -> None:
        try:
            polled = await engine.poll(status)
        except NoAnswer:  # it is up, and in the middle of a long step; its counters will keep
            return
        ledger = self._ledger
        ledger.lists_requests = engine.lists_requests
        ledger.expect(OF_LISTED_REQUESTS if engine.lists_requests else ())
        ledger.names.listed = status.models
        gauges: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for name, poll in polled.models.items():
            model = ledger.names.of_engine(name)
            self._book(model, name, poll)
            gauges[model].update(poll.gauges)
        ledger.publish_load(gauges)
        for request in polled.requests if self.began else ():
            ledger.list_request(ledger.names.of_reply(request.model), request)
        self.began = True

    def _book(self, model: str, name: str, poll: Poll) -> None:
        before = self._last.get(name, Poll()) if self.began else poll
        if has_restarted(before, poll):
            before = Poll()
        # A difference of two of its counters can dip. That is made up before anything more is booked.
        highest = {key: max(value, before.counters.get(key, 0)) for key, value in poll.counters.items()}
        self._ledger.count(
            model, {key: value - before.counters.get(key, 0) for key, value in highest.items()}
        )
        if firsts := poll.first_tokens:
            old = before.first_tokens
            counts = [max(0, now - (old.counts[at] if old else 0)) for at, now in enumerate(firsts.counts)]
            self._ledger.count_first_tokens(model, counts, max(0.0, firsts.sum - (old.sum if old else 0)))
        self._last[name] = replace(poll, counters=before.counters | highest)
