"""`tokometer list`."""

import json
import os
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.server.models.stores.machine import (
    checkpoint_files,
    fingerprint,
    gguf_bytes,
    gguf_files,
    write_files,
)
from tokometer.cli import main
from tokometer.models.hub import locate

PARTS = ("a-Q6_K-00001-of-00002.gguf", "a-Q6_K-00002-of-00002.gguf")


def run_list(*options):
    result = CliRunner().invoke(main, ["list", *options], catch_exceptions=False)
    assert result.exit_code == 0
    return result


def entries(*options):
    return json.loads(run_list("--json", *options).stdout)


@pytest.fixture
def stocked(machine):
    machine.add_to_cache("o/plain", checkpoint_files(shards=2))
    machine.add_to_cache("o/r", {name: gguf_bytes(name).ljust(1500) for name in (*PARTS, "mmproj-F16.gguf")})
    machine.add_to_ollama("tiny/1b", gguf_bytes().ljust(2_500_000), template=b"{{ .Prompt }}")
    write_files(machine.lm_studio / "o/r", gguf_files("a-Q8_0.gguf", "mmproj-F16.gguf"))
    return machine


def test_the_table_has_every_store_and_nothing_is_written_or_asked(hub, stocked):
    before = fingerprint(stocked.home)
    result = stocked.run("list")
    assert [re.split("  +", line) for line in result.stdout.splitlines()] == [
        ["NAME", "SIZE", "FORMAT", "PLACE"],
        ["o/plain", "0.1 kB", "safetensors bfloat16", "Hub cache"],
        ["o/r:Q6_K", "3.0 kB", "GGUF Q6_K", "Hub cache"],
        ["tiny:1b", "2.5 MB", "GGUF Q4_0", "Ollama"],
        [f"{stocked.lm_studio}/o/r/a-Q8_0.gguf", "0.1 kB", "GGUF Q8_0", "LM Studio"],
    ]
    assert (fingerprint(stocked.home), hub.requests) == (before, 0)


def test_the_library_imports_neither_torch_nor_transformers(machine):
    code = "import sys, tokometer.library.listing, tokometer.library.pulling; print(*sys.modules)"
    imported = set(machine.run(command=("-c", code)).stdout.split())
    assert imported & {"huggingface_hub", "torch", "transformers"} == {"huggingface_hub"}


def test_json_has_the_same_with_paths_and_bytes(stocked):
    assert entries()[2] == {
        "name": "tiny:1b",
        "place": "Ollama",
        "path": str(locate("tiny:1b")),
        "format": "GGUF Q4_0",
        "bytes": 2_500_000,
        "refusal": None,
    }


def test_each_name_serves_its_own_model_even_if_two_stores_share_it(stocked):
    stocked.add_to_ollama("o/r/Q6_K", gguf_bytes("Ollama's"))
    listed = entries()
    assert len(listed) == 5
    assert [locate(entry["name"]) for entry in listed] == [Path(entry["path"]) for entry in listed]


def test_only_downloaded_tags_are_listed(hub, machine):
    hub.publish("o/r", checkpoint_files() | gguf_files("a-Q8_0.gguf", "b-Q8_0.gguf", "a-F16.gguf"))
    machine.pull("o/r:b-Q8_0", "o/r")
    assert [entry["name"] for entry in entries()] == ["o/r", "o/r:b-Q8_0"]


def test_an_empty_machine(machine):
    result = run_list()
    assert (result.stdout, "tokometer pull" in result.stderr, entries()) == ("", True, [])


def test_all_adds_what_cannot_be_served_with_the_cause(stocked):
    stocked.add_to_cache("o/awq", checkpoint_files(quantization_config={"quant_method": "awq"}))
    stocked.add_to_cache("o/bert", checkpoint_files(architectures=["BertModel"]))
    stocked.add_to_cache("o/broken", checkpoint_files() | {"config.json": b"{"})
    stocked.add_to_ollama("embed/latest", gguf_bytes(architecture="bert", **{"bert.pooling_type": 1}))
    stocked.add_to_ollama("gpt-oss/20b", gguf_bytes(architecture="gptoss"))
    stocked.add_to_ollama("lost/latest", gguf_bytes("lost")).unlink()
    write_files(
        stocked.lm_studio / "x/y",
        {
            PARTS[0]: gguf_bytes(),
            "cut.gguf": gguf_bytes()[:30],
            "lora.gguf": gguf_bytes(**{"general.type": "adapter"}),
            "page.gguf": b"<html>",
        },
    )
    causes = [
        "quantised with awq",
        "not a causal language model",
        "config.json is damaged",
        "an embedding model",
        "Ollama's own dialect",
        "has lost its file",
        f"{PARTS[1]}: No such file",
        "truncated",
        "an adapter",
        "is not a GGUF file",
    ]
    plain = run_list()
    assert (len(plain.stdout.splitlines()), len(entries())) == (5, 4)
    assert plain.stderr == "Left out 10 that cannot be served; --all says why\n"
    rows = [line for line in run_list("--all").stdout.splitlines() if "cannot be served: " in line]
    refusals = [entry["refusal"] for entry in entries("--all") if entry["refusal"]]
    for cause, row, refusal in zip(causes, rows, refusals, strict=True):
        assert cause in refusal
        assert row.endswith(refusal)


def test_odd_file_names_stay_text(machine):
    names = ["[red]模型.gguf", "a\x1b]0;title\x07.gguf", "b\nc.gguf", os.fsdecode(b"caf\xe9.gguf")]
    folder = write_files(machine.lm_studio / "o/r", gguf_files(*names))
    shown = [line.split()[0].removeprefix(f"{folder}/") for line in run_list().stdout.splitlines()[1:]]
    assert shown == ["[red]模型.gguf", r"a\x1b]0;title\x07.gguf", r"b\nc.gguf", r"caf\udce9.gguf"]
    assert [locate(entry["name"]) for entry in entries()] == [folder / name for name in names]


def test_a_store_that_this_user_may_not_read_is_named(machine, monkeypatch):
    machine.add_to_ollama("tiny/latest", gguf_bytes())
    iterdir = Path.iterdir

    def closed(folder):  # no mode keeps root out
        if folder.is_relative_to(machine.ollama):
            raise PermissionError
        return iterdir(folder)

    monkeypatch.setattr(Path, "iterdir", closed)
    assert f"may not read Ollama's store, {machine.ollama}" in run_list().stderr
