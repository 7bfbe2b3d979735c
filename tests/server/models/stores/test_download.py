"""Downloads from a stand-in Hub, with `tokometer pull`."""

import shutil
import signal

import pytest

from tests.server.models.stores.machine import checkpoint_files, gguf_bytes, gguf_files
from tests.support.server import wait_for
from tokometer.errors import StartupError
from tokometer.models.hub import find, locate
from tokometer.models.stores.download import check_room
from tokometer.models.stores.folders import files_under
from tokometer.models.stores.repo import HubName

COMPANIONS = ("a-mmproj-Q4_K_M.gguf", "a-imatrix-Q4_K_M.gguf", "mtp-a-Q4_K_M.gguf")
PARTS = [f"Q6_K/a[1]-Q6_K-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


def test_a_tag_downloads_only_its_file_and_then_needs_no_hub(hub, machine):
    files = gguf_files(*COMPANIONS, "a-Q4_K_M.gguf", "a-Q8_0.gguf", *PARTS) | {"config.json": b"{}"}
    hub.publish("o/r", files)
    whole, split = machine.pull("o/r:q4_k_m", "hf.co/o/r:Q6_K")
    assert hub.downloads == ["a-Q4_K_M.gguf", *PARTS]
    assert (whole.read_bytes(), split.read_bytes()) == (files["a-Q4_K_M.gguf"], files[PARTS[0]])
    assert [locate(name) for name in ("o/r:Q4_K_M", "o/r", "o/r:latest")] == [whole] * 3
    assert locate("o/r:q6_k") == split
    with pytest.raises(StartupError, match=r"not in the cache.* The cache has: o/r:Q6_K, o/r:Q4_K_M$"):
        locate("o/r:Q8_0")


def test_with_no_tag_it_is_safetensors_then_q4_k_m_then_q8_0(hub, machine):
    hub.publish("o/both", checkpoint_files() | gguf_files("both-Q4_K_M.gguf"))
    hub.publish("o/four", gguf_files("four-F16.gguf", "four-Q8_0.gguf", "four-Q4_K_M.gguf"))
    hub.publish("o/eight", gguf_files("eight-F16.gguf", "eight-Q8_0.gguf", *COMPANIONS))
    both, four, eight = machine.pull("o/both", "o/four", "o/eight")
    assert (both.is_dir(), four.name, eight.name) == (True, "four-Q4_K_M.gguf", "eight-Q8_0.gguf")
    assert [name for name in hub.downloads if name.endswith(".gguf")] == [four.name, eight.name]


def test_what_is_cached_does_not_change_what_a_name_means(hub, machine):
    hub.publish("o/r", gguf_files("a-Q4_K_M.gguf", "a-Q8_0.gguf", "a-Q6_K.gguf", "a-UD-Q6_K.gguf"))
    machine.pull("o/r:Q8_0", "o/r:UD-Q6_K")
    assert [find(name) for name in ("o/r", "o/r:Q6_K")] == [None, None]


def test_safetensors_come_without_code_pickles_or_other_copies(hub, machine):
    wanted = checkpoint_files(shards=2) | {
        "chat_template.jinja": b"{{ 1 }}",
        "additional_chat_templates/tool_use.jinja": b"{{ 2 }}",
        "empty.txt": b"",
    }
    others = ("modeling.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json")
    hub.publish("o/r", wanted | {name: name.encode() for name in others})
    [folder] = machine.pull("o/r")
    assert sorted(hub.downloads) == sorted(name for name, content in wanted.items() if content)
    assert {name: (folder / name).read_bytes() for name in files_under(folder)} == wanted
    assert locate("o/r") == folder


def test_an_unread_quantisation_is_refused_before_its_weights(hub, machine):
    hub.publish("o/awq", checkpoint_files(quantization_config={"quant_method": "awq"}))
    hub.publish("o/gptq", checkpoint_files(shards=2, quantization_config={"quant_method": "gptq"}))
    awq, gptq = machine.refusals("o/awq", "o/gptq")
    assert "config.json: weights quantised with awq are not read" in awq
    assert "config.json: weights quantised with gptq are not read" in gptq
    assert set(hub.downloads) == {"config.json", "model.safetensors.index.json"}
    hub.publish("o/fp8", checkpoint_files(quantization_config={"quant_method": "fp8"}))
    assert (machine.pull("o/fp8")[0] / "model.safetensors").exists()


def test_each_refusal_is_one_line_and_fetches_no_weights(hub, machine):
    hub.publish("o/r", gguf_files("a-Q4_K_M.gguf", "a-Q8_0.gguf", "mmproj-F16.gguf"))
    hub.publish("o/plain", checkpoint_files())
    hub.publish("o/pickle", {"config.json": b"{}", "pytorch_model.bin": b"pickle"})
    hub.publish("o/partial", gguf_files(*PARTS[:2]))
    hub.publish("o/gated", gguf_files("gated.gguf"))
    hub.tokens["o/gated"] = "hf_secret"
    expected = {
        "o/r:F16": "o/r has no GGUF model with the tag F16. Its tags are: Q4_K_M, Q8_0",
        "o/plain:Q8_0": "leave the tag out",
        "o/pickle": "pickle files (.bin, .pt) are not read",
        "o/partial": f"o/partial is incomplete on the Hub, which has no {PARTS[2]}",
        "o/gated": "o/gated is gated; accept its terms on the Hub and set HF_TOKEN",
        "o/unknown": "the Hub has no such model (a private one needs HF_TOKEN)",
        "llama3.2": "If it is one of Ollama's, run ollama pull llama3.2",
        "llama3.2:1b": "is not in Ollama's store; run ollama pull llama3.2:1b",
        "o/r/a-Q8_0.gguf": "one on the Hub is named owner/repo:TAG",
    }
    for line, said in zip(machine.refusals(*expected), expected.values(), strict=True):
        assert said in line
    assert hub.downloads == []
    machine.pull("o/gated", env={"HF_TOKEN": "hf_secret"})
    assert hub.downloads == ["gated.gguf"]


def test_a_new_commit_brings_only_what_changed_and_keeps_other_tags(hub, machine):
    old = gguf_files("a-Q4_K_M.gguf", "a-Q5_K_M.gguf", "a-Q8_0.gguf")
    hub.publish("o/r", old)
    *_, untouched = machine.pull("o/r:Q4_K_M", "o/r:Q5_K_M", "o/r:Q8_0")
    hub.downloads.clear()
    commit = hub.publish("o/r", old | {"a-Q4_K_M.gguf": gguf_bytes("mended")})
    changed, same = machine.pull("o/r:Q4_K_M", "o/r:Q5_K_M")
    assert hub.downloads == ["a-Q4_K_M.gguf"]
    assert (changed.read_bytes(), same.parent.name) == (gguf_bytes("mended"), commit)
    assert [locate(f"o/r:{tag}") for tag in ("Q4_K_M", "Q5_K_M", "Q8_0")] == [changed, same, untouched]


def test_a_failed_update_leaves_the_old_copy_in_use_and_keeps_finished_files(hub, machine):
    hub.publish("o/r", gguf_files(*PARTS))
    [old] = machine.pull("o/r")
    hub.publish("o/r", {name: gguf_bytes(f"new {name}") for name in PARTS})
    hub.broken.add(PARTS[2])
    assert machine.refusals("o/r")[0].startswith("o/r could not be downloaded: ")
    assert locate("o/r") == old
    hub.broken.clear()
    hub.downloads.clear()
    [new] = machine.pull("o/r")
    assert (hub.downloads, locate("o/r")) == ([PARTS[2]], new)
    assert new != old


def test_ctrl_c_ends_a_download_and_leaves_no_partial_file(hub, machine):
    hub.publish("o/r", gguf_files("a.gguf"))
    with hub.holding("a.gguf", after=8), machine.start("pull", "o/r") as process:
        wait_for(lambda: hub.downloads)
        process.send_signal(signal.SIGINT)
        _, said = process.communicate(timeout=60)
    assert (process.returncode, said.splitlines()[-1]) == (1, "Aborted!")
    assert (list(machine.cache.glob("*/blobs/*")), find("o/r")) == ([], None)


def test_a_download_must_fit_on_the_disk(machine):
    check_room(HubName("o/r"), 1)
    with pytest.raises(StartupError, match=r"o/r needs [\d,.]+ GB of disk, and .* free"):
        check_room(HubName("o/r"), 2 * shutil.disk_usage(machine.home).total + 10**9)
