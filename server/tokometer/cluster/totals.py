"""Sums the replicas' figures, and gives each forwarded request one outcome."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from tokometer_exporter.books import RECENT_REQUESTS
from tokometer_exporter.clients import Client
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import Done, Finish, Trace, Work
from tokometer_exporter.stats import figures, stats
from tokometer_exporter.summary import Summary

from ..serving.supervisor import describe
from .messages import Cursors, Snapshot

log = logging.getLogger("tokometer.cluster")

REPORT_SECONDS = 10  # how long a replica may take to report a request whose client has left


@dataclass(eq=False)
class Forwarded:
    """A generation request on its way through a replica."""

    id: str
    model: str
    arrival: float
    key: str | None = None
    trace: Trace | None = None
    replica: str | None = None  # once one has taken it
    client: Client = field(default_factory=Client)


def announce(joined: Snapshot) -> None:
    log.info("Replica %s has joined, with metrics at http://%s/metrics", joined.replica, joined.address)
    for summary in joined.summaries:
        if summary.loaded:
            log.info("%s", describe(summary.model, summary.facts))


class ClusterTotals:
    """Each replica's last snapshot, beside the entry point's own ledger.

    That ledger lists every finished request, and so feeds the sinks. It counts only what no replica could.
    Snapshots may come late, twice or out of order, and replicas may go: no sum falls, and no request is
    listed twice.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._snapshots: dict[str, Snapshot] = {}  # of replicas that have gone too, so that no sum falls
        self._cursors: Cursors = {}
        self._live: list[str] = []
        self._abandoned: dict[Forwarded, float] = {}  # when each one's client left
        self._ended: deque[str] = deque(maxlen=RECENT_REQUESTS)  # the ids of the last requests listed

    @property
    def live(self) -> list[Snapshot]:
        return [self._snapshots[name] for name in self._live]

    @property
    def cursors(self) -> Cursors:
        return {name: self._cursors.get(name, 0) for name in self._live}

    def take(self, snapshot: Snapshot) -> None:
        name = snapshot.replica
        if name not in self._snapshots or snapshot.serial > self._snapshots[name].serial:
            self._snapshots[name] = replace(snapshot, entries=[])
        for entry in snapshot.entries:
            if entry.cursor > self._cursors.get(name, 0):
                self._cursors[name] = entry.cursor
                if entry.request.id not in self._ended:
                    self._ended.append(entry.request.id)
                    self.ledger.enter(replace(entry.request, replica=name))
        if snapshot.entries:
            ended = {entry.request.id for entry in snapshot.entries}
            self._abandoned = {
                request: at for request, at in self._abandoned.items() if request.id not in ended
            }

    def roll_call(self, snapshots: Iterable[Snapshot]) -> None:
        """These replicas, and no others, are in service."""
        answered = {snapshot.replica: snapshot for snapshot in snapshots}
        for name, snapshot in answered.items():
            self.take(snapshot)
            if name not in self._live:
                announce(snapshot)
        for name in set(self._live) - set(answered):
            log.warning("Replica %s has left", name)
        self._live = sorted(answered)
        running = {request_id for snapshot in self.live for request_id in snapshot.in_flight}
        for request, since in list(self._abandoned.items()):
            if self.ledger.clock() - since > REPORT_SECONDS and request.id not in running:
                self.settle(request, "aborted")

    def abandon(self, request: Forwarded) -> None:
        """The client has left. Its replica reports the request, unless it never got it or goes first."""
        if request.id not in self._ended:
            self._abandoned[request] = self.ledger.clock()

    def settle_abandoned(self) -> None:
        for request in list(self._abandoned):
            self.settle(request, "aborted")

    def settle(self, request: Forwarded, finish: Finish) -> None:
        """End a request that its replica cannot. Its line shows the work that the sums already hold."""
        self._abandoned.pop(request, None)
        if request.id in self._ended:
            return
        self._ended.append(request.id)
        seconds = self.ledger.clock() - request.arrival
        known = self._last_seen(request)
        causes = dict(known.causes)
        causes["waiting"] = causes.get("waiting", 0.0) + max(0.0, seconds - known.seconds)  # for the replica
        done = replace(
            known,
            finish=finish,
            seconds=max(seconds, known.seconds),
            causes=causes,
            replica=request.replica,
            ended_at=time.time(),
        )
        self.ledger.settle(done)

    def in_flight(self) -> list[Done]:
        return [
            replace(request, replica=snapshot.replica)
            for snapshot in self.live
            for request in snapshot.in_flight.values()
        ]

    def summaries(self) -> list[Summary]:
        return [
            summary if name in self._live else summary.counters_only()
            for name, snapshot in self._snapshots.items()
            for summary in snapshot.summaries
        ]

    def stats(self) -> dict[str, Any]:
        view = stats(self.ledger, self.summaries())
        view["requests"]["refused"] += sum(each.refused_without_model for each in self._snapshots.values())
        view["replicas"] = {
            each.replica: figures(
                each.summaries, [d for d in self.ledger.recent if d.replica == each.replica]
            )
            for each in self.live
        }
        return view

    def _last_seen(self, request: Forwarded) -> Done:
        """The request as its replica last told of it, or with no work if it never did."""
        ctx = 0
        if snapshot := self._snapshots.get(request.replica or ""):
            if request.id in snapshot.in_flight:
                return snapshot.in_flight[request.id]
            ctx = next(summary.facts.ctx for summary in snapshot.summaries if summary.model == request.model)
        return Done(
            request.id,
            request.model,
            request.key,
            "aborted",
            Work(),
            ctx=ctx,
            seconds=0.0,
            time_to_first_token=None,
            trace=request.trace,
            client=request.client,
        )
