"""A log whose reader stalls or leaves."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from tests.support.server import Server, wait_for
from tokometer_exporter.log_buffer import CAPACITY_BYTES

LONG_NAME = "m" * 250
REFUSALS = 2 * CAPACITY_BYTES // 800  # each JSON line has the long name twice, and is about this long

# Each way of writing to standard error writes more than a pipe holds.
NOISY = """
import logging, sys, warnings
import huggingface_hub
from tokometer_exporter.logs import configure_logging, dropped_lines

configure_logging("text")
from transformers.utils import logging as _
for number in range(500):
    text = f"{number} " + "x" * 1000
    for name in ("tokometer", "asyncio", "huggingface_hub", "transformers"):
        logging.getLogger(name).error(text)
    warnings.warn(text)
    print(text, file=sys.stderr)
print(dropped_lines())
"""


class StallingServer(Server):
    """Its log is read only while `reading` is set."""

    def __init__(self, *arguments):
        self.reading = threading.Event()
        self.reading.set()
        super().__init__(*arguments)

    def _read_log(self):
        for line in self.process.stderr:
            self.log.append(line.rstrip("\n"))
            self.reading.wait()

    @contextmanager
    def stalled(self):
        self.reading.clear()
        try:
            yield
        finally:
            self.reading.set()


def refuse(server, count):
    """The ids of that many refused requests."""
    return [server.post("/v1/completions").headers["x-request-id"] for _ in range(count)]


def test_an_unread_log_stops_nothing_and_counts_what_it_drops(tiny_folder, tmp_path):
    folder = tmp_path / LONG_NAME
    folder.mkdir()
    for file in tiny_folder.iterdir():
        (folder / file.name).symlink_to(file)
    with StallingServer(folder, "--log-format", "json") as server:
        server.ready()
        with server.stalled():
            ids = refuse(server, REFUSALS)
            assert server.complete([1, 2], max_tokens=1).status_code == 200
            counted = server.metrics()["tokometer_log_lines_dropped_total",]
        dropped = int(re.search(r"Dropped (\d+) log lines", server.line("Dropped"))[1])
        [after] = refuse(server, 1)
        server.line(after)
        logged = [json.loads(line)["id"] for line in server.lines("Request ")]
        assert logged == [*ids[: len(ids) + 1 - dropped], after]
        assert (counted, len(server.lines("Dropped"))) == (dropped, 1)

        with server.stalled():
            refuse(server, 200)  # more than the pipe holds
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: server.process.poll() is not None)
        assert server.wait() == 0
        assert json.loads(server.log[-1])["outcome"] == "refused"  # the exit cut no line


@pytest.mark.parametrize("pipe", ["unread", "unread and non-blocking", "closed"])
def test_no_library_waits_for_standard_error_and_nor_does_the_exit(pipe):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as reading, os.fdopen(writer, "wb") as writing:
        os.set_blocking(writer, "non-blocking" not in pipe)
        if pipe == "closed":
            reading.close()
        result = subprocess.run(
            [sys.executable, "-c", NOISY], stdout=subprocess.PIPE, stderr=writing, timeout=120, check=True
        )
    assert int(result.stdout) > 0
