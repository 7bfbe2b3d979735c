"""The proxy, against Ollama's own server and its own figures."""

import hashlib
import shutil

import ollama
import pytest

from tests.engines.process import MESSAGES, RealEngine, hang_up, last_event, shape_of
from tests.support.server import wait_for
from tests.support.watching import Watcher, watching

pytestmark = pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on the path")

CHAT = "/v1/chat/completions"


def create(http, file):
    """Through the proxy, whose largest upload this is."""
    digest = f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"
    with file.open("rb") as content:
        http.post(f"/api/blobs/{digest}", content=content).raise_for_status()
    http.post("/api/create", json={"model": "smol", "files": {file.name: digest}}).raise_for_status()


def test_the_proxy_equals_its_own_figures_through_a_hang_up_and_a_restart(model_file, tmp_path):
    variables = {"HOME": tmp_path, "OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": 1}
    with (
        RealEngine(["ollama", "serve"], tmp_path / "ollama.log", "/", variables) as engine,
        watching(engine.url, "--proxy") as proxy,
        watching("--log", engine.log) as followed,
        ollama.Client(proxy.url, trust_env=False) as client,
    ):
        create(proxy.http, model_file)
        client.generate("smol")  # which only loads it
        wait_for(lambda: proxy.stats()["models"].get("smol:latest", {}).get("loaded"))

        def chat(tokens, stream):
            reply = client.chat("smol", MESSAGES, stream=stream, options={"num_predict": tokens, "seed": 1})
            return list(reply)[-1] if stream else reply

        replies = [chat(5, stream=False), chat(7, stream=True)]
        endless = {
            "model": "smol",
            "prompt": " ".join(map(str, range(40))),
            "raw": True,
            "options": {"temperature": 0},
        }
        hang_up(proxy.http, "/api/generate", **endless)
        wait_for(lambda: engine.log.read_text().count('"/api/generate"') == 2)  # it is logged at its end
        engine.stop()
        proxy.sees_engine(up=False)
        engine.start()
        replies.append(chat(4, stream=True))

        entries = [entry for entry in proxy.entries(4) if entry["outcome"] == "completed"]
        for entry, reply in zip(entries, replies, strict=True):
            assert (entry["prompt_tokens"], entry["completion_tokens"]) == (
                reply.prompt_eval_count,
                reply.eval_count,
            )
            assert entry["prefill_seconds"] == pytest.approx(reply.prompt_eval_duration / 1e9, abs=1e-6)
            assert entry["decode_tps"] == pytest.approx((reply.eval_count - 1) * 1e9 / reply.eval_duration)
            # The second prompt was cached. A speed from all its tokens would be far too high.
            assert ("prefill_tps" in entry) == ("cached_prompt_tokens" in entry)
        proxy.reaches(
            completed=3, aborted=1, completion_tokens_total=sum(each.eval_count for each in replies)
        )

        for path, prompt in ((CHAT, {"messages": MESSAGES}), ("/v1/completions", {"prompt": "Once upon"})):
            body = {"model": "smol", "max_tokens": 4, "stream": True, "temperature": 0, **prompt}
            assert shape_of(proxy.post(path, **body)) == shape_of(engine.http.post(path, json=body))
            usage = last_event(
                engine.http.post(path, json=body | {"stream_options": {"include_usage": True}})
            )
            entry = proxy.http.get("/v1/requests?limit=1").json()["entries"][0]
            assert (entry["prompt_tokens"], entry["completion_tokens"]) == (
                usage["usage"]["prompt_tokens"],
                4,
            )
        assert list(proxy.stats()["models"]) == ["smol:latest"]

        assert "use --proxy" in followed.line("logs no timings")  # as in 0.24
        with Watcher(engine.url) as polled:
            assert "ollama has no counters to poll" in polled.line("Cannot start")
