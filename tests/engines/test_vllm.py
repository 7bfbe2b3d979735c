"""Polls and the proxy, against vLLM's own server and its own figures."""

import shutil

import pytest

from tests.engines.process import MESSAGES, RealEngine, hang_up, last_event, shape_of
from tests.support.checkpoints import SMOL
from tests.support.server import parse_metrics, wait_for
from tests.support.watching import watching

pytestmark = pytest.mark.skipif(not shutil.which("vllm"), reason="needs vllm on the path")

CHAT = "/v1/chat/completions"
FLAGS = "--host 127.0.0.1 --port {port} --max-model-len 1024 --enforce-eager --dtype float32"
VARIABLES = {"VLLM_CPU_KVCACHE_SPACE": 1, "VLLM_NO_USAGE_STATS": 1, "VLLM_HOST_IP": "127.0.0.1"}


def test_both_ways_equal_its_own_figures_through_a_hang_up_and_a_restart(tmp_path):
    command = ["vllm", "serve", SMOL, *FLAGS.split(), "--enable-prompt-tokens-details"]
    with (
        RealEngine(command, tmp_path / "vllm.log", env=VARIABLES) as engine,
        watching(engine.url) as polled,
        watching(engine.url, "--proxy") as proxy,
    ):
        body = {"messages": MESSAGES, "max_tokens": 6, "ignore_eos": True}
        usages = [last_event(proxy.post(CHAT, **body))["usage"]]
        asking = {"stream": True, "stream_options": {"include_usage": True}}
        usages.append(last_event(proxy.post(CHAT, **body, **asking))["usage"])
        unasked = proxy.post(CHAT, **body, stream=True)
        usages.append(usages[-1])
        assert shape_of(unasked) == shape_of(engine.http.post(CHAT, json=body | {"stream": True}))
        hang_up(proxy.http, CHAT, **body | {"max_tokens": 800})

        def own():
            return parse_metrics(engine.http.get("/metrics").text.replace("model_name=", "model="))

        wait_for(lambda: own()["vllm:num_requests_running", "0"] == 0)
        before = own()
        assert before["vllm:generation_tokens_total", "0"] < 800
        polled.reaches(completion_tokens_total=before["vllm:generation_tokens_total", "0"])
        engine.stop()
        polled.sees_engine(up=False)
        engine.start()
        usages.append(last_event(proxy.post(CHAT, **body))["usage"])
        after = own()

        def total(name):
            return before[f"vllm:{name}", "0"] + after[f"vllm:{name}", "0"]

        found = polled.reaches(
            completed=5,
            prompt_tokens_total=total("prompt_tokens_total"),
            cached_prompt_tokens_total=total("prompt_tokens_cached_total"),
            prefill_tokens_total=total("request_prefill_kv_computed_tokens_sum"),
            completion_tokens_total=total("generation_tokens_total"),
            decode_tokens_total=5 * 5,
        )
        assert found["decode_seconds_total"] == pytest.approx(
            total("request_decode_time_seconds_sum"), abs=1e-5
        )
        cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
        assert cached
        proxy.reaches(
            completed=4,
            aborted=1,
            prompt_tokens_total=sum(usage["prompt_tokens"] for usage in usages),
            cached_prompt_tokens_total=cached,
            completion_tokens_total=4 * 6,
            decode_tokens_total=2 * 5,  # only the streams could be timed
        )
