"""Runs a private server for as long as a command needs it."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click


def await_url(log: Iterator[str]) -> str:
    """The server's URL, once it is ready. Until then, pass on what it says."""
    url = ""
    for line in log:
        message: str = json.loads(line)["message"] if line.startswith("{") else line.rstrip()
        if message.startswith("Ready"):
            return url
        if message.startswith("Listening on "):
            url = message.removeprefix("Listening on ")
        elif message:
            click.echo(message, err=True)
    raise click.ClickException("the server did not start")


def flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={value}"


@contextmanager
def local_server(model: str, options: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """Yields the server's URL and process id. `options` are those of `tokometer serve`."""
    flags = [flag(name.replace("_", "-"), value) for name, value in options.items() if value is not None]
    command = [
        sys.executable,
        "-P",
        "-m",
        "tokometer",
        "serve",
        "--port=0",
        "--log-format=json",
        "--history=off",  # a benchmark's requests are not the user's traffic
        *flags,
        "--",
        model,
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TOKOMETER_")}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        drain = threading.Thread(target=server.stderr.readlines)  # or the server would drop its lines
        try:
            url = await_url(server.stderr)
            drain.start()
            yield url, server.pid
        finally:
            server.terminate()
            if drain.is_alive():
                drain.join()
