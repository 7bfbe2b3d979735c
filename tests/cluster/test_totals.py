"""The entry point's books, in the orders of events that real replicas seldom give."""

import pytest

from tokometer.cluster.messages import Snapshot
from tokometer.cluster.totals import REPORT_SECONDS, ClusterTotals, Forwarded
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.summary import Summary


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def totals():
    return ClusterTotals(Ledger(["m"], clock=Clock()))


@pytest.fixture
def replica():
    """The ledger of a replica that is decoding the request "a"."""
    ledger = Ledger(["m"], clock=Clock())
    account = ledger.open("a", "m", 0)
    account.admit(0)
    account.output(0, 3)
    return ledger


def snapshot(ledger, serial):
    in_flight = {request.id: request for request in ledger.in_flight()}
    summaries = [Summary.of(ledger.books["m"], 0)]
    return Snapshot("r", serial, "127.0.0.1:1", True, summaries, 0, list(ledger.entries), in_flight)


def lines(totals):
    return [(done.id, done.finish, done.work.completion_tokens) for _, _, done in totals.ledger.entries]


def test_a_late_or_repeated_snapshot_changes_nothing(totals, replica):
    early = snapshot(replica, 0)
    replica.close(*replica.accounts, 1, "stop")
    totals.roll_call([snapshot(replica, 1)])
    before = totals.stats()
    for late in (early, snapshot(replica, 1)):
        totals.take(late)
    assert (totals.stats(), lines(totals)) == (before, [("a", "stop", 3)])


def test_an_abandoned_request_is_settled_only_once_its_replica_has_gone(totals, replica):
    totals.abandon(Forwarded("a", "m", 0, replica="r"))
    totals.ledger.clock.now = 2 * REPORT_SECONDS
    totals.roll_call([snapshot(replica, 0)])
    assert (totals.stats()["requests"]["running"], lines(totals)) == (1, [])

    totals.roll_call([])
    requests = totals.stats()["requests"]
    assert (requests["running"], requests["aborted"], requests["completion_tokens_total"]) == (0, 1, 3)
    assert lines(totals) == [("a", "aborted", 3)]


def test_an_abandoned_request_that_its_replica_reports_is_booked_once(totals, replica):
    totals.abandon(Forwarded("a", "m", 0, replica="r"))
    replica.close(*replica.accounts, 1, "aborted")
    totals.roll_call([snapshot(replica, 0)])
    totals.settle_abandoned()
    assert (totals.stats()["requests"]["aborted"], lines(totals)) == (1, [("a", "aborted", 3)])
