"""`watch URL`, on the engines that need no real one to be polled."""

import json

import pytest
from click.testing import CliRunner

from tests.support.checkpoints import SMOL
from tests.support.other_engines import FastFlowLm, FreeToken, listing
from tests.support.server import parse_done, serving, wait_for
from tests.support.watching import Answer, StandIn, Watcher, watching
from tokometer_exporter.commands.main import main
from tokometer_exporter.engines.freetoken import observations_of
from tokometer_exporter.engines.llama_cpp import Decode


def run(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("new", [False, True], ids=["old", "new"])
def test_freetoken_through_a_restart(new):
    with FreeToken(new) as engine:
        engine.generate()  # before the watch
        with watching(engine.url) as watcher:
            engine.generate()
            engine.generate(streamed=False)
            watcher.reaches(completed=2)
            watcher.entries(2)
            engine.stop()
            watcher.sees_engine(up=False)
            engine.reset()
            for error in (None, None, None, "out of memory"):  # more than it had counted before
                engine.generate(error=error)
            engine.active = 3
            engine.start()

            streams = 6 if new else 4
            speeds = {"decode_tokens_total": 10 * streams, "decode_seconds_total": 0.25 * streams}
            found = watcher.reaches(completed=5, active=3, prompt_tokens_total=600, **speeds)
            prefill = [found.get(f"{name}_total") for name in ("prefill_tokens", "prefill_seconds")]
            assert prefill == ([240, 3.0] if new else [None, None])
            assert ("cached_prompt_tokens_total" in found, "running" in found) == (new, False)
            assert [entry.get("decode_tps") for entry in watcher.entries(6)] == [40, None, 40, 40, 40, None]
            assert (
                "generated 11 tokens (decode 0.250 s, 40.00 tok/s), kv 111/32768, cached -,"
                in watcher.line("done")
            )
            metrics = watcher.metrics()
            assert metrics["tokometer_kv_cache_usage_ratio",] == 0.25
            assert not [name for name, *_ in metrics if "queue" in name or "token_gap_s" in name]
            assert run("stats", watcher.url, "--interval", 0.05).splitlines()[3].split()[2:] == [
                *("80.0" if new else "-", "40.0", *"------", "25%", "5", "-")
            ]


def test_freetokens_rows_of_a_hang_up_and_of_a_reply_that_was_held_back():
    rows = [
        {"duration_ms": 900, "ttft_ms": 500, "prompt_tokens": 0, "completion_tokens": 0},
        {"duration_ms": 900, "ttft_ms": 898, "prompt_tokens": 100, "completion_tokens": 300},
    ]
    assert [(each.finish, each.figures.told()) for each in observations_of(rows)] == [
        ("aborted", {}),
        (None, {"prompt_tokens": 100, "completion_tokens": 300}),
    ]


def test_what_came_before_the_watch_is_left_out_though_the_first_poll_fails():
    with FreeToken(new=True) as engine:
        engine.generate()
        healthy = engine.routes["/health"]
        engine.routes["/health"] = {"status": "error"}
        with watching(engine.url) as watcher:
            engine.routes["/health"] = healthy
            watcher.sees_engine(up=True)
            engine.generate()
            watcher.entries(1)
            watcher.reaches(completed=1)


def vllm_page(requests, started):
    """Two data-parallel engines have each served so many requests, and have one more under way."""
    each = {
        "prompt_tokens_total": 100 * (requests + 1),
        "generation_tokens_total": 11 * requests + 5,
        "generation_tokens_created": started,
        "request_prefill_kv_computed_tokens_sum": 40 * requests,
        "request_prefill_time_seconds_sum": 0.5 * requests,
        "request_generation_tokens_sum": 11 * requests,
        "request_generation_tokens_count": requests,
        "request_decode_time_seconds_sum": 0.25 * requests,
        "time_to_first_token_seconds_sum": 0.6 * requests,
        "num_requests_running": 1,
        "kv_cache_usage_perc": 0.5,
        "num_requests_waiting": "NaN",
    }
    lines = [
        f'vllm:{name}{{engine="{e}",model_name="m"}} {value}' for name, value in each.items() for e in "01"
    ]
    buckets = {"0.5": 0, "0.75": 2 * requests, "+Inf": 2 * requests}
    lines += [
        f'vllm:time_to_first_token_seconds_bucket{{le="{le}",model_name="m"}} {n}'
        for le, n in buckets.items()
    ]
    lines.append(f'vllm:request_success_total{{finished_reason="stop",model_name="m"}} {2 * requests}')
    return Answer("\n".join(lines).encode(), content_type="text/plain")


def test_vllm_from_before_its_start_through_an_outage_and_into_the_report():
    engine = StandIn(
        {"/health": {}, "/v1/models": listing("m", owner="vllm"), "/metrics": vllm_page(2, 1000)}
    )
    with watching(engine.url) as watcher:
        assert watcher.metrics()["tokometer_engine_up",] == 0
        assert watcher.http.get("/health").json() == {
            "status": "unavailable",
            "reason": "it refuses connections",
        }
        with engine:
            watcher.reaches(completed=4, running=2)
        watcher.sees_engine(up=False)
        assert "running" not in watcher.stats()["requests"]
        engine.routes["/metrics"] = Answer(b"<html>")
        with engine:
            watcher.line("not in Prometheus's format")
            engine.routes["/metrics"] = vllm_page(3, 2000)
            found = watcher.reaches(completed=10, decode_tokens_total=100, prefill_tokens_total=400)
            assert (found["completion_tokens_total"], "waiting" in found) == (130, False)
            metrics = watcher.metrics()
            assert [metrics["tokometer_time_to_first_token_seconds_bucket", le] for le in ("0.5", "1.0")] == [
                0,
                10,
            ]
            assert metrics["tokometer_kv_cache_usage_ratio",] == 0.5

            def report():
                return json.loads(run("report", watcher.url, "--json"))["rows"]

            wait_for(lambda: sum(row["requests"] for row in report()) == 10)
            wanted = {
                "prefill_tps": 80,
                "decode_tps": 40,
                "mean_ttft_seconds": 0.6,
                "cached_prompt_tokens": None,
            }
            assert wanted.items() <= report()[-1].items()


def test_llama_cpps_decode_counts_only_tokens_whose_requests_were_seen():
    def slot(task, decoded, running=False, left=False):
        progress = {"n_decoded": decoded, "has_next_token": running or left}
        return {"id_task": task, "is_processing": running, "next_token": [progress]}

    decode = Decode("instance")
    decode.follow([slot(1, 11), slot(2, 3, running=True)], 11, 1.0)
    decode.follow([slot(1, 11), slot(2, 7, left=True)], 11, 1.0)
    decode.follow([slot(5, 4), slot(2, 7, left=True)], 21, 2.0)  # others came and went in that slot
    assert (decode.tokens, decode.seconds) == (10, 1.0)
    decode.follow([slot(6, 5), slot(7, 5)], 31, 2.5)
    assert (decode.tokens, decode.seconds) == (18, 1.5)


def test_tokometer_by_polls_and_through_the_proxy():
    with (
        serving(SMOL, "--monitoring-token", "token") as server,
        watching(server.url, "--engine-key", "token") as polled,
        watching(server.url, "--proxy") as proxy,
    ):
        ollama = {"messages": [{"role": "user", "content": "Hello"}], "options": {"num_predict": 4}}
        proxy.chat(stream=True)
        proxy.chat(n=2, temperature=1, seed=1)
        proxy.complete(["Once upon a time", "Twice"], max_tokens=3, stream=True)
        proxy.post("/v1/responses", input="Hello", max_output_tokens=16, stream=True)
        proxy.post("/v1/messages", messages=ollama["messages"], max_tokens=4, stream=True)
        proxy.post("/api/chat", **ollama)
        server.http.headers["Authorization"] = "Bearer token"
        own = {name: value for name, value in server.stats()["requests"].items() if name.endswith("_total")}
        del own["late_prompt_tokens_total"]
        for watcher in (polled, proxy):
            found = watcher.reaches(completed=6, **{name: own[name] for name in own if "tokens" in name})
            assert {name: found[name] for name in own} == pytest.approx(own, abs=1e-4)
        wait_for(lambda: len(polled.lines("Request done")) == 6)
        for line in polled.lines("Request done"):
            ours = parse_done(line)
            for name, value in server.done(ours["id"]).items():  # its entries' seconds are rounded
                assert ours[name] == (pytest.approx(value, 1e-3, 0.011) if type(value) is float else value)
        with watching(server.url) as keyless:
            assert keyless.stats()["watch"]["fault"] == "/v1/stats answers 401; give the right --engine-key"


@pytest.mark.parametrize(
    ("engine", "advice"),
    [(FastFlowLm(new=True), "fastflowlm has no counters to poll; add --proxy"), (StandIn(), "it is none of")],
)
def test_an_engine_with_nothing_to_poll_gets_advice(engine, advice):
    with engine, Watcher(engine.url) as watcher:
        assert advice in watcher.line("Cannot start")
        assert watcher.wait() == 1
        assert {call.method for call in engine.calls} == {"GET"}
