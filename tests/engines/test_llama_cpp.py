"""Each way in, against llama.cpp's own server and its own figures."""

import anthropic
import openai
import pytest

from tests.engines.process import MESSAGES, RealEngine, hang_up, last_event, shape_of
from tests.support.server import parse_metrics, wait_for
from tests.support.watching import Watcher, watching

CHAT = "/v1/chat/completions"
# Ollama starts its llama-server with these.
OLLAMAS_FLAGS = ("--log-verbosity", 4, "--no-log-prefix", "--no-log-timestamps")


def llama_server(tmp_path, *flags):
    command = ["llama-server", "--port", "{port}", "--threads", 1, "--ctx-size", 2048, *flags]
    return RealEngine(command, tmp_path / "llama.log", env={"LLAMA_CACHE": tmp_path})


def sums(timings):
    def total(name):
        return sum(each[name] for each in timings)

    return {
        "prompt_tokens_total": total("cache_n") + total("prompt_n"),
        "cached_prompt_tokens_total": total("cache_n"),
        "prefill_tokens_total": total("prompt_n"),
        "completion_tokens_total": total("predicted_n"),
        "decode_tokens_total": total("predicted_n") - len(timings),
    }


def own_counters(engine):
    metrics = parse_metrics(engine.http.get("/metrics").text)
    return [metrics[f"llamacpp:{name}",] for name in ("prompt_tokens_total", "prompt_seconds_total")]


def test_every_way_equals_its_own_figures_through_a_hang_up_and_a_restart(model_file, tmp_path):
    with (
        llama_server(tmp_path, "--model", model_file, "--metrics") as engine,
        watching(engine.url) as polled,
        watching("--log", engine.log) as followed,
        watching(engine.url, "--proxy") as proxy,
    ):
        timings = []

        def chat(tokens, **options):
            response = proxy.post(CHAT, messages=MESSAGES, max_tokens=tokens, ignore_eos=True, **options)
            timings.append(last_event(response)["timings"])
            polled.reaches(decode_tokens_total=sums(timings)["decode_tokens_total"])

        chat(5)
        chat(7, stream=True)
        chat(9, stream=True, stream_options={"include_usage": True})
        hang_up(proxy.http, CHAT, messages=MESSAGES, max_tokens=1500, ignore_eos=True)
        followed.reaches(aborted=1)  # so the hang-up reached the engine
        prefilled = own_counters(engine)
        polled.reaches(prefill_tokens_total=prefilled[0])

        engine.stop()
        polled.sees_engine(up=False)
        assert polled.metrics()["tokometer_engine_up",] == 0
        assert proxy.chat().status_code == 502
        engine.start()
        chat(4)

        wanted = sums(timings)
        assert [each["cache_n"] > 100 for each in timings] == [False, True, True, False]
        for watcher in (followed, proxy):
            found = watcher.reaches(**wanted, completed=4, aborted=1)
            for ours, theirs in (
                ("prefill_seconds_total", "prompt_ms"),
                ("decode_seconds_total", "predicted_ms"),
            ):
                assert found[ours] == pytest.approx(sum(each[theirs] for each in timings) / 1000, abs=1e-4)
            wait_for(lambda watcher=watcher: len(watcher.lines("Request done:")) == 5)
            assert list(watcher.stats()["models"]) == ["smol.gguf"]

        tokens, seconds = map(sum, zip(prefilled, own_counters(engine), strict=True))
        found = polled.reaches(
            prefill_tokens_total=tokens, completion_tokens_total=25, decode_tokens_total=21
        )
        assert found["prefill_seconds_total"] == pytest.approx(seconds)
        decode_seconds = sum(each["predicted_ms"] for each in timings) / 1000
        assert found["decode_seconds_total"] == pytest.approx(decode_seconds, abs=0.01)
        assert not found.keys() & {"prompt_tokens_total", "cached_prompt_tokens_total", "completed"}


def test_clients_get_what_the_engine_would_have_sent(model_file, tmp_path):
    with (
        llama_server(tmp_path, "--model", model_file, *OLLAMAS_FLAGS) as engine,
        watching(engine.url, "--proxy") as proxy,
        watching("--log", engine.log) as followed,
        openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="unused") as client,
        anthropic.Anthropic(base_url=proxy.url, api_key="unused") as claude,
    ):
        body = {"messages": [{"role": "user", "content": "Tell a story."}], "max_tokens": 4, "stream": True}
        with claude.messages.stream(model="any", max_tokens=4, messages=body["messages"]) as stream:
            message = stream.get_final_message()
        response = client.responses.create(model="any", input="Tell a story.", max_output_tokens=3)
        assert shape_of(proxy.post(CHAT, **body)) == shape_of(engine.http.post(CHAT, json=body))

        prompt = message.usage.input_tokens + message.usage.cache_read_input_tokens
        told = [
            (prompt, message.usage.cache_read_input_tokens, 4),
            (prompt, response.usage.input_tokens_details.cached_tokens, 3),
        ]
        for entries in (proxy.entries(3), followed.entries(4)):
            found = [(e["prompt_tokens"], e["cached_prompt_tokens"], e["completion_tokens"]) for e in entries]
            assert found[:2] == told
        assert [entry["timed_by"] for entry in proxy.entries(3)] == ["watcher", "watcher", "engine"]
        assert proxy.http.get("/props").json() == engine.http.get("/props").json()

        with Watcher(engine.url) as polled:
            assert "no counters without --metrics" in polled.line("Cannot start")
            assert polled.wait() == 1


def test_a_poll_loads_none_of_a_routers_models_and_lets_one_sleep(model_file, tmp_path):
    (tmp_path / "models").mkdir()
    for name in ("first", "second"):
        (tmp_path / f"models/{name}.gguf").symlink_to(model_file)
    flags = ("--models-dir", tmp_path / "models", "--metrics", "--sleep-idle-seconds", 2)
    with (
        llama_server(tmp_path, *flags) as engine,
        watching(engine.url) as polled,
        watching("--log", engine.log) as followed,
    ):

        def states():
            return [model["status"]["value"] for model in engine.http.get("/models").json()["data"]]

        assert states() == ["unloaded", "unloaded"]
        body = {"model": "second", "prompt": "Once", "max_tokens": 40, "ignore_eos": True}
        engine.http.post("/v1/completions", json=body).raise_for_status()
        polled.reaches(completion_tokens_total=40)
        wait_for(lambda: polled.stats()["models"]["second"]["loaded"] is False)
        assert states() == ["unloaded", "sleeping"]
        assert [entry["model"] for entry in followed.entries(1)] == ["second"]


def test_a_poll_does_not_wake_a_server_that_sleeps(model_file, tmp_path):
    with llama_server(tmp_path, "--model", model_file, "--metrics", "--sleep-idle-seconds", 2) as engine:

        def sleeps():
            return engine.http.get("/props").json()["is_sleeping"]

        wait_for(sleeps)
        with watching(engine.url) as polled:  # it polls once before it is ready
            assert sleeps()
            assert polled.stats()["watch"]["up"]
            engine.http.post("/completion", json={"prompt": "Once", "n_predict": 3, "ignore_eos": True})
            polled.reaches(completion_tokens_total=3)
            wait_for(sleeps)
