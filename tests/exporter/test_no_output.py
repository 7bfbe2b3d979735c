"""Requests whose sequences end without a token: embeddings and rerankings."""

from dataclasses import replace

import pytest

from tests.support.causes import named
from tests.support.history import entries_of, past, report_of
from tokometer_exporter.commands.report_text import as_table
from tokometer_exporter.engines.tokometer import observation_of
from tokometer_exporter.explanation import explain
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.logline import request_fields
from tokometer_exporter.records import PlainSteps, Step
from tokometer_exporter.stats import stats
from tokometer_exporter.trace_spans import attributes_of, name_of, phases_of

WINDOW = 256
INPUT_TOKENS = 10


@pytest.fixture
def ledger():
    return Ledger(["m"], clock=lambda: 0.0, sinks=[])


def opened(ledger, at=0):
    account = ledger.open("embd-1", "m", at)
    account.expect_no_output()
    return account


def compute_window(ledger, account, start):
    """One step of four seconds."""
    step = Step(4, prefill_tokens=WINDOW * INPUT_TOKENS, sequences=WINDOW, depth=5)
    for _ in range(WINDOW):
        account.admit(start)
    for _ in range(WINDOW):
        account.join_step(step, INPUT_TOKENS, decoding=False)
    ledger.book_step("m", start + 4, step)
    for _ in range(WINDOW):
        account.prefill(start + 4, INPUT_TOKENS, depth=0)


def embed(ledger, at=0):
    """It waits for a second before each of two windows, and ends half a second after the last."""
    account = opened(ledger, at)
    account.count_choices(running=0, waiting=2 * WINDOW)
    compute_window(ledger, account, at + 1)
    account.wait_again(at + 5, preempted=False)
    compute_window(ledger, account, at + 6)
    return ledger.close(account, at + 10.5, "stop")


def test_it_is_prefill_from_its_admission_to_its_end(ledger):
    done = embed(ledger)
    assert named(done) == {"waiting": 2, "own_prefill": 8.5}
    assert (done.work.queue_seconds, done.work.prefill_seconds) == (1, 9.5)
    assert (done.work.prefill_tokens, done.work.late_prompt_tokens) == (5120, 0)
    assert (done.sequences, done.depth) == (512, INPUT_TOKENS)
    assert sum(ledger.books["m"].prefill_depths.seconds) == 9.5
    assert explain(done).endswith(" It read 5,120 tokens.")


def test_a_step_counts_once_however_many_of_its_sequences_it_holds(ledger):
    assert embed(ledger).plain_steps["prefill"] == PlainSteps(steps=2, rows=5120, depth=5 * 5120, seconds=8)


def test_it_has_no_first_token_and_no_output_length(ledger):
    embed(ledger)
    histograms = ledger.books["m"].histograms
    assert (sum(histograms.output_length.counts), sum(histograms.time_to_first_token.counts)) == (0, 0)
    assert (histograms.prompt_length.sum, histograms.prefill.sum, histograms.duration.sum) == (
        5120,
        9.5,
        10.5,
    )
    requests = stats(ledger)["requests"]
    assert (requests["completed"], requests["ttft_mean_ms"], requests["p95_ms"]) == (1, 0, 10500)


@pytest.mark.parametrize("finish", ["stop", "aborted", "failed"])
def test_no_objective_judges_it(ledger, finish):
    account = opened(ledger)
    compute_window(ledger, account, 60)
    ledger.close(account, 64, finish)
    assert (ledger.books["m"].slo_met, ledger.books["m"].slo_missed) == (0, 0)


def test_a_preemption_and_a_step_that_never_ends_have_their_causes(ledger):
    account = opened(ledger)
    compute_window(ledger, account, 0)
    account.wait_again(4)
    compute_window(ledger, account, 6)
    compute_window(ledger, account, 10)
    done = ledger.close(account, 17, "failed")
    assert named(done) == {"own_prefill": 8, "preempted": 6, "unfinished_step": 3}
    assert done.work.prefill_seconds == 14


def test_its_span_has_its_operation_and_no_output(ledger):
    done = embed(ledger)
    names = [name_of(replace(done, id=each)) for each in ("embd-1", "rerank-1")]
    assert names == ["embeddings m", "rerank m"]
    assert phases_of(done) == {"queue": (0, 1), "prefill": (1, 10.5)}
    assert (
        not {"gen_ai.usage.output_tokens", "gen_ai.latency.time_to_first_token"} & attributes_of(done).keys()
    )


def test_the_history_and_a_watcher_know_it_for_what_it_is(tmp_path):
    path = tmp_path / "history.db"
    with past(path) as server:
        done = embed(server.ledger, server.now)
    [entry] = entries_of(path)
    assert (entry["expects_output"], entry["time_to_first_token_seconds"]) == (False, None)
    [row] = report_of(path)["rows"]
    assert (row["requests"], row["objectives_met"], row["mean_ttft_seconds"]) == (1, None, None)
    assert "estimate" not in as_table(report_of(path))
    assert not observation_of(request_fields(done)).expects_output
    assert observation_of(request_fields(replace(done, expects_output=True))).expects_output
