"""A Hub cache that other programs have filled."""

import pytest

from tests.server.models.stores.machine import checkpoint_files, gguf_files
from tokometer.errors import StartupError
from tokometer.models.hub import find, locate

PARTS = ("a-Q8_0-00001-of-00002.gguf", "a-Q8_0-00002-of-00002.gguf")


def download_with_the_client(machine, repo, *patterns):
    code = f"import huggingface_hub as hub; hub.snapshot_download({repo!r}, allow_patterns={list(patterns)})"
    result = machine.run(command=("-c", code))
    assert result.returncode == 0, result.stderr


def test_a_file_from_llama_cpp_is_the_default_only_when_the_hub_cannot_say(machine):
    snapshot = machine.add_to_cache("o/r", gguf_files("a-Q2_K.gguf", "mmproj-F16.gguf"))
    assert find("o/r:q2_k").path == snapshot / "a-Q2_K.gguf"
    assert [find(name) for name in ("o/r", "o/r:latest", "o/r:F16")] == [None] * 3
    assert locate("o/r") == locate("o/r:latest") == snapshot / "a-Q2_K.gguf"


def test_a_split_file_needs_every_part(machine):
    snapshot = machine.add_to_cache("o/r", gguf_files(*PARTS))
    assert locate("o/r:Q8_0") == snapshot / PARTS[0]
    (snapshot / PARTS[1]).resolve().unlink()
    with pytest.raises(StartupError, match="o/r:Q8_0 is not in the cache"):
        locate("o/r:Q8_0")


@pytest.mark.parametrize("lost", ["model-00002-of-00002.safetensors", "tokenizer_config.json", "config.json"])
def test_an_incomplete_checkpoint_is_not_found(machine, lost):
    snapshot = machine.add_to_cache("o/r", checkpoint_files(shards=2))
    assert locate("o/r") == snapshot
    (snapshot / lost).unlink()
    assert find("o/r") is None


def test_another_branch_is_not_the_model(machine):
    machine.add_to_cache("o/r", checkpoint_files() | gguf_files("a-Q8_0.gguf"), branch="step1000")
    assert [find("o/r"), find("o/r:Q8_0")] == [None, None]


def test_a_checkpoint_needs_its_template_but_not_its_licence(hub, machine):
    extras = {"chat_template.jinja": b"{{ 1 }}", "LICENSE.txt": b"free", "eval_results.json": b"[]"}
    commit = hub.publish("o/r", checkpoint_files(shards=2) | extras)
    download_with_the_client(machine, "o/r", *checkpoint_files(shards=2))
    assert find("o/r") is None
    download_with_the_client(machine, "o/r", "chat_template.jinja")
    assert locate("o/r").name == commit
