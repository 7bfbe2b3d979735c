"""Runs otel-tui, which is the OpenTelemetry Collector's OTLP receiver with a terminal for its output."""

import os
import socket
import tempfile
from contextlib import contextmanager, suppress

from tests.monitoring.tools import run, tool
from tests.support.server import wait_for

TOKEN = "collector-secret"


class Receiver:
    def __init__(self, control_socket, ports):
        self._control_socket = control_socket
        self._ports = ports

    def tmux(self, *arguments):
        return run("tmux", "-u", "-f", os.devnull, "-S", self._control_socket, *arguments)

    def screen(self):
        return self.tmux("capture-pane", "-p")

    def variables(self, protocol):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_HEADERS": f"authorization=Bearer%20{TOKEN}",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }


def listens(port):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def receiving():
    with socket.create_server(("127.0.0.1", 0)) as http, socket.create_server(("127.0.0.1", 0)) as grpc:
        ports = {"http/protobuf": http.getsockname()[1], "grpc": grpc.getsockname()[1]}
    command = [
        *("env", f"AUTH_TOKEN={TOKEN}", tool("otel-tui"), "--disable-internal-metrics", "--host=127.0.0.1"),
        f"--http={ports['http/protobuf']}",
        f"--grpc={ports['grpc']}",
    ]
    with tempfile.TemporaryDirectory() as folder:  # pytest's paths can be too long for a socket
        receiver = Receiver(f"{folder}/tmux", ports)
        receiver.tmux("new-session", "-d", "-x", "260", "-y", "100", *command)
        try:
            wait_for(lambda: all(map(listens, ports.values())))
            yield receiver
        finally:
            receiver.tmux("kill-session")
