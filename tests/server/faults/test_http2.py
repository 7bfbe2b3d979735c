"""Nothing that befalls one HTTP/2 stream costs another its response."""

import json
import socket
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass

import psutil
import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from tests.server.faults.sockets import closed_by
from tests.support.server import engine_paused, serving, stream_payloads, wait_for

ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 65000, "ignore_eos": True, "logit_bias": {"299": -100}}
SHORT = ENDLESS | {"max_tokens": 5}
LARGE_REPLY = {"prompt": "abc" * 300, "max_tokens": 1, "logprobs": 20, "echo": True}
MAX_BODY_BYTES = 300_000
KEY = "secret"
GOAWAY = b"\0\0\x08\x07\0\0\0\0\0" + bytes(8)  # as bytes, since h2 would take no frame after sending it


@dataclass
class Reply:
    status: int | None = None
    headers: dict | None = None
    body: bytes = b""
    ended: bool = False
    reset: int | None = None


class Client:
    """Reads only when asked to, and opens the window of each stream that is not in `stalled`."""

    def __init__(self, server, upgrade=False):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.h2 = H2Connection(H2Configuration(header_encoding="utf-8"))
        self.replies = defaultdict(Reply)
        self.stalled = set()
        self.goaway = None
        if upgrade:
            self._upgrade()
        else:
            self.h2.initiate_connection()
        self.h2.increment_flow_control_window(1 << 30)
        self.flush()

    def _upgrade(self):
        head = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
        self.socket.sendall(head + b"HTTP2-Settings: " + self.h2.initiate_upgrade_connection() + b"\r\n\r\n")
        response = b""
        while not response.endswith(b"\r\n\r\n"):
            response += self.socket.recv(1)
        assert response.startswith(b"HTTP/1.1 101")

    def close(self):
        self.socket.close()

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def begin(self, method, path, headers=(), key=KEY, end=False, flush=True):
        stream = self.h2.get_next_available_stream_id()
        target = [(":method", method), (":path", path), (":scheme", "http"), (":authority", "localhost")]
        self.h2.send_headers(stream, [*target, ("x-api-key", key), *headers], end_stream=end)
        if flush:
            self.flush()
        return stream

    def upload(self, stream, data, end=True):
        while data:
            self.until(lambda: self.h2.local_flow_control_window(stream))
            size = min(self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size)
            self.h2.send_data(stream, data[:size])
            self.flush()
            data = data[size:]
        if end:
            self.h2.end_stream(stream)
            self.flush()

    def get(self, path):
        return self.reply(self.begin("GET", path, end=True))

    def complete(self, body):
        stream = self.begin("POST", "/v1/completions")
        self.upload(stream, json.dumps(body).encode())
        return stream

    def reply(self, stream):
        reply = self.replies[stream]
        self.until(lambda: reply.ended or reply.reset is not None)
        return reply

    def until(self, condition):
        while not condition():
            data = self.socket.recv(1 << 16)
            assert data, "the server closed the connection"
            for event in self.h2.receive_data(data):
                self._note(event)
            if self.goaway is None:
                self.flush()

    def _note(self, event):
        match event:
            case events.ResponseReceived(stream_id=stream):
                self.replies[stream].headers = dict(event.headers)
                self.replies[stream].status = int(dict(event.headers)[":status"])
            case events.DataReceived(stream_id=stream):
                self.replies[stream].body += event.data
                if stream not in self.stalled:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, stream)
            case events.StreamEnded(stream_id=stream):
                self.replies[stream].ended = True
            case events.StreamReset(stream_id=stream):
                self.replies[stream].reset = event.error_code
            case events.ConnectionTerminated():
                self.goaway = event


@pytest.fixture(scope="module")
def server(tiny_folder):
    limits = ("--client-timeout", 2, "--max-body-bytes", MAX_BODY_BYTES)
    with serving(tiny_folder, *limits, "--api-key", KEY) as server:
        yield server
        assert not server.lines("Traceback")


@pytest.fixture
def client(server):
    with closing(Client(server)) as client:
        yield client


@pytest.fixture
def bystander(server, client):
    """A stream that is in flight on the connection throughout the test, and must then end whole."""
    with engine_paused(server):
        stream = client.complete(SHORT | {"stream": True})
        client.until(lambda: client.replies[stream].status)
        yield
    reply = client.reply(stream)
    assert (reply.status, reply.ended) == (200, True)
    assert stream_payloads(reply.body.decode())[-1]["choices"][0]["finish_reason"] == "length"
    assert reply.body.endswith(b"data: [DONE]\n\n")


@pytest.mark.usefixtures("bystander")
def test_a_connection_serves_more_than_a_thousand_requests(client):
    assert {client.get("/health").status for _ in range(1010)} == {200}


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize("with_length", [True, False])
@pytest.mark.parametrize(
    ("path", "key", "early", "status"),
    [("/missing", KEY, 0, 404), ("/tokenize", "wrong", 0, 401), ("/tokenize", KEY, MAX_BODY_BYTES + 1, 413)],
)
def test_a_body_may_arrive_after_its_refusal(client, path, key, early, status, with_length):
    late = 400_000
    stream = client.begin("POST", path, [("content-length", str(early + late))] * with_length, key)
    client.upload(stream, b" " * early, end=False)
    reply = client.reply(stream)
    assert (reply.status, reply.ended) == (status, True)
    client.upload(stream, b" " * late)


@pytest.mark.usefixtures("bystander")
def test_a_body_may_arrive_after_the_timeout(client):
    refused = client.begin("POST", "/missing", [("content-length", "2")])
    stopped = client.begin("POST", "/v1/completions", [("content-length", "2")])
    assert (client.reply(refused).status, client.reply(stopped).status) == (404, 408)
    client.upload(refused, b"{}")
    client.upload(stopped, b"{}")


