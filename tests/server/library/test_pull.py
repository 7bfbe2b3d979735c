"""What `tokometer pull` prints. Which files it fetches is tested with the stores."""

import os
import pty
import re
from contextlib import suppress

from tests.server.models.stores.machine import (
    checkpoint_files,
    fingerprint,
    gguf_bytes,
    gguf_files,
    write_files,
)
from tokometer.models.hub import locate


def test_paths_go_to_standard_output_and_one_failure_stops_no_other(hub, machine):
    commit = hub.publish("o/r", {"a-Q8_0.gguf": gguf_bytes().ljust(2_000_000)})
    result = machine.run("pull", env={"TOKOMETER_MODEL": "o/unknown, o/r:Q8_0,o/r:Q8_0,"})
    path = machine.cache / f"models--o--r/snapshots/{commit}/a-Q8_0.gguf"
    assert (result.returncode, result.stdout) == (1, f"{path}\n")
    error, *progress = result.stderr.splitlines()
    assert error.startswith("Error: o/unknown ")
    assert progress == [
        "Downloading o/r:Q8_0: 0.0 kB of 2.0 MB (0%)",
        "Downloading o/r:Q8_0: 2.0 MB of 2.0 MB (100%)",
    ]


def test_a_second_pull_fetches_nothing_and_succeeds_with_no_hub(hub, machine):
    hub.publish("o/r", gguf_files("a.gguf"))
    [path] = machine.pull("o/r")
    again = machine.run("pull", "o/r")
    assert (again.returncode, again.stdout, again.stderr, hub.downloads) == (0, f"{path}\n", "", ["a.gguf"])
    hub.stop()
    offline = machine.run("pull", "o/r")
    assert (offline.returncode, offline.stdout) == (0, f"{path}\n")
    assert re.fullmatch(r"o/r is in the cache, but may be out of date: .*refused\n", offline.stderr)


def test_a_tag_from_a_later_commit_leaves_the_safetensors_in_use_until_they_are_pulled(hub, machine):
    files = checkpoint_files() | gguf_files("a-Q8_0.gguf")
    hub.publish("o/r", files)
    old_folder, _ = machine.pull("o/r", "o/r:Q8_0")
    for edition in (b"second", b"third"):
        hub.publish("o/r", files | {"model.safetensors": edition, "a-Q8_0.gguf": gguf_bytes(edition)})
        [new_file] = machine.pull("o/r:Q8_0")
        assert (locate("o/r"), locate("o/r:Q8_0")) == (old_folder, new_file)
    assert machine.pull("o/r") == [locate("o/r")] == [new_file.parent]
    assert [ref.name for ref in (machine.cache / "models--o--r/refs").iterdir()] == ["main"]


def test_offline_mode_asks_nothing(hub, machine):
    hub.publish("o/r", gguf_files("a.gguf"))
    [line] = machine.refusals("o/r", env={"HF_HUB_OFFLINE": "1"})
    assert ("HF_HUB_OFFLINE" in line, hub.requests) == (True, 0)


def test_a_path_and_a_model_of_ollamas_are_left_as_they_are(hub, machine):
    blob = machine.add_to_ollama("tiny/latest", gguf_bytes())
    latin = os.fsdecode(b"caf\xe9.gguf")
    write_files(machine.home, gguf_files(latin))
    before = fingerprint(machine.home)
    result = machine.run("pull", "tiny", latin, env={"PYTHONIOENCODING": "utf-8:strict"})
    assert (result.returncode, result.stdout) == (0, f"{blob}\n{latin}\n")
    assert result.stderr.splitlines() == [
        "tiny is in Ollama's store, so only ollama pull updates it",
        r"caf\udce9.gguf is a path on this machine, so nothing is downloaded",
    ]
    assert (fingerprint(machine.home), hub.requests) == (before, 0)


def test_a_terminal_gets_a_bar_with_the_name_as_it_is(hub, machine):
    name = "o/r:[bold]a:smile:{0}"
    hub.publish("o/r", gguf_files("[bold]a:smile:{0}.gguf"))
    screen, terminal = pty.openpty()
    shown = b""
    with machine.start("pull", name, stderr=terminal, env={"TERM": "xterm", "COLUMNS": "120"}) as process:
        os.close(terminal)
        with os.fdopen(screen, "rb", buffering=0) as output, suppress(OSError):  # Linux ends it with EIO
            while data := output.read(4096):
                shown += data
    assert process.returncode == 0
    assert (name in shown.decode(), "━" in shown.decode(), b"Downloading" in shown) == (True, True, False)


def test_a_file_name_from_the_hub_cannot_steer_the_terminal(hub, machine):
    hub.publish("o/r", gguf_files("a\x1b]0;title\x07.gguf", "b\nc.gguf"))
    [line] = machine.refusals("o/r:Q8_0")
    assert line.endswith(r"Its tags are: a\x1b]0;title\x07, b\nc")
