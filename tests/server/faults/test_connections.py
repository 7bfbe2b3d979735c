"""HTTP/1 clients that leave, linger or come in crowds."""

import http.client
import json
import resource
import select
import socket
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.server.faults.sockets import closed_by
from tests.support.server import engine_paused, serving, stream_payloads, wait_for

ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 65000, "ignore_eos": True, "logit_bias": {"299": -100}}
SHORT = ENDLESS | {"max_tokens": 2}
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
CHUNKED = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"  # with empty settings
SHORTAGE = "Out of file descriptors"


@pytest.fixture(scope="module")
def server(tiny_folder):
    """No timeout closes its connections."""
    with serving(tiny_folder, "--client-timeout", 9999) as server:
        yield server
        assert not server.lines("Traceback")


@pytest.fixture(scope="module")
def impatient(tiny_folder):
    with serving(tiny_folder, "--client-timeout", 1) as server:
        yield server
        assert not server.lines("Traceback")


def connect(server, sent=b""):
    client = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    client.sendall(sent)
    return client


def completion(body, headers="", path="/v1/completions"):
    payload = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(payload)}\r\n"
    return f"{head}{headers}\r\n{payload}".encode()


def status(client):
    """Reads one whole response."""
    with http.client.HTTPResponse(client) as response:
        response.begin()
        response.read()
        return response.status


def read_to_end(client):
    received = b""
    with suppress(ConnectionResetError):
        while data := client.recv(1 << 16):
            received += data
    return received


def readable(client, seconds=0):
    return bool(select.select([client], [], [], seconds)[0])


def open_files(server):
    return psutil.Process(server.process.pid).num_fds()


@contextmanager
def file_limit(server, limit):
    before = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("sent", [b"", HEALTH[:9], HEALTH, completion(SHORT)[:-5], PREFACE])
def test_a_connection_that_its_client_closes_frees_its_descriptor(server, sent):
    before = open_files(server)
    for _ in range(50):
        with connect(server, sent) as client:
            if sent in (HEALTH, PREFACE):
                client.recv(1 << 16)
    with connect(server, HEALTH) as last:  # so all the others have been accepted
        assert status(last) == 200
    wait_for(lambda: open_files(server) <= before, 30)


@pytest.mark.parametrize(
    ("headers", "after"),
    [
        ("", b""),
        ("", b"\r\n"),
        ("", HEALTH),
        ("", HEALTH * 100_000),
        ("Connection: close\r\n", b"\r\n"),
        ("Connection: Upgrade\r\nUpgrade: h2c\r\n", b""),
    ],
    ids=["plain", "crlf", "pipelined", "flood", "last request", "upgrade"],
)
def test_a_hang_up_aborts_the_request_whatever_came_after_it(server, headers, after):
    aborted = server.idle()["requests"]["aborted"]
    before = open_files(server)
    with engine_paused(server):
        with connect(server, completion(ENDLESS, headers) + after) as client:
            wait_for(lambda: server.requests("active") == 1)
            assert not readable(client)
        wait_for(lambda: open_files(server) <= before, 30)  # this does not wait for the engine
    assert server.idle()["requests"]["aborted"] == aborted + 1


def streamed_tokens(client):
    """Reads one whole stream of a completion with log-probabilities. The choices follow each other."""
    with http.client.HTTPResponse(client) as response:
        response.begin()
        chunks = stream_payloads(response.read().decode())
    return tokens_of([choice for chunk in chunks for choice in chunk["choices"]])


def tokens_of(choices):
    in_order = sorted(choices, key=lambda choice: choice["index"])
    return [token for choice in in_order if choice["logprobs"] for token in choice["logprobs"]["tokens"]]


def test_a_stream_that_backs_up_loses_nothing_and_its_connection_is_used_again(server):
    # Small pieces, and more of them than the kernel's buffers hold.
    body = ENDLESS | {"max_tokens": 2000, "n": 4, "logprobs": 20, "temperature": 1, "seed": 1}
    expected = tokens_of(server.post("/v1/completions", **body).json()["choices"])
    completed = server.idle()["requests"]["completed"]
    with server.connection("/v1/completions", body | {"stream": True}) as client:
        wait_for(lambda: server.requests("completed") > completed)
        assert streamed_tokens(client) == expected
        client.sendall(HEALTH)
        assert status(client) == 200


