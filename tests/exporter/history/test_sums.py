"""The history against the counters, over restarts, shared files and retention."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest

from tests.support.history import Past, entries_of, past, report_of, select
from tests.support.server import wait_for
from tokometer_exporter.history.database import reading
from tokometer_exporter.history.recorder import History
from tokometer_exporter.history.retention import DAY, HOUR, SAMPLE_LIFETIMES, Retention
from tokometer_exporter.history.series import SeriesQuery, series
from tokometer_exporter.logline import timed_fields

SUMMED = ("prompt_tokens", "completion_tokens", "decode_tokens", "prefill_seconds", "decode_seconds")
SMALL = Retention(nbytes=1_000_000)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "history.db"


def sums(path, table, condition="TRUE"):
    [row] = select(path, f"SELECT {', '.join(f'total({n})' for n in SUMMED)} FROM {table} WHERE {condition}")
    return pytest.approx(dict(zip(SUMMED, row, strict=True)))


@pytest.mark.parametrize("seed", range(10))
def test_the_history_sums_to_the_counters_across_restarts(path, seed):
    draw = random.Random(seed)
    work, outcomes, causes = Counter(), Counter(), Counter()
    now = time.time() - HOUR
    for _ in range(3):
        with past(path, now=now, models=("m", "n"), threads=draw.randint(1, 2)) as server:
            for _ in range(draw.randrange(40)):
                model = draw.choice("mn")
                finish = draw.choice(["stop", "length", "aborted", "failed"])
                sizes = draw.randint(1, 900), draw.randint(1, 20), draw.randint(1, 4)
                server.serve(*sizes, model=model, finish=finish)
                draw.choice([server.save, server.sample, server.refuse, lambda: None])()
        now = server.now + 5
        for books in server.ledger.books.values():
            work.update(asdict(books.work))
            outcomes.update(books.outcomes)
            causes.update(books.causes)

    counters = {name: work[name] for name in SUMMED}
    assert sums(path, "requests") == counters
    assert sums(path, "totals") == counters
    for width in SAMPLE_LIFETIMES:
        assert sums(path, "samples", f"width = {width}") == counters
    assert dict(select(path, "SELECT outcome, sum(requests) FROM totals GROUP BY outcome")) == outcomes
    for cause, seconds in causes.items():
        assert select(path, f"SELECT total(cause_{cause}) FROM totals") == [(pytest.approx(seconds),)]
    for by in ("day", "setup", "depth", "client"):
        rows = report_of(path, by=by)["rows"]
        assert sum(row["completion_tokens"] for row in rows) == work["completion_tokens"]
    assert len(select(path, "SELECT DISTINCT instance_id FROM servers")) == 3


def test_an_entry_comes_back_as_it_was_listed(path):
    with past(path, keys=["ann"]) as server:
        server.serve(streams=2, key="ann", trace_id="ab" * 16)
        server.refuse(param="messages[0]", replica="r1")
    listed = [timed_fields(entry.request) for entry in server.ledger.entries]
    assert entries_of(path, order="oldest") == listed


def test_two_servers_share_a_file_from_its_first_moment(path):
    requests = Past(path).serve(streams=300)

    def serve(_):
        history = History(path)
        for request in requests:
            history(request)
            time.sleep(0.002)
        return history

    with ThreadPoolExecutor(2) as pool:
        histories = list(pool.map(serve, range(2)))
    wait_for(lambda: path.exists() and select(path, "SELECT sum(requests) FROM totals") == [(600,)])
    for history in histories:
        history.close()
        assert (history.up, history.dropped_requests) == (True, 0)
    assert select(path, "SELECT count(*) FROM requests") == [(600,)]


def test_old_requests_leave_their_daily_totals(path):
    with past(path, now=time.time() - 40 * DAY) as server:
        server.serve(streams=6000, prompt=1, output=2)
        server.now += 39 * DAY
        [young] = server.serve()
    before = report_of(path)["rows"]
    assert [row["requests"] for row in before] == [6000, 1]

    with past(path, retention=Retention(days=30)):
        pass
    assert [entry["id"] for entry in entries_of(path)] == [young.id]
    assert report_of(path)["rows"] == before


def test_the_file_keeps_to_its_size_and_shrinks_to_a_lower_one(path):
    with past(path) as server:
        last = server.serve(streams=9000, prompt=1, output=2)[-1]
    assert path.stat().st_size > SMALL.nbytes

    with past(path, retention=SMALL):
        pass
    assert SMALL.nbytes / 2 < path.stat().st_size <= SMALL.nbytes
    assert entries_of(path, limit=1)[0]["id"] == last.id
    assert report_of(path)["rows"][0]["requests"] == 9000


def test_the_oldest_totals_go_before_the_newest_requests(path):
    with past(
        path, now=time.time() - 3000 * DAY, retention=Retention(days=9999, nbytes=SMALL.nbytes)
    ) as server:
        for _ in range(2999):
            server.serve(output=5)
            server.sample()
            server.now += DAY
    days = report_of(path)["rows"]
    assert path.stat().st_size <= SMALL.nbytes
    assert len(entries_of(path)) == 1000
    assert 100 < len(days) < 2999


def test_the_charts_seconds_go_before_any_totals(path):
    with past(path, now=time.time() - 30 * DAY, retention=Retention(nbytes=300_000)) as server:
        for _ in range(30):
            server.serve()
            server.now += DAY - 240
        server.ledger.open("waits", "m", server.now)
        for _ in range(7000):
            server.now += 1
            server.sample()
    assert 1000 < select(path, "SELECT count(*) FROM samples WHERE width = 1")[0][0] < 7000
    assert len(entries_of(path)) == sum(row["requests"] for row in report_of(path)["rows"]) == 30


def test_a_clock_that_jumps_ahead_deletes_nothing(path, monkeypatch):
    with past(path) as server:
        server.serve()
        monkeypatch.setattr(time, "time", lambda: server.now + 365 * DAY)
    assert len(entries_of(path)) == 1


def test_a_flood_of_refusals_pushes_out_nothing_else(path):
    with past(path, retention=SMALL) as server:
        server.serve(streams=9000, prompt=1, output=2)
        server.save()
        kept = select(path, "SELECT id FROM requests")
        assert len(kept) < 9000  # so the file is full
        for flood in (1, 30, 12_000):
            for _ in range(flood):
                server.refuse()
            server.save()
        assert select(path, "SELECT id FROM requests WHERE outcome != 'refused' ORDER BY id") == sorted(kept)
    assert len(entries_of(path, outcome="refused")) == SMALL.refusals
    assert sum(row["refused"] for row in report_of(path)["rows"]) == 12_031
    assert path.stat().st_size <= SMALL.nbytes


@pytest.mark.parametrize(("last", "step"), [(120, 1), (HOUR, 10), (DAY, 300), (30 * DAY, 2 * HOUR)])
def test_every_range_shows_the_speeds_and_the_restart(path, last, step):
    start = time.time() - 100
    for now in (start, start + 50):
        with past(path, now=now, models=("m", "n")) as server:
            server.serve(prompt=500, output=11, streams=2, token_seconds=0.001, step_seconds=0.05)
            server.sample()
            server.serve(step_seconds=1, model="n")
    with reading(path) as connection:
        found = series(connection, SeriesQuery(model="m", last=last), Retention(), start + 100)
    assert (found["step"], found["models"]) == (step, ["m", "n"])
    assert found["kept_since"] == pytest.approx(start, abs=0.001)
    assert [each["started_at"] for each in found["servers"]] == [start, start + 50]
    assert found["points"]
    for point in found["points"]:
        speeds = [point[f"{name}_tps"] for name in ("prefill", "decode", "machine_prefill", "machine_decode")]
        assert speeds == pytest.approx([500, 20, 1000, 40], rel=1e-4)