@pytest.mark.usefixtures("bystander")
def test_a_body_may_end_short_after_its_refusal(client):
    stream = client.begin("POST", "/missing", [("content-length", "1000")])
    assert client.reply(stream).status == 404
    client.upload(stream, b"{")


@pytest.mark.usefixtures("bystander")
def test_a_path_that_is_not_ascii_resets_its_own_stream(client):
    assert client.get("/é").reset == ErrorCodes.PROTOCOL_ERROR


@pytest.mark.usefixtures("bystander")
def test_a_stream_that_neither_reads_nor_is_read_stalls_no_other(client):
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
    stuck = client.begin("POST", "/missing")  # its handler cannot send, and never reads
    for _ in range(65):
        client.h2.send_data(stuck, b" " * 1000)
    other = client.begin("GET", "/health", end=True)
    client.h2.increment_flow_control_window(1000, other)
    client.flush()
    assert client.reply(other).status == 200
    assert client.replies[stuck].reset is None
    assert client.h2.local_flow_control_window(stuck) < 1000
    assert client.reply(stuck).reset == ErrorCodes.CANCEL
    client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 65535})
    client.flush()


def test_a_goaway_lets_the_streams_in_flight_end(server, client):
    with engine_paused(server):
        stream = client.complete(SHORT)
        client.socket.sendall(GOAWAY)
        wait_for(lambda: server.requests("active") == 1)
    assert json.loads(client.reply(stream).body)["usage"]["completion_tokens"] == 5
    client.until(lambda: client.goaway)


def test_a_client_that_reads_after_the_server_has_closed_gets_its_whole_reply(tiny_folder):
    with serving(tiny_folder) as server:
        for count, cause in enumerate(["goaway", "sigterm"], 1):
            with closing(Client(server)) as client:
                client.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 24})
                stream = client.complete(LARGE_REPLY)
                wait_for(lambda count=count: len(server.lines("Request done")) == count)
                if cause == "goaway":
                    client.socket.sendall(GOAWAY)
                else:
                    server.process.terminate()
                wait_for(lambda: closed_by(server, client.socket))
                client.h2.increment_flow_control_window(1)
                client.flush()
                assert json.loads(client.reply(stream).body)["usage"]["completion_tokens"] == 1


def test_streams_that_are_reset_at_once_are_not_served_and_count_against_the_limit(server, client):
    before = server.idle()["requests"]
    for _ in range(250):
        stream = client.begin("POST", "/v1/completions", flush=False)
        client.h2.reset_stream(stream)
    assert client.get("/health").reset == ErrorCodes.REFUSED_STREAM
    wait_for(lambda: client.get("/health").status == 200)
    assert server.idle()["requests"] == before


def test_another_connection_is_served_among_a_hundred_streams(server, client):
    front = psutil.Process(server.process.pid)
    with closing(Client(server)) as other:
        assert (client.get("/health").status, other.get("/health").status) == (200, 200)
        before = server.idle()["requests"]["refused"]
        front.suspend()
        try:
            streams = [client.begin("POST", "/v1/completions", end=True, flush=False) for _ in range(100)]
            client.flush()
            stats = other.begin("GET", "/v1/stats", end=True)
        finally:
            front.resume()
        assert json.loads(other.reply(stats).body)["requests"]["refused"] < before + 50
    assert {client.reply(stream).status for stream in streams} == {400}
    assert server.idle()["requests"]["refused"] == before + 100


def test_a_reset_aborts_only_its_own_request(server, client):
    before = server.idle()["requests"]
    with engine_paused(server):
        dropped, kept = client.complete(ENDLESS), client.complete(SHORT)
        wait_for(lambda: server.requests("active") == 2)
        client.h2.reset_stream(dropped, ErrorCodes.CANCEL)
        client.flush()
    assert client.reply(kept).status == 200
    after = server.idle()["requests"]
    assert (after["aborted"], after["completed"]) == (before["aborted"] + 1, before["completed"] + 1)


def test_a_stream_that_gets_no_window_is_aborted(server, client):
    stream = client.complete(ENDLESS | {"stream": True})
    client.stalled.add(stream)
    reply = client.reply(stream)
    assert (reply.status, reply.ended) == (200, False)
    assert server.done(reply.headers["x-request-id"])["finish"] == "aborted"


def test_a_hang_up_aborts_every_stream_and_frees_the_descriptor(server, client):
    aborted = server.idle()["requests"]["aborted"]
    address = client.socket.getsockname()
    with engine_paused(server):
        client.complete(ENDLESS)
        client.complete(ENDLESS | {"stream": True})
        wait_for(lambda: server.requests("active") == 2)
        client.close()
        wait_for(lambda: address not in server.peers())
    assert server.idle()["requests"]["aborted"] == aborted + 2


def test_bodies_larger_than_the_window_pass_both_ways(client):
    body = SHORT | {"max_tokens": 50, "n": 8, "logprobs": 20, "padding": "a" * 250_000}
    reply = client.reply(client.complete(body))
    assert len(reply.body) > 65535
    assert json.loads(reply.body)["usage"]["completion_tokens"] == 400


def test_an_upgraded_connection_is_served_and_told_when_it_closes(server):
    with closing(Client(server, upgrade=True)) as client:
        assert (client.reply(1).status, client.get("/health").status) == (200, 200)
        client.until(lambda: client.goaway)
        assert (client.goaway.error_code, client.goaway.last_stream_id) == (ErrorCodes.NO_ERROR, 3)