def test_a_stream_to_an_http_1_0_client_is_not_chunked(server):
    sent = completion(SHORT | {"max_tokens": 200, "stream": True}).replace(b"HTTP/1.1", b"HTTP/1.0")
    with connect(server, sent) as client:
        _, body = read_to_end(client).split(b"\r\n\r\n", 1)
    assert all(line.startswith(b"data: ") for line in body.splitlines() if line)
    assert body.endswith(b"data: [DONE]\n\n")


def test_a_stream_that_waits_for_the_engine_uses_up_none_of_the_clients_time(impatient):
    with ExitStack() as clients:
        with engine_paused(impatient):
            sent = completion(SHORT | {"stream": True, "logprobs": 0})
            client = clients.enter_context(connect(impatient, sent))
            assert readable(client, 60)
            for _ in range(2):  # each is closed after a --client-timeout
                with connect(impatient) as silent:
                    read_to_end(silent)
        assert len(streamed_tokens(client)) == SHORT["max_tokens"]


def test_empty_lines_between_requests_are_ignored(server):
    with connect(server) as client:
        for sent in (b"\r\n" + HEALTH, completion(SHORT) + b"\r\n", HEALTH, b"\r\n\r\n" + HEALTH):
            client.sendall(sent)
            assert status(client) == 200


def test_pipelined_requests_are_answered_in_order(server):
    missing = b"GET /missing HTTP/1.1\r\nHost: localhost\r\n\r\n"
    sent = completion(SHORT) + b"\r\n" + missing + completion({}) + completion(SHORT, "Connection: close\r\n")
    with connect(server, sent) as client:
        responses = read_to_end(client).split(b"HTTP/1.1 ")[1:]
    assert [int(response[:3]) for response in responses] == [200, 404, 400, 200]


def test_a_client_that_pipelines_too_much_gets_its_current_response(server):
    with engine_paused(server):
        client = connect(server, completion(SHORT) + HEALTH * 400_000)  # more than the kernel would hold
    with client:
        assert status(client) == 200


@pytest.mark.parametrize(
    "sent", [HEALTH, completion({"prompt": "hi"}, path="/tokenize")], ids=["get", "post"]
)
def test_a_client_that_closes_only_its_own_side_gets_a_quick_answer(server, sent):
    with connect(server, sent) as client:
        assert status(client) == 200  # the first call may be slow
        client.sendall(sent)
        client.shutdown(socket.SHUT_WR)
        assert read_to_end(client).startswith(b"HTTP/1.1 200")


def test_input_after_the_last_request_does_not_cost_a_late_reader_its_reply(server):
    body = {"prompt": "abc" * 300, "max_tokens": 1, "logprobs": 20, "echo": True}
    with connect(server, completion(body, "Connection: close\r\n")) as client:
        wait_for(lambda: closed_by(server, client))
        client.sendall(b"\r\n")
        assert status(client) == 200


@pytest.mark.parametrize(("lines", "expected"), [(250, 200), (300, 431), (16_000, 431)])
def test_a_head_has_a_limited_number_of_lines(server, lines, expected):
    with connect(server, HEALTH[:-2] + b"a:\r\n" * lines + b"\r\n") as client:
        assert status(client) == expected


def test_a_trailer_has_a_limited_number_of_lines(server):
    with connect(server, CHUNKED + b"0\r\n" + b"a:\r\n" * 300 + b"\r\n") as client:
        assert status(client) == 431


def test_a_small_request_passes_a_crowd_that_sent_tiny_chunks_before_it(server):
    front = psutil.Process(server.process.pid)
    with ExitStack() as stack:
        *crowd, small = [stack.enter_context(connect(server, HEALTH)) for _ in range(41)]
        assert {status(client) for client in (*crowd, small)} == {200}
        front.suspend()
        try:
            for client in crowd:  # each is refused as soon as its last chunk is parsed
                client.sendall(CHUNKED + b"1\r\n \r\n" * 2500 + b"not a chunk\r\n")
            small.sendall(HEALTH)
        finally:
            front.resume()
        assert status(small) == 200
        assert sum(readable(client) for client in crowd) < len(crowd) // 2
        assert {status(client) for client in crowd} == {400}


