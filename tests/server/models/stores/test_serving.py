"""`tokometer serve` with a model from the Hub, from its cache and from Ollama's store."""

import pytest
from huggingface_hub.constants import DOWNLOAD_CHUNK_SIZE

from tests.server.models.stores.machine import fingerprint, gguf_files
from tests.support.checkpoints import random_model
from tests.support.gguf import as_gguf
from tests.support.server import Server, serving, wait_for

CONTEXT = ("--context", 64)


@pytest.fixture
def model_file():
    return as_gguf(random_model())


def assert_serves(server, name):
    reply = server.chat("Hi", model=name, max_tokens=2).raise_for_status().json()
    assert (reply["model"], reply["usage"]["completion_tokens"] > 0) == (name, True)
    assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == [name]


def test_a_tag_is_downloaded_with_progress_and_served(hub, machine, model_file, tmp_path):
    model_file.save(tmp_path / "a-F32.gguf", tensors_in_a_part=100)
    first, last = sorted(tmp_path.glob("*.gguf"))
    padded = last.read_bytes().ljust(4 * DOWNLOAD_CHUNK_SIZE - first.stat().st_size, b"\0")
    hub.publish("o/r", gguf_files("a-Q8_0.gguf") | {first.name: first.read_bytes(), last.name: padded})
    with (
        hub.holding(last.name, after=DOWNLOAD_CHUNK_SIZE) as release,
        Server("o/r:F32", *CONTEXT, env=machine.env) as server,
    ):
        server.listening()
        wait_for(lambda: server.http.get("/health").json()["progress"] > 0.1)
        health = server.http.get("/health")
        assert (health.status_code, health.json()) == (503, {"status": "downloading", "progress": 0.25})
        assert server.line("Downloading").endswith("Downloading o/r:F32: 0.0 kB of 41.9 MB (0%)")
        release()
        assert_serves(server.ready(), "o/r:F32")
        assert server.lines("Downloading")[-1].endswith("41.9 MB of 41.9 MB (100%)")
    assert hub.downloads == [first.name, last.name]


def test_a_cached_file_is_served_without_the_hub(hub, machine, model_file, tmp_path):
    machine.add_to_cache("o/r", {"a-F32.gguf": model_file.save(tmp_path / "file").read_bytes()})
    with serving("o/r:f32", *CONTEXT, env=machine.env) as server:
        assert_serves(server, "o/r:f32")
    assert hub.requests == 0


def test_a_model_of_ollamas_is_served_and_its_store_is_only_read(hub, machine, model_file, tmp_path):
    machine.add_to_ollama(
        "tiny/1b", model_file.save(tmp_path / "file").read_bytes(), template=b"{{ .Prompt }}"
    )
    before = fingerprint(machine.ollama)
    with serving("tiny:1b", *CONTEXT, env=machine.env) as server:
        assert_serves(server, "tiny:1b")
    assert (fingerprint(machine.ollama), hub.requests) == (before, 0)


def test_a_model_that_ollama_has_updated_is_read_again_at_its_next_load(machine, model_file, tmp_path):
    old = machine.add_to_ollama("tiny/1b", model_file.save(tmp_path / "old").read_bytes())
    with serving("tiny:1b", env=machine.env) as server:
        server.post("/api/generate", keep_alive=0).raise_for_status()
        wait_for(lambda: not server.http.get("/api/ps").json()["models"])
        model_file.keys |= {
            "llama.context_length": 64,
            "tokenizer.chat_template": "{{ messages[0].content }}",
        }
        machine.add_to_ollama("tiny/1b", model_file.save(tmp_path / "new").read_bytes())
        old.unlink()
        first = server.chat("Hi", max_tokens=2)
        assert (first.status_code, "repeat the request" in first.text) == (500, True)
        assert server.chat("Hi", max_tokens=2).json()["usage"]["prompt_tokens"] == len("Hi")
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 64


def test_a_mistyped_chat_template_costs_no_download(hub, machine):
    hub.publish("o/r", gguf_files("a-Q8_0.gguf"))
    result = machine.run("serve", "o/r", "--port", 0, "--chat-template", "none.jinja")
    assert ("cannot read the chat template" in result.stderr, hub.requests) == (True, 0)
