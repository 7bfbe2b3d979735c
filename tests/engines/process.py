"""Runs a real engine, which can be restarted on its port, and sends it the same traffic as the others."""

import os
import subprocess
from contextlib import suppress

import httpx
import psutil

from tests.support.server import stream_payloads, wait_for
from tests.support.watching import free_port

# Long enough to fill a block of vLLM's cache.
MESSAGES = [{"role": "user", "content": "Answer at length. " * 36 + "Why is the sky blue?"}]


class RealEngine:
    """`{port}` in the command or the variables is filled in. Each start replaces the log, as `>` does."""

    def __init__(self, command, log, health="/health", env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = log
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self._command = [str(word).format(port=self.port) for word in command]
        self._env = os.environ | {
            name: str(value).format(port=self.port) for name, value in (env or {}).items()
        }
        self._health = health

    def start(self):
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, env=self._env)
        wait_for(self._answers, 300)

    def stop(self):
        for process in [*psutil.Process(self._process.pid).children(recursive=True), self._process]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, self.log.read_text()
        with suppress(httpx.TransportError):
            return self.http.get(self._health).is_success

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.http.close()
        self.stop()


def last_event(response):
    """Or the whole body."""
    return stream_payloads(response.raise_for_status().text)[-1]


def hang_up(http, path, **body):
    with http.stream("POST", path, json=body | {"stream": True}) as response:
        lines = response.raise_for_status().iter_lines()
        for _ in range(6):
            next(lines)


def shape_of(response):
    """The fields of a stream's first and last events."""
    events = stream_payloads(response.raise_for_status().text)
    return [sorted(event) for event in (events[0], *events[-2:])]
