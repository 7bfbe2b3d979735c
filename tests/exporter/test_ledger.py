import json
import logging
import subprocess
import sys
import time

import pytest

from tests.support.server import parse_metrics
from tokometer_exporter.books import ModelFacts, Step
from tokometer_exporter.ledger import Ledger, Objectives
from tokometer_exporter.logline import log_request
from tokometer_exporter.metrics import Sources
from tokometer_exporter.prometheus import LedgerCollector
from tokometer_exporter.records import CacheUse, ModelStatus, Trace
from tokometer_exporter.stats import find_request, recent_requests, stats
from tokometer_exporter.summary import Summary
from tokometer_exporter.timings import timings
from tokometer_exporter.work import Refusal

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Clock:
    now = 42.0

    def __call__(self):
        return self.now


@pytest.fixture
def ledger(caplog):
    caplog.set_level(logging.INFO)
    ledger = Ledger([MODEL], ["alice"], Objectives(3.0, 0.25), Clock())
    ledger.books[MODEL].facts = ModelFacts(ctx=8192, total_pages=2048, page_size=16)
    ledger.books[MODEL].loaded = True
    return ledger


def metrics(ledger):
    return parse_metrics(LedgerCollector(Sources(ledger, "1")).render()[0].decode())


def book_example(ledger, **options):
    books, account = ledger.books[MODEL], ledger.open("chatcmpl-8f3a", MODEL, 99.5, **options)
    account.admit(100.0, cached_tokens=200)
    books.book_step(102.0, Step(2.0, prefill_tokens=800, sequences=1))
    account.prefill(102.0, 800)
    account.output(102.0, 1)
    for at, tokens in ((102.5, 3), (103.0, 2)):
        books.book_step(
            at, Step(0.5, 0, tokens, sequences=1, decoding_sequences=1, accepted_tokens=tokens - 1)
        )
        account.speculate(2, tokens - 1)
        account.output(at, tokens)
    ledger.clock.now = 103.0
    return ledger.close(account, 103.0, "stop")


def test_the_contracts_example_as_stats(ledger):
    book_example(ledger)
    expected = {
        "instance_id": ledger.instance_id,
        "uptime_s": 61,
        "model": {"id": MODEL, "ctx": 8192, "attn": "mha", "moe": False},
        "kv": {"used_pages": 0, "total_pages": 2048, "page_size": 16},
        "vram_bytes": 0,
        "gpus": [],
        "throughput": {"prefill_tps": 160.0, "decode_tps": 1.0},
        "requests": {
            **{
                "active": 0,
                "running": 0,
                "waiting": 0,
                "preparing": 0,
                "completed": 1,
                "aborted": 0,
                "failed": 0,
                "refused": 0,
            },
            **{
                "p95_ms": 3500,
                "ttft_mean_ms": 2500,
                "prompt_tokens_total": 1000,
                "cached_prompt_tokens_total": 200,
            },
            **{"completion_tokens_total": 6, "decode_tokens_total": 5, "queue_seconds_total": 0.5},
            **{
                "prefill_seconds_total": 2.0,
                "decode_seconds_total": 1.0,
                "late_prompt_tokens_total": 0,
                "prefill_tokens_total": 800,
            },
        },
        "engine": {
            "prefill_seconds_total": 2.0,
            "decode_seconds_total": 1.0,
            "image_seconds_total": 0.0,
            "encoded_images_total": 0,
        },
    }
    # As text, since 12 and 12.0 are equal in Python and not to a Go poller.
    assert json.dumps({key: stats(ledger)[key] for key in expected}) == json.dumps(expected)
    ledger.clock.now = 109.0
    assert stats(ledger)["throughput"] == {"prefill_tps": 0.0, "decode_tps": 0.0}


def test_the_contracts_example_as_a_line_and_timings(ledger, caplog):
    done = book_example(ledger)
    ledger.refuse(Refusal("chatcmpl-91c0", MODEL, None, 400, "context_length_exceeded", param="messages"))
    assert caplog.messages == [
        "Request done: prompt 1000 tokens (prefill 2.000 s, 400.00 tok/s), generated 6 tokens "
        "(decode 1.000 s, 5.00 tok/s), kv 1006/8192, cached 200, queue 0.500 s, finish stop, "
        f"id chatcmpl-8f3a, model {MODEL}",
        f"Request refused: 400 context_length_exceeded, id chatcmpl-91c0, model {MODEL}, param messages",
    ]
    assert timings(done.work) == {
        **{"cache_n": 200, "prompt_n": 800, "prompt_ms": 2000.0, "prompt_per_second": 400.0},
        **{"predicted_n": 6, "predicted_ms": 1000.0, "predicted_per_second": 5.0, "queue_ms": 500.0},
        **{"draft_n": 4, "draft_n_accepted": 3},
    }


