"""Runs `tokometer-exporter watch` as a user would, and scripted engines for it to watch."""

import json
import select
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from tests.support.server import Server, wait_for

EVENTS = "text/event-stream"
LINES = "application/x-ndjson"


class Watcher(Server):
    subcommand = "watch"

    def __init__(self, *arguments, env=None, **options):
        command = (sys.executable, "-m", "tokometer_exporter")
        super().__init__(
            *arguments, env={"TOKOMETER_INTERVAL": "0.05"} | (env or {}), command=command, **options
        )
        self.history_path = self.history_path.with_name("watch-0.db")

    def entries(self, count):
        """Those of /v1/requests, once there are so many."""

        def enough():
            entries = self.http.get("/v1/requests").json()["entries"]
            return len(entries) >= count and entries

        entries = wait_for(enough)
        assert len(entries) == count
        return entries

    def reaches(self, **wanted):
        """The `requests` of /v1/stats, once they have these values."""
        with suppress(AssertionError):
            wait_for(lambda: wanted.items() <= self.stats()["requests"].items(), 30)
        found = self.stats()["requests"]
        assert {name: found.get(name) for name in wanted} == wanted
        return found

    def sees_engine(self, up):
        wait_for(lambda: self.stats()["watch"].get("up") is up)


@contextmanager
def watching(*arguments, **options):
    with Watcher(*arguments, **options) as watcher:
        yield watcher.ready()


@contextmanager
def watching_a_pipe(*arguments):
    """Yields the watcher, and the binary pipe to its standard input."""
    with watching("--log", "-", *arguments, stdin=subprocess.PIPE) as watcher, watcher.process.stdin as pipe:
        yield watcher, pipe.buffer


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def sse(*events):
    """Each as a server-sent event of compact JSON. A string is sent as it is."""
    texts = (each if isinstance(each, str) else json.dumps(each, separators=(",", ":")) for each in events)
    return [f"data: {text}\n\n".encode() for text in texts]


@dataclass
class Answer:
    """`body` is bytes, or an iterable of pieces that are sent as chunks. A piece of None breaks off."""

    body: object = b""
    status: int = 200
    content_type: str = "application/json"
    headers: list = field(default_factory=list)


@dataclass
class Call:
    method: str
    target: str
    headers: object
    body: bytes
    connection: socket.socket

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))

    @property
    def json(self):
        return json.loads(self.body)

    def was_hung_up_on(self):
        readable, _, _ = select.select([self.connection], [], [], 0)
        return bool(readable) and not self.connection.recv(1, socket.MSG_PEEK)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections.add(self.connection)

    def read_body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def answer(self):
        call = Call(self.command, self.path, self.headers, self.read_body(), self.connection)
        answer = self.server.engine.answer(call)
        self.send_response_only(answer.status)
        for name, value in [("Content-Type", answer.content_type), *answer.headers]:
            self.send_header(name, value)
        if isinstance(answer.body, bytes):
            self.send_header("Content-Length", len(answer.body))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else answer.body)
            return
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in answer.body:
            if piece is None:
                self.close_connection = True
                return
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_OPTIONS = answer


class HttpServer(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # a watcher may hang up at any time
            super().handle_error(request, client_address)


class StandIn:
    """An engine on a real socket, which can stop and start again on the same port.

    `routes` has, by path, an Answer, a value to send as JSON, or a function of the Call that gives either.
    """

    def __init__(self, routes=None):
        self.routes = routes or {}
        self.calls = []
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._server = None

    def answer(self, call):
        self.calls.append(call)
        answer = self.routes.get(call.path, Answer(b'{"error":"no such route"}', 404))
        answer = answer(call) if callable(answer) else answer
        return answer if isinstance(answer, Answer) else Answer(json.dumps(answer).encode())

    def calls_to(self, path):
        return [call for call in list(self.calls) if call.path == path]

    def start(self):
        self._server = HttpServer(("127.0.0.1", self.port), Handler)
        self._server.engine = self
        self._server.connections = set()
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()
        return self

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            for connection in list(self._server.connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        self._server = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
