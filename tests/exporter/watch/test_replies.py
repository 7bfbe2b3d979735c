"""Each API's and each engine's figures, converted to ours."""

import json

import pytest

from tests.support.other_engines import FastFlowLm, chunk
from tests.support.server import wait_for
from tests.support.watching import EVENTS, LINES, StandIn, sse, watching
from tokometer_exporter.engines.freetoken import FreeToken
from tokometer_exporter.engines.llama_cpp import LlamaCpp
from tokometer_exporter.engines.ollama import Ollama
from tokometer_exporter.engines.other import Other
from tokometer_exporter.watch.replies import reply_to
from tokometer_exporter.watch.tap import Tap
from tokometer_exporter.watch.timing import timed
from tokometer_exporter.watch.usage import UsageRemover

CHAT = "/v1/chat/completions"
TIMES = {"prompt_ms": 500, "predicted_ms": 250, "predicted_n": 11}
# Of a prompt of 100 tokens with 60 cached, and 11 generated.
COUNTS = {
    "prompt_tokens": 100,
    "cached_prompt_tokens": 60,
    "prefill_tokens": 40,
    "completion_tokens": 11,
    "decode_tokens": 10,
}
FIGURES = COUNTS | {"prefill_seconds": 0.5, "decode_seconds": 0.25}


def read(engine, path, events, content_type=EVENTS):
    """The events come a second apart, the first a second after the request."""
    reply = reply_to(path)
    tap = Tap(reply, content_type, None)
    pieces = sse(*events) if content_type == EVENTS else [f"{json.dumps(each)}\n".encode() for each in events]
    for second, piece in enumerate(pieces, 1):
        tap.feed(piece, second)
    tap.end(len(pieces))
    return timed(reply, engine, 0, len(pieces), tap.streamed)


def usage(prompt=100, completion=11, **more):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion, **more}}


@pytest.mark.parametrize(("kind", "prompt_n"), [(LlamaCpp, 40), (Other, 40), (Ollama, 100), (Other, 100)])
def test_timings_overrule_the_clock_whichever_way_they_count_the_prompt(kind, prompt_n):
    timings = TIMES | {"cache_n": 60, "prompt_n": prompt_n}
    request = read(kind(None), CHAT, [chunk("a"), chunk(finish="stop"), usage() | {"timings": timings}])
    assert request.figures.told() == FIGURES | {"queue_seconds": 0.5}
    assert (request.timed_by, request.time_to_first_token) == ("engine", 1)


@pytest.mark.parametrize("content_type", [LINES, "application/json"])
@pytest.mark.parametrize("cached", [{"prompt_eval_cached_count": 60}, {}], ids=["new", "old"])
def test_ollamas_prefill_has_a_speed_only_if_its_cached_tokens_are_told(cached, content_type):
    durations = {"total_duration": 2 * 10**9, "prompt_eval_duration": 5 * 10**8, "eval_duration": 25 * 10**7}
    last = {"done": True, "done_reason": "length", "prompt_eval_count": 100, "eval_count": 11}
    request = read(
        Ollama(None), "/api/generate", [{"response": "a"}, last | durations | cached], content_type
    )
    untold = () if cached else ("cached_prompt_tokens", "prefill_tokens", "prefill_seconds")
    wanted = {name: value for name, value in FIGURES.items() if name not in untold}
    assert request.figures.countable() == wanted | {"queue_seconds": 1.25}
    assert (request.figures.prefill_seconds, request.time_to_first_token) == (0.5, 1.75)


def test_anthropics_cached_tokens_are_part_of_the_prompt_and_its_last_counts_win():
    counts = {"input_tokens": 30, "cache_creation_input_tokens": 10, "cache_read_input_tokens": 60}
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 6, "output_tokens": 0}}},
        *[{"type": "content_block_delta"}] * 3,
        {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use"},
            "usage": counts | {"output_tokens": 11},
        },
    ]
    request = read(Other(None), "/v1/messages", events)
    assert request.figures.told() == COUNTS | {"prefill_seconds": 2, "decode_seconds": 3}
    assert request.finish == "tool_calls"
    assert read(Other(None), "/v1/messages", events[:-1]).figures.told() == {}


@pytest.mark.parametrize(("kind", "cached"), [(Other, 0), (Ollama, None)])
def test_a_zero_that_ollama_always_writes_is_not_believed(kind, cached):
    counts = {"input_tokens": 100, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 0}}
    events = [
        {"type": "response.created", "response": {"status": "in_progress"}},
        {"type": "response.output_text.delta", "delta": "a"},
        {"type": "response.incomplete", "response": {"status": "incomplete", "usage": counts}},
    ]
    request = read(kind(None), "/v1/responses", events)
    assert (request.figures.cached_prompt_tokens, request.finish, request.time_to_first_token) == (
        cached,
        "length",
        2,
    )