def test_a_refusals_model_and_field_follow_its_key_and_replica(ledger, caplog):
    ledger.refuse(Refusal("a", MODEL, "alice", 400, "invalid_value", "r1", param="n"))
    ledger.refuse(Refusal("b", MODEL, None, 429, "queue_full"))
    assert caplog.messages == [
        f"Request refused: 400 invalid_value, id a, key alice, replica r1, model {MODEL}, param n",
        f"Request refused: 429 queue_full, id b, model {MODEL}",
    ]
    assert [record.fields.get("param") for record in caplog.records] == ["n", None]


def test_the_contracts_example_as_metrics(ledger):
    book_example(ledger, key="alice")
    expected = {
        **{"prompt_tokens_total": 1000, "cached_prompt_tokens_total": 200, "completion_tokens_total": 6},
        **{
            "decode_tokens_total": 5,
            "queue_seconds_total": 0.5,
            "prefill_seconds_total": 2,
            "decode_seconds_total": 1,
        },
        **{
            "engine_prefill_seconds_total": 2,
            "engine_decode_seconds_total": 1,
            "time_to_first_token_seconds_sum": 2.5,
        },
        **{"token_gap_seconds_count": 5, "token_gap_seconds_sum": 1, "request_duration_seconds_sum": 3.5},
    }
    found = metrics(ledger)
    assert {name: found[f"tokometer_{name}",] for name in expected} == expected
    assert found["tokometer_requests_total", "completed"] == found["tokometer_slo_requests_total", "met"] == 1
    assert found["tokometer_key_prompt_tokens_total", "alice"] == 1000
    assert [found["tokometer_time_to_first_token_seconds_bucket", le] for le in ("1.0", "2.5", "+Inf")] == [
        0,
        1,
        1,
    ]


def test_counters_exist_from_the_first_scrape(ledger):
    before = metrics(ledger)
    book_example(ledger, key="alice")
    assert before.keys() == metrics(ledger).keys()
    booked = {key: value for key, value in before.items() if not key[0].startswith("tokometer_cpu_")}
    assert {value for (name, *_), value in booked.items() if name.endswith("_total")} == {0}


def test_exemplars_carry_the_request_and_its_trace(ledger):
    book_example(ledger, trace_id="ab" * 16)
    page, content_type = LedgerCollector(Sources(ledger, "1")).render(
        "application/openmetrics-text; version=1.0.0"
    )
    [line] = [line for line in page.decode().splitlines() if "first_token" in line and 'le="2.5"' in line]
    assert f'# {{request_id="chatcmpl-8f3a",trace_id="{"ab" * 16}"}} 2.5 ' in line
    assert content_type.startswith("application/openmetrics-text")


def test_a_mixed_step_is_split_by_its_tokens(ledger):
    ledger.books[MODEL].book_step(
        50, Step(2.0, prefill_tokens=6, decode_tokens=2, sequences=3, decoding_sequences=2)
    )
    assert stats(ledger)["engine"] == {
        "prefill_seconds_total": 1.5,
        "decode_seconds_total": 0.5,
        "image_seconds_total": 0,
        "encoded_images_total": 0,
    }
    assert metrics(ledger)["tokometer_decode_stall_seconds_total",] == 3


def test_a_step_that_beats_a_peak_raises_its_ceiling(ledger):
    facts = ModelFacts(peak_bytes_per_second=100, peak_operations_per_second=100)
    ledger.publish(MODEL, ModelStatus(facts, ready=True, loaded=True))
    ledger.book_step(MODEL, 50, Step(2.0, prefill_tokens=9, bytes_read=20, operations=248))
    ledger.book_step(MODEL, 51, Step(1.0, decode_tokens=1, bytes_read=90, operations=5))
    found = metrics(ledger)
    names = ("peak_bytes", "peak_operations", "ceiling_bytes", "ceiling_operations")
    assert [found[f"tokometer_{name}_per_second",] for name in names] == [100, 100, 100, 124]