def test_connections_that_bring_no_request_are_closed_and_one_that_waits_is_not(impatient):
    websocket = HEALTH[:-2] + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    openings = [b"", b"\r\n", HEALTH[:9], HEALTH, HEALTH + HEALTH[:9], PREFACE[:20], PREFACE, websocket]
    with ExitStack() as stack:
        with engine_paused(impatient):
            waiting = stack.enter_context(connect(impatient, completion(SHORT)))
            for client in [stack.enter_context(connect(impatient, sent)) for sent in openings]:
                read_to_end(client)
        assert status(waiting) == 200


@pytest.mark.parametrize("requests_before", [0, 1])
def test_a_head_that_trickles_gains_no_time(impatient, requests_before):
    with connect(impatient, HEALTH * requests_before) as client:
        if requests_before:
            assert status(client) == 200
        with suppress(ConnectionError):
            for byte in HEALTH[:-2] + b"Padding: " + b"a" * 200 + b"\r\n\r\n":
                client.sendall(bytes([byte]))
                if readable(client, 0.1):
                    break
        assert read_to_end(client) == b""


def test_at_the_limit_idle_connections_give_way_oldest_first(server):
    with ExitStack() as stack, file_limit(server, 128):
        with engine_paused(server):
            waiting = stack.enter_context(connect(server, completion(SHORT)))
            crowd = []
            for _ in range(130):
                crowd.append(stack.enter_context(connect(server, HEALTH)))
                assert status(crowd[-1]) == 200
            closed = [readable(client) for client in crowd]
            assert (closed[0], closed[-1]) == (True, False)
            assert closed == sorted(closed, reverse=True)
            assert ("tokometer_process_resident_memory_bytes", "front") in server.metrics()
        assert status(waiting) == 200
    assert len(server.lines(SHORTAGE)) == 1


def test_at_the_limit_busy_connections_are_kept_and_new_ones_wait(impatient):
    with ExitStack() as stack, file_limit(impatient, 96):
        with engine_paused(impatient):
            crowd = [stack.enter_context(connect(impatient, completion(SHORT))) for _ in range(100)]
            impatient.line(SHORTAGE)
            assert not any(readable(client) for client in crowd)
            assert open_files(impatient) < 96 // 2
        for client in crowd:
            assert status(client) == 200
            client.close()
    assert len(impatient.lines(SHORTAGE)) == 1


def test_at_the_limit_a_request_that_waits_to_be_parsed_is_not_taken_for_idle(tiny_folder):
    head = CHUNKED.replace(b"Host:", b"Connection: close\r\nHost:")
    slow_to_parse = head + b"1\r\n \r\n" * 2500 + b"2\r\n{}\r\n0\r\n\r\n"
    with serving(tiny_folder) as server, ExitStack() as stack, file_limit(server, 256):
        crowd = [stack.enter_context(connect(server, slow_to_parse)) for _ in range(250)]
        assert {status(client) for client in crowd} == {400}
        assert server.lines(SHORTAGE)


def test_with_no_descriptor_at_all_the_server_goes_on_and_recovers(server):
    scrape = HEALTH.replace(b"/health", b"/metrics")
    with ExitStack() as stack:
        with engine_paused(server):
            waiting = stack.enter_context(connect(server, completion(SHORT) + scrape))
            wait_for(lambda: server.requests("active") == 1)
            with file_limit(server, 3):
                late = stack.enter_context(connect(server, HEALTH))
                server.line(SHORTAGE)
                server.engine.resume()
                responses = b""
                while responses.count(b"HTTP/1.1 ") < 2:
                    responses += waiting.recv(1 << 16) or pytest.fail("the connection was closed")
                assert responses.count(b"HTTP/1.1 200") == 2
                assert not readable(late)
        assert status(late) == 200
    assert len(server.lines(SHORTAGE)) == 1
