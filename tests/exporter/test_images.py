"""The encoding of images is prefill time, with two causes of its own."""

import pytest

from tests.support.causes import named
from tests.support.history import entries_of, past, report_of
from tests.support.server import parse_metrics
from tokometer_exporter.explanation import explain
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.metrics import Sources
from tokometer_exporter.prometheus import LedgerCollector
from tokometer_exporter.records import Step
from tokometer_exporter.stats import stats
from tokometer_exporter.trace_spans import attributes_of


@pytest.fixture
def ledger():
    return Ledger(["m"], ["ann"], clock=lambda: 10.0, sinks=[])


def admitted(ledger, request_id, at=0, **options):
    account = ledger.open(request_id, "m", at, **options)
    account.admit(at)
    return account


def encode(ledger, account, at, seconds=1, finishes=False):
    step = Step(seconds, encoding=True, encoded_images=int(finishes))
    ledger.book_step("m", at, step)
    account.encode_image(at, step)


def prefill(ledger, account, at):
    """A step of one second, which gives the first token."""
    step = Step(1, prefill_tokens=100, sequences=1)
    ledger.book_step("m", at, step)
    account.join_step(step, 100, decoding=False)
    account.prefill(at, 100)
    account.output(at, 1)


def decode(ledger, account, at):
    step = Step(0.5, decode_tokens=1, sequences=1, decoding_sequences=1)
    ledger.book_step("m", at, step)
    account.join_step(step, 1, decoding=True)
    account.output(at, 1)


def test_a_slice_is_one_requests_own_and_holds_up_the_others_that_run(ledger):
    stream = admitted(ledger, "stream")
    prefill(ledger, stream, 1)
    first = admitted(ledger, "first", 1, key="ann")
    second = admitted(ledger, "second", 1)
    queued = ledger.open("queued", "m", 1)
    encode(ledger, first, 2)
    decode(ledger, stream, 2.5)
    encode(ledger, first, 3.5, finishes=True)
    prefill(ledger, first, 4.5)
    done = ledger.close(first, 4.5, "length")
    encode(ledger, second, 7.5, seconds=3, finishes=True)
    decode(ledger, stream, 8)

    assert named(done) == {"own_images": 2, "others_decode": 0.5, "own_prefill": 1}
    assert (done.work.prefill_seconds, done.time_to_first_token) == (3.5, 3.5)
    assert done.plain_steps["prefill"].seconds == 1
    assert ledger.keys["ann"].engine_seconds == 3
    assert explain(done).startswith("It took 3.5 s: 2.0 s (57%) encoding its own images")
    assert attributes_of(done)["tokometer.cause.own_images"] == 2

    streamed = ledger.close(stream, 8, "stop")
    assert named(streamed) == {"own_prefill": 1, "others_images": 5, "others_prefill": 1, "own_decode": 1}
    assert streamed.mean_batch == 1
    assert "5.0 s (62%) held up by other requests' images" in explain(streamed)
    assert named(ledger.close(second, 8, "aborted")) == {
        "others_images": 2,
        "others_decode": 1,
        "others_prefill": 1,
        "own_images": 3,
    }
    assert named(ledger.close(queued, 8, "aborted")) == {"waiting": 7}
    books = ledger.books["m"]
    assert books.causes["own_images"] == books.engine.image_seconds == 5
    assert sum(books.prefill_depths.seconds) == books.work.prefill_seconds


def test_a_slice_is_booked_at_once_and_is_no_batch(ledger):
    account = admitted(ledger, "a", 7)
    encode(ledger, account, 8)
    encode(ledger, account, 9, finishes=True)

    now = stats(ledger)
    assert now["engine"] == {
        "prefill_seconds_total": 2,
        "decode_seconds_total": 0,
        "image_seconds_total": 2,
        "encoded_images_total": 1,
    }
    assert now["requests"]["prefill_seconds_total"] == 2
    metrics = parse_metrics(LedgerCollector(Sources(ledger, "1")).render()[0].decode())
    expected = {
        "engine_image_seconds_total": 2,
        "encoded_images_total": 1,
        "batch_sequences_count": 0,
        "engine_last_step_age_seconds": 1,
    }
    assert {name: metrics[f"tokometer_{name}",] for name in expected} == expected


def test_a_replica_that_has_gone_keeps_its_images_in_the_sum(ledger):
    encode(ledger, admitted(ledger, "a"), 1, finishes=True)
    [summary] = ledger.summaries()
    engine = stats(ledger, [summary.counters_only()])["engine"]
    assert (engine["image_seconds_total"], engine["encoded_images_total"]) == (2, 2)


def test_an_image_that_is_encoded_again_after_the_first_output_adds_no_prefill_seconds(ledger):
    account = admitted(ledger, "a")
    encode(ledger, account, 1, finishes=True)
    prefill(ledger, account, 2)
    account.wait_again(2)
    account.admit(5)
    encode(ledger, account, 6, finishes=True)
    decode(ledger, account, 6.5)
    done = ledger.close(account, 6.5, "stop")
    assert named(done) == {"own_images": 2, "own_prefill": 1, "preempted": 3.5}
    assert (done.work.prefill_seconds, done.work.decode_seconds) == (2, 4.5)


def test_the_history_keeps_the_causes_and_fits_fewer_users_who_send_images(tmp_path):
    users = {}
    for seconds in (0, 2):
        path = tmp_path / f"{seconds}.db"
        with past(path) as server:
            for number in range(5):
                account = admitted(server.ledger, f"r{number}", server.now)
                server.now += seconds
                encode(server.ledger, account, server.now, seconds, finishes=True)
                server.ledger.close(account, server.now, "stop")
                server.serve(output=50)
        report = report_of(path)
        users[seconds] = report["capacity"][0]["users"]
    assert entries_of(path, order="oldest")[0]["causes"]["own_images"] == 2
    assert report["rows"][0]["main_cause"] == "own_images"
    assert 0 < users[2] < users[0]