def test_a_request_that_leaves_the_queue_books_its_wait_and_no_rate(ledger, caplog):
    account = ledger.open("a", MODEL, 40.0)
    assert metrics(ledger)["tokometer_oldest_waiting_age_seconds",] == 2
    ledger.close(account, 42.0, "aborted")
    assert (
        "prompt 0 tokens (prefill 0.000 s, 0.00 tok/s), generated 0 tokens (decode 0.000 s, 0.00 tok/s)"
        in caplog.text
    )
    assert stats(ledger)["requests"]["queue_seconds_total"] == 2


def test_a_preempted_request_waits_while_its_clock_runs(ledger):
    account = ledger.open("a", MODEL, 0.0)
    account.admit(1.0)
    account.output(2.0, 1)
    account.wait_again(3.0)
    assert (ledger.books[MODEL].running, ledger.books[MODEL].waiting) == (0, 1)
    account.admit(8.0)
    account.output(9.0, 1)
    assert (account.work.queue_seconds, account.work.decode_seconds) == (1, 7)


def test_choices_that_wait_for_a_slot_are_shown_though_their_request_runs(ledger):
    many, single = ledger.open("a", MODEL, 0.0), ledger.open("b", MODEL, 0.0)
    assert stats(ledger)["sequences"] == {"running": 0, "waiting": 2}
    many.admit(1.0)
    many.count_choices(running=31, waiting=97)
    single.admit(1.0)
    view, found = stats(ledger), metrics(ledger)
    assert view["sequences"] == view["models"][MODEL]["sequences"] == {"running": 32, "waiting": 97}
    assert [found[f"tokometer_sequences_{state}",] for state in ("running", "waiting")] == [32, 97]
    assert [view["requests"][state] for state in ("active", "running", "waiting")] == [2, 2, 0]
    ledger.close(many, 2.0, "aborted")
    assert stats(ledger)["sequences"] == {"running": 1, "waiting": 0}


def test_gauges_are_summed_over_the_replicas_that_are_left(ledger):
    ledger.publish_preparing(MODEL, 3)
    ledger.open("a", MODEL, 0.0).count_choices(running=0, waiting=4)
    assert metrics(ledger)["tokometer_requests_preparing",] == 3
    replica = Summary.of(ledger.books[MODEL], 0.0)
    view = stats(Ledger([MODEL]), [replica, replica, replica.counters_only()])
    assert (view["requests"]["preparing"], view["requests"]["active"]) == (6, 2)
    assert view["sequences"] == {"running": 0, "waiting": 8}


@pytest.mark.parametrize(
    ("first_token", "gap", "finish", "verdicts"),
    [
        (3, 0.25, "stop", (1, 0)),
        (3.1, 0.1, "stop", (0, 1)),
        (1, 0.3, "length", (0, 1)),
        (1, 0.1, "failed", (0, 1)),
        (1, 0.1, "aborted", (0, 0)),
        (4, 0.1, "aborted", (0, 1)),
    ],
)
def test_goodput(ledger, first_token, gap, finish, verdicts):
    account = ledger.open("a", MODEL, 0.0)
    account.admit(0.0)
    account.output(first_token, 1)
    account.output(first_token + gap, 1)
    ledger.close(account, first_token + gap, finish)
    assert (
        tuple(metrics(ledger)["tokometer_slo_requests_total", result] for result in ("met", "missed"))
        == verdicts
    )


def test_recent_requests_page_by_cursor(ledger):
    for number in range(1, 601):
        ledger.refuse(Refusal(f"id{number}", MODEL, None, 400, "invalid_value"))

    def page(since, limit):
        found = recent_requests(ledger, since, limit)
        return [entry["id"] for entry in found["entries"]], found["next_cursor"]

    assert page(None, 2) == (["id599", "id600"], 600)
    assert page(0, 2) == page(9000, 2) == (["id89", "id90"], 90)
    assert page(599, 9) == (["id600"], 600)
    assert page(600, 9) == ([], 600)
    assert (find_request(ledger, "id88"), find_request(ledger, "id89")["code"]) == (None, "invalid_value")


def test_no_name_can_break_the_line(caplog):
    caplog.set_level(logging.INFO)
    ledger = Ledger(["a\nb"])
    ledger.close(ledger.open("id", "a\nb", 0), 1, "aborted")
    assert caplog.messages[0].endswith(r"model a\nb")


