"""Models in Ollama's store."""

import json

import pytest

from tests.server.models.stores.machine import gguf_bytes, gguf_files
from tokometer.errors import StartupError
from tokometer.models.hub import locate
from tokometer.models.stores import ollama


def refusal(name):
    with pytest.raises(StartupError) as raised:
        locate(name)
    [line] = str(raised.value).splitlines()
    return line


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ("tiny/latest", "tiny"),
        ("tiny/latest", "tiny:latest"),
        ("tiny3.2/1b-q4_K_M", "Tiny3.2:1B-Q4_k_m"),
        ("tiny/1b", "library/tiny:1b"),
        ("tiny/1b", "registry.ollama.ai/library/tiny:1b"),
        ("someone/tiny/latest", "someone/tiny"),
        ("hf.co/o/r/Q8_0", "hf.co/o/r:Q8_0"),
        ("localhost:5000/o/r/v1", "localhost:5000/o/r:v1"),
    ],
)
def test_a_name_means_its_blob(machine, stored, name):
    machine.add_to_ollama("tiny/other", gguf_bytes("other"))
    blob = machine.add_to_ollama(stored, gguf_bytes(), projector=gguf_bytes("images"), license=b"free")
    assert locate(name) == blob


def test_the_users_store_goes_before_the_services(machine, monkeypatch, tmp_path):
    machine.add_to_ollama("both/latest", gguf_bytes("the service's"))
    services = machine.add_to_ollama("tiny/latest", gguf_bytes())
    monkeypatch.setattr(ollama, "SERVICE_STORE", machine.ollama.rename(tmp_path / "service"))
    users = machine.add_to_ollama("both/latest", gguf_bytes("the user's"))
    assert "is not in Ollama's store" in refusal("tiny:latest")  # OLLAMA_MODELS names the only store
    monkeypatch.delenv("OLLAMA_MODELS")
    assert (locate("both"), locate("tiny")) == (users, tmp_path / "service/blobs" / services.name)


def test_the_order_of_a_path_the_hub_cache_and_ollama(machine):
    in_ollama = machine.add_to_ollama("o/r/Q8_0", gguf_bytes("plain"))
    with_host = machine.add_to_ollama("hf.co/o/r/Q8_0", gguf_bytes("with its host"))
    assert locate("o/r:Q8_0") == in_ollama
    snapshot = machine.add_to_cache("o/r", gguf_files("a-Q8_0.gguf"))
    assert (locate("o/r:Q8_0"), locate("hf.co/o/r:Q8_0")) == (snapshot / "a-Q8_0.gguf", with_host)
    (machine.home / "o/r:Q8_0").mkdir(parents=True)
    assert locate("o/r:Q8_0").absolute() == machine.home / "o/r:Q8_0"


def test_the_log_says_what_of_ollamas_is_not_used(machine, caplog):
    machine.add_to_ollama("tiny/latest", gguf_bytes(), template=b"{{ .Prompt }}", system=b"Be brief")
    locate("tiny")
    assert "tiny: only the GGUF file is used, and not Ollama's template, system prompt" in caplog.messages


@pytest.mark.parametrize("name", ["tiny", "tiny:70b"])
def test_a_missing_tag_gets_those_that_are_there(machine, name):
    machine.add_to_ollama("tiny/1b", gguf_bytes())
    machine.add_to_ollama("tiny/3b", gguf_bytes())
    machine.add_to_ollama("tinier/1b", gguf_bytes())
    assert refusal(name).endswith("Ollama's store has: tiny:1b, tiny:3b")


def with_layer(**layer):
    return json.dumps(
        {"layers": [{"mediaType": "application/vnd.ollama.image.model", "size": 4} | layer]}
    ).encode()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"layers": [',
        b"\xff" * 5000,
        b"[" * 100_000,
        b"[]",
        b"{}",
        b'{"layers": 3}',
        b'{"layers": ["model"]}',
        with_layer(),
        with_layer(digest=7),
        with_layer(digest="sha256:../../elsewhere"),
        with_layer(digest=f"sha256:{'0' * 64}", size="4"),
    ],
    ids=lambda content: ascii(content[-24:]),
)
def test_a_damaged_manifest(machine, content):
    machine.add_to_ollama("tiny/1b", gguf_bytes())
    manifest = machine.manifest("tiny/1b")
    manifest.write_bytes(content)
    assert (
        refusal("tiny:1b") == f"Ollama's tiny:1b has a damaged manifest, {manifest}; run ollama pull tiny:1b"
    )


def test_a_cut_or_lost_blob(machine):
    blob = machine.add_to_ollama("tiny/1b", gguf_bytes())
    blob.write_bytes(gguf_bytes()[:30])
    assert refusal("tiny:1b") == (
        f"Ollama's tiny:1b has 30 bytes in {blob}, and should have {len(gguf_bytes())}; "
        "run ollama rm tiny:1b, and pull it again"
    )
    blob.unlink()
    assert refusal("tiny:1b") == f"Ollama's tiny:1b has lost its file {blob}; run ollama pull tiny:1b"


@pytest.mark.parametrize(
    ("model", "layers", "said"),
    [
        (b"GGUF", {"adapter": b"lora"}, "has a LoRA adapter"),
        (b"", {"tensor": b"weights"}, "is in Ollama's own format"),
        (b"", {}, "has no weights on this machine"),
    ],
)
def test_a_model_that_is_not_just_a_gguf_file(machine, model, layers, said):
    machine.add_to_ollama("tiny/1b", model, **layers)
    assert refusal("tiny:1b").startswith(f"Ollama's tiny:1b {said}")