def test_freetokens_silence_means_no_hit_only_once_it_has_reported_one():
    engine = FreeToken(None)
    details = [{}, {"prompt_tokens_details": {"cached_tokens": 60}}, {}]
    requests = [read(engine, CHAT, [chunk(finish="stop"), usage(**each)]) for each in details]
    assert [request.figures.cached_prompt_tokens for request in requests] == [None, 60, 0]


def test_each_choice_has_its_own_first_token_and_decode_time():
    events = [chunk(""), chunk("a"), chunk("a", index=1), chunk("b", "stop"), chunk("b", "length", index=1)]
    request = read(Other(None), CHAT, [*events, usage(completion=4)])
    assert (request.figures.decode_tokens, request.figures.decode_seconds, request.finish) == (2, 4, "length")
    assert read(LlamaCpp(None), CHAT, [*events, usage(completion=2)]).figures.told() == {}


def test_output_that_was_held_back_gives_no_speed():
    call = {"choices": [{"delta": {"tool_calls": [{"index": 0}]}}]}
    request = read(Other(None), CHAT, [call, chunk(finish="tool_calls"), usage()])
    assert request.figures.told() == {"prompt_tokens": 100, "completion_tokens": 11}


@pytest.mark.parametrize("shown", [False, True])
def test_reasoning_that_was_not_streamed_gives_no_speed(shown):
    thought = {"choices": [{"delta": {"reasoning": "a" if shown else None}}]}
    counts = usage(completion=4, completion_tokens_details={"reasoning_tokens": 2})
    request = read(Other(None), CHAT, [thought, chunk("a"), chunk("b", "stop"), counts])
    assert (request.figures.decode_seconds, request.time_to_first_token) == (
        (2, 1) if shown else (None, None)
    )


@pytest.mark.parametrize(
    ("path", "events", "content_type"),
    [
        (CHAT, [chunk("a"), usage(), "[DONE]"], EVENTS),
        (CHAT, [usage()], "application/json"),
        ("/completion", [{"timings": TIMES | {"cache_n": 60, "prompt_n": 40}}], "application/json"),
    ],
)
def test_a_whole_reply_counts_without_a_finish_reason(path, events, content_type):
    request = read(Other(None), path, events, content_type)
    assert (request.figures.prompt_tokens, request.figures.completion_tokens, request.finish) == (
        100,
        11,
        None,
    )


def test_a_server_that_a_listing_would_interrupt_is_never_asked_for_one():
    schema = {"info": {"title": "🦙 llama.cpp Python API", "version": "0.3.16"}}
    with StandIn({"/openapi.json": schema}) as engine, watching(engine.url, "--proxy") as proxy:
        wait_for(lambda: len(engine.calls) > 3)
        assert {call.path for call in engine.calls} == {"/openapi.json"}
        assert proxy.stats()["watch"]["engine"] == "llama-cpp-python"


def test_an_unknown_engine_that_has_sent_timings_has_them_put_back():
    engine = Other(None)
    read(engine, CHAT, [chunk(finish="stop"), usage() | {"timings": TIMES | {"prompt_n": 40}}])
    assert (engine.moves_to_usage, Other(None).moves_to_usage) == (("timings",), ())


def test_a_field_that_vllm_moves_to_the_usage_is_put_back():
    remover = UsageRemover(("system_fingerprint",))
    events = [chunk("a"), chunk("b", "stop"), usage() | {"system_fingerprint": "v"}, "[DONE]"]
    passed = b"".join(map(remover.without_usage, sse(*events)))
    assert passed == b"".join(sse(chunk("a"), chunk("b", "stop", system_fingerprint="v"), "[DONE]"))


@pytest.mark.parametrize("new", [False, True], ids=["old", "new"])
def test_fastflowlm_through_the_proxy(new):
    with FastFlowLm(new) as engine, watching(engine.url, "--proxy") as proxy:
        streamed = proxy.chat(model=engine.MODEL, stream=True)
        proxy.chat(model=engine.MODEL)
        assert ('"usage"' in streamed.text) != new  # the old form sends it unasked
        proxy.post("/api/chat", model=engine.MODEL)
        stream, whole, lines = proxy.entries(3)
        assert (lines["decode_tps"], lines.get("prefill_tps")) == (40, None if new else 80)
        assert lines["queue_seconds"] != 0.01  # which its own total would give
        assert sum(lines["causes"].values()) <= lines["seconds"] + 1e-5
        generated = {"completion_tokens": 11 if new else 10}
        assert (FIGURES | generated | {"prefill_tps": 80, "decode_tps": 40}).items() <= stream.items()
        assert (whole["prefill_tps"], whole["decode_tps"], whole.get("prompt_tokens")) == (
            80,
            40,
            100 if new else None,
        )
        version = "1.0.10" if new else "0.9.45"
        assert proxy.metrics()["tokometer_engine_info", "fastflowlm", "engine", version, "proxy"] == 1