def test_the_exporter_imports_neither_torch_nor_the_server():
    code = "import sys, tokometer_exporter.prometheus, tokometer_exporter.stats; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tokometer_exporter.ledger" in modules
    assert not {"torch", "tokometer"} & set(modules)


def test_the_top_level_sums_the_models_and_only_a_hybrid_has_state_slots():
    ledger = Ledger([MODEL, "hybrid"], clock=Clock())
    hybrid = ledger.books["hybrid"]
    hybrid.facts = ModelFacts(ctx=99, attn="hybrid_linear", total_state_slots=8)
    hybrid.loaded, hybrid.used_state_slots = True, 2
    book_example(ledger)
    ledger.close(ledger.open("id", "hybrid", 100.0), 101.0, "aborted")

    view = stats(ledger)
    assert [each["requests"]["queue_seconds_total"] for each in (view, *view["models"].values())] == [
        1.5,
        0.5,
        1,
    ]
    assert [each["requests"]["p95_ms"] for each in (view, *view["models"].values())] == [3500, 3500, 1000]
    assert view["model"]["id"] == MODEL
    assert view["mamba"] == view["models"]["hybrid"]["mamba"] == {"used_slots": 2, "total_slots": 8}
    assert "mamba" not in view["models"][MODEL]
    assert metrics(ledger)["tokometer_state_slots_usage_ratio",] == 0.25


def test_each_sink_gets_each_request_once_and_one_that_fails_harms_nothing(caplog):
    caplog.set_level(logging.INFO)
    taken = []
    ledger = Ledger([MODEL], clock=Clock(), sinks=[lambda _: 1 / 0, taken.append, log_request])
    done, refusal = book_example(ledger), Refusal("id", MODEL, None, 400, "invalid_value")
    ledger.refuse(refusal)
    assert taken == [done, refusal] == [entry.request for entry in ledger.entries]
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "A sink failed on request chatcmpl-8f3a",
        "Request done",
        "A sink failed on request id",
        "Request refused",
    ]


def test_a_ledger_without_sinks_logs_nothing(caplog):
    caplog.set_level(logging.INFO)
    ledger = Ledger([MODEL], clock=Clock(), sinks=[])
    book_example(ledger)
    assert (caplog.messages, stats(ledger)["requests"]["completed"]) == ([], 1)


def test_a_record_has_unix_times_and_its_trace(ledger, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000.0)
    trace = Trace("ab" * 16, "cd" * 8, sampled=False)
    account = ledger.open("a", MODEL, 30.0, trace=trace)
    done = ledger.close(account, 40.0, "aborted")  # two seconds ago, by the ledger's clock
    assert (done.arrived_at, done.ended_at, done.trace) == (1_799_999_988, 1_799_999_998, trace)
    assert book_example(ledger, trace_id="ef" * 16).trace == Trace("ef" * 16)


@pytest.mark.parametrize(
    ("header", "trace"),
    [
        (f"00-{'ab' * 16}-{'cd' * 8}-01", Trace("ab" * 16, "cd" * 8, sampled=True)),
        (f"00-{'ab' * 16}-{'cd' * 8}-02", Trace("ab" * 16, "cd" * 8, sampled=False)),
        (f"00-{'ab' * 16}-{'00' * 8}-01", Trace("ab" * 16, None)),
        (f"00-{'00' * 16}-{'cd' * 8}-01", None),
        ('"}\n', None),
        ("", None),
    ],
)
def test_a_traceparent_header(header, trace):
    assert Trace.from_traceparent(header) == trace


def test_a_model_that_is_unloaded_has_empty_caches_and_keeps_its_counters():
    ledger, facts = Ledger([MODEL]), ModelFacts(ctx=64, total_pages=4, page_size=16)
    ledger.publish(MODEL, ModelStatus(facts, ready=True, loaded=True))
    ledger.book_load(MODEL)
    ledger.publish_cache_use(MODEL, CacheUse(used_pages=2, cached_pages=1))
    names = ("kv_cache_usage_ratio", "prefix_cache_usage_ratio", "model_loaded", "model_loads_total")
    assert [metrics(ledger)[f"tokometer_{name}",] for name in names] == [0.5, 0.25, 1, 1]
    ledger.publish(MODEL, ModelStatus(facts, ready=True))
    assert [metrics(ledger)[f"tokometer_{name}",] for name in names] == [0, 0, 0, 1]
