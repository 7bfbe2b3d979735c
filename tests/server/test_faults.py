"""Overload, crashes and shutdown, injected into real processes."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.apis import PATHS, error_message, request_body
from tests.support.server import Server, gone, parse_done, serving, stream_payloads, wait_for

ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 65000, "ignore_eos": True, "logit_bias": {"299": -100}}
WORDY_STREAM = {"stream": True, "logprobs": 20, "max_tokens": 45000}  # within --max-reply-tokens


@pytest.fixture(scope="module")
def server(tiny_folder):
    with serving(
        tiny_folder, "--max-batch", 1, "--max-queue", 12, "--step-timeout", 8, "--client-timeout", 2
    ) as server:
        yield server


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def healthy(server):
    return wait_for(lambda: server.http.get("/health").status_code == 200)


def test_a_full_queue_refuses_at_once_and_serves_the_rest_in_order(server, pool):
    with server.connection("/v1/completions", ENDLESS):
        wait_for(lambda: server.requests("running") == 1)
        queued = []
        for count in range(1, 13):
            queued.append(pool.submit(server.complete, max_tokens=2))
            wait_for(lambda count=count: server.requests("waiting") == count)
        for path in PATHS:
            refused = server.post(path, **request_body(path, "Hi", 2, True))
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert "--max-queue" in error_message(path, refused.json())
        assert server.http.get("/health").status_code == 200
        assert server.metrics()["tokometer_oldest_waiting_age_seconds",] > 0
    ids = [future.result().json()["id"] for future in queued]
    assert [entry["id"] for entry in server.http.get("/v1/requests?limit=12").json()["entries"]] == ids


def test_a_client_that_stops_reading_is_dropped(server):
    before = server.idle()["requests"]["aborted"]
    with server.connection("/v1/completions", ENDLESS | WORDY_STREAM) as client:
        wait_for(lambda: server.requests("aborted") == before + 1)
        server.idle()
        address = client.getsockname()
        wait_for(lambda: address not in server.peers())


def test_a_body_that_stops_arriving_is_refused(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        assert client.recv(12) == b"HTTP/1.1 408"
    assert server.line("Request refused: 408 request_timeout")


def test_non_finite_logits_end_only_their_request(server):
    engine, response = server.engine, server.complete([1, 299])
    assert (response.status_code, response.json()["error"]["code"]) == (500, "generation_failed")
    assert server.done(response.headers["x-request-id"])["finish"] == "failed"
    assert (server.complete().status_code, server.engine) == (200, engine)


def test_a_grammar_that_fails_on_the_way_ends_only_its_request(server):
    # It compiles, but no token can follow: each branch needs a longer parse than llguidance allows.
    wide = {
        "anyOf": [{"type": "array", "prefixItems": [{"type": "null"}, {"const": n}]} for n in range(3000)]
    }
    engine, response = server.engine, server.complete(response_format={"type": "json_schema", "schema": wide})
    assert response.status_code == 500
    assert "the grammar failed" in response.json()["error"]["message"]
    assert (server.complete().status_code, server.engine) == (200, engine)


def test_a_dead_engine_fails_requests_in_their_apis_shape_and_restarts(server, pool):
    before, restarts = server.idle(), server.metrics()["tokometer_engine_restarts_total",]
    server.engine.suspend()
    asked = {
        (path, stream): pool.submit(server.post, path, **request_body(path, "Hi", 9, stream))
        for path in PATHS
        for stream in (False, True)
    }
    wait_for(lambda: server.requests("active") == len(asked))
    server.engine.kill()
    for (path, stream), future in asked.items():
        response = future.result()
        assert response.status_code == (200 if stream else 500)
        assert "engine stopped" in error_message(path, stream_payloads(response.text)[-1])
        assert server.done(response.headers["x-request-id"])["finish"] == "failed"
    assert server.http.get("/health").json()["status"] == "restarting"
    assert server.complete().status_code == 503

    healthy(server)
    assert server.complete(max_tokens=3, ignore_eos=True).status_code == 200
    after = server.stats()
    assert after["instance_id"] == before["instance_id"]
    assert after["requests"]["failed"] == before["requests"]["failed"] + len(asked)
    assert after["requests"]["completion_tokens_total"] == before["requests"]["completion_tokens_total"] + 3
    assert server.metrics()["tokometer_engine_restarts_total",] == restarts + 1


def test_a_hung_engine_is_replaced(server):
    hung = server.engine
    hung.suspend()
    assert server.complete().status_code == 500
    assert "Restarting the engine" in server.line("finished no step in 8 s")
    healthy(server)
    assert gone(hung)
    assert server.complete().status_code == 200


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/completions", "/tokenize", "/v1/messages/count_tokens"]
)
def test_a_huge_prompt_is_refused_before_all_of_it_is_tokenised(server, path):
    text = "word " * 1_000_000
    body = (
        {"messages": [{"role": "user", "content": text}]}
        if "chat" in path or "messages" in path
        else {"prompt": text}
    )
    response = server.post(path, **body)
    assert (response.status_code, "has over 131072 tokens" in response.text) == (400, True)


def test_killing_the_front_leaves_no_orphan(tiny_folder):
    with Server(tiny_folder) as server:
        # While it loads, the engine is not yet reading its socket.
        [engine] = wait_for(server.engines)
        server.process.kill()
        assert wait_for(lambda: gone(engine))


def test_sigterm_drains_logs_each_request_and_exits_0(tiny_folder, pool):
    with serving(tiny_folder, "--shutdown-timeout", 4) as server, ExitStack() as clients:
        engine = server.engine
        engine.suspend()
        short = pool.submit(server.complete, max_tokens=5, ignore_eos=True)
        endless = pool.submit(server.complete, **ENDLESS, stream=True)
        clients.enter_context(server.connection("/v1/completions", ENDLESS | WORDY_STREAM))
        wait_for(lambda: server.requests("active") == 3)
        for process in (server.process, engine):  # as a service manager does
            process.send_signal(signal.SIGTERM)
        server.line("Shutting down")
        assert (server.complete().status_code, server.http.get("/health").json()) == (
            503,
            {"status": "stopping"},
        )
        engine.resume()
        assert short.result().json()["usage"]["completion_tokens"] == 5
        assert "shutting down" in stream_payloads(endless.result().text)[-1]["error"]["message"]
        assert server.wait() == 0
        assert sorted(parse_done(line)["finish"] for line in server.lines("Request done")) == [
            "failed",
            "failed",
            "length",
        ]
        assert gone(engine)
        assert not server.lines("Traceback")


def test_a_second_signal_exits_at_once(tiny_folder):
    with (
        serving(tiny_folder, "--shutdown-timeout", 9999) as server,
        server.connection("/v1/completions", ENDLESS),
    ):
        engine = server.engine
        wait_for(lambda: server.requests("running") == 1)
        server.process.send_signal(signal.SIGINT)
        server.line("Shutting down")
        server.process.send_signal(signal.SIGINT)
        assert server.wait() == 130
        assert len(server.lines("finish failed")) == 1
        assert wait_for(lambda: gone(engine))
