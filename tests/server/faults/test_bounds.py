"""What one request can force on the threads and the memory that all requests share."""

import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.support.checkpoints import byte_tokenizer
from tests.support.server import engine_paused, serving, stream_payloads, wait_for

MEGABYTE = 1 << 20
BODY_BYTES = 8 * MEGABYTE
MAX_QUEUE = 40
REPLY_TOKENS = 50_000
OURS = {"Authorization": "Bearer ours"}
THEIRS = "Authorization: Bearer theirs\r\n"
[LETTER] = byte_tokenizer().encode("a")
REPEATS = {"logit_bias": {LETTER: 100}}
USER = {"role": "user", "content": "Hi"}
# Each mark in it costs the tokenizer a piece of its own.
SLOW_CHAT = {"messages": [{"role": "user", "content": "<|end|>" * 36_000}]}


@contextmanager
def keyed_server(folder, keys, *arguments):
    keys.write_text("ours = ours\ntheirs = theirs\n")
    with serving(folder, "--api-key-file", keys, *arguments) as server:
        server.http.headers.update(OURS)
        yield server


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    limits = ("--max-queue", MAX_QUEUE, "--max-reply-tokens", REPLY_TOKENS)
    with keyed_server(tiny_folder, keys, *limits) as server:
        yield server
        assert not server.lines("Traceback")


@pytest.fixture(scope="module")
def keyless(tiny_folder):
    limits = ("--max-total-body-bytes", MEGABYTE, "--client-timeout", 5, "--max-reply-tokens", 5000)
    with serving(tiny_folder, *limits) as server:
        yield server
        assert not server.lines("Traceback")


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


def preparing(server):
    return server.metrics()[("tokometer_requests_preparing",)]


def answered(clients):
    return select.select(clients, [], [], 0)[0]


def status_of(client):
    return int(client.recv(65536).split()[1])


@contextmanager
def unfinished_body(server, length, sent, headers=""):
    head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {length}\r\n{headers}\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=120) as client:
        client.sendall(head.encode() + b" " * sent)
        yield client


def is_refused_at_once(server, length):
    """It sends no body, and so takes no room from one that is still arriving."""
    with unfinished_body(server, length, 0) as client:
        return bool(select.select([client], [], [], 0.2)[0])


def resident_bytes(server):
    return psutil.Process(server.process.pid).memory_info().rss


def test_stop_strings_that_begin_alike_hold_up_nobody_and_lose_no_text(server):
    stops = [("a" * (1022 - 8 * number) + "b").ljust(1024, "c") for number in range(63)]
    with ThreadPoolExecutor() as pool:
        heavy = pool.submit(server.complete, stop=[*stops, "b" * 1024], max_tokens=6000, n=2, **REPEATS)
        wait_for(lambda: server.requests("active"))
        # A front that fell behind the engine would read each of these after ever more of the other's tokens.
        for _ in range(40):
            assert server.complete(max_tokens=1).is_success
        assert not heavy.done()
    assert [choice["text"] for choice in heavy.result().json()["choices"]] == ["a" * 6000] * 2
    [choice] = server.complete(stop=[*stops, "a" * 1024], max_tokens=1100, **REPEATS).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


@pytest.mark.parametrize(
    "body",
    [
        {"n": 128, "max_tokens": 200, "logprobs": 20},
        {"n": 128, "max_tokens": 0, "echo": True, "prompt": [1] * 400},
        {"n": 128, "max_tokens": -1, "min_tokens": 400},
    ],
)
def test_a_reply_over_the_limit_is_refused_up_front(server, body):
    response = server.complete(**body)
    assert error_of(response) == (400, "reply_too_large")
    assert f"{REPLY_TOKENS} (--max-reply-tokens)" in response.text


def test_others_are_answered_while_a_reply_of_half_a_million_scores_is_written(tiny_folder):
    body = {"prompt": "a", "n": 128, "max_tokens": 200, "logprobs": 20, **REPEATS}
    with (
        serving(tiny_folder) as server,
        server.http.stream("POST", "/v1/completions", json=body) as response,
        ThreadPoolExecutor() as pool,
    ):
        assert "content-length" not in response.headers  # it began before it had all been made
        reading = pool.submit(response.read)
        for _ in range(5):
            assert server.http.get("/health").is_success
        assert not reading.done()
        choices = json.loads(reading.result())["choices"]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [200] * 128


def test_a_request_without_max_tokens_gets_as_many_as_fit(server):
    reply = server.chat(max_tokens=None, n=64, top_logprobs=20, ignore_eos=True).json()
    assert {len(choice["logprobs"]["content"]) for choice in reply["choices"]} == {REPLY_TOKENS // 64 // 22}
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"length"}


def test_a_long_scored_echo_is_the_same_whole_and_streamed(server):
    body = {"prompt": "abc" * 500, "echo": True, "max_tokens": 2, "logprobs": 10, "n": 2}
    whole = server.complete(**body)
    assert "content-length" not in whole.headers
    chunks = [chunk["choices"][0] for chunk in stream_payloads(server.complete(stream=True, **body).text)]
    for choice in whole.json()["choices"]:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        for name in ("tokens", "text_offset"):
            streamed = [item for chunk in own if chunk["logprobs"] for item in chunk["logprobs"][name]]
            assert streamed == choice["logprobs"][name]
        assert len(choice["logprobs"]["top_logprobs"]) == 1502


def test_a_large_response_is_streamed_and_stored_whole(server):
    metadata = {"numbers": list(range(100_000))}
    body = {"input": "Hi", "metadata": metadata, "top_logprobs": 20, "max_output_tokens": 200, "seed": 1}
    events = stream_payloads(server.post("/v1/responses", stream=True, **body).text)
    response = events[-1]["response"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert response["metadata"] == metadata
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    [part] = response["output"][-1]["content"]
    assert part["logprobs"] == [entry for delta in deltas for entry in delta["logprobs"]] != []
    assert server.http.get(f"/v1/responses/{response['id']}").json() == response


def test_unsent_log_probabilities_are_bounded_in_total(keyless):
    body = {"max_tokens": 220, "logprobs": 20, "ignore_eos": True}
    with ThreadPoolExecutor(8) as pool:
        with engine_paused(keyless):
            pending = [pool.submit(keyless.complete, **body) for _ in range(8)]
            wait_for(lambda: keyless.requests("active") == 8)
        responses = [each.result() for each in pending]
    assert {error_of(response) for response in responses if response.is_error} == {(429, "replies_full")}
    assert any(response.is_success for response in responses)
    assert keyless.complete(**body).is_success


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"unknown": [json.loads("[" * 60 + "]" * 60)] * 60_000}, "131072 arrays and objects"),
        ({"logit_bias": {f"x{key}": "x" for key in range(60_000)}}, "at most 4096 items"),
        (
            {"tools": [{"function": {"name": "f", "parameters": {"enum": [0.1] * 70_000}}}]},
            "65536 JSON values",
        ),
        (
            {
                "messages": [
                    {
                        "role": "assistant",
                        "tool_calls": [
                            {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 40_000})}}
                        ]
                        * 4,
                    }
                ]
            },
            "arguments of tool calls holds more than 131072",
        ),
    ],
    ids=range(4),
)
def test_a_body_of_too_many_values_is_refused(server, body, said):
    response = server.chat(**body)
    assert error_of(response) == (400, "limit_exceeded")
    assert said in response.text


@pytest.mark.parametrize("arguments", ["[" + "1," * 70_000, "1 " * 140_000], ids=["commas", "spaces"])
def test_arguments_that_are_no_json_are_counted_too(server, arguments):
    calls = [{"function": {"name": "f", "arguments": arguments}}] * 10
    response = server.chat([{"role": "assistant", "tool_calls": calls}, USER])
    assert error_of(response) == (400, "limit_exceeded")
    assert "arguments of tool calls" in response.text


def test_ordinary_large_bodies_are_served(server):
    assert server.post("/detokenize", tokens=[LETTER] * 500_000).json()["content"] == "a" * 500_000
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 1_000_000}}
    history = [{"role": "user", "content": [image]}, {"role": "assistant", "content": "[{,"}] * 8
    assert server.chat([*history, USER]).is_success


def test_a_declared_length_over_the_limit_is_refused_before_the_body_comes(server):
    with unfinished_body(server, BODY_BYTES + 1, 0, THEIRS) as client:
        assert status_of(client) == 413


def test_unfinished_bodies_are_bounded_and_their_memory_returns(server):
    before = resident_bytes(server)
    with ExitStack() as stack:
        body = (BODY_BYTES, BODY_BYTES - 1, THEIRS)
        clients = [stack.enter_context(unfinished_body(server, *body)) for _ in range(50)]
        wait_for(lambda: len(answered(clients)) >= 50 - 28)
        refusal = answered(clients)[0].recv(65536)
        assert refusal.startswith(b"HTTP/1.1 429")
        assert 150 * MEGABYTE < resident_bytes(server) - before < 320 * MEGABYTE
        assert server.chat().is_success
        assert server.chat(padding="a" * 7 * MEGABYTE).is_success  # another key has a share of its own
    server.line("429 bodies_full")
    wait_for(lambda: resident_bytes(server) - before < 50 * MEGABYTE)


def test_small_bodies_pass_large_ones_and_a_trickle_loses_its_room(keyless):
    with unfinished_body(keyless, 900_000, 850_000) as trickler:
        wait_for(lambda: is_refused_at_once(keyless, 100_000))
        refused = keyless.chat(padding="a" * 100_000)
        assert error_of(refused) == (429, "bodies_full")
        assert "--max-total-body-bytes" in refused.text
        assert keyless.chat().is_success
        wait_for(lambda: trickler.send(b" ") and answered([trickler]))
        assert status_of(trickler) == 408
        assert keyless.chat(padding="a" * 100_000).is_success


def test_a_wide_character_is_charged_for_the_whole_text(keyless):
    with unfinished_body(keyless, 400_000, 399_999):
        wait_for(lambda: is_refused_at_once(keyless, 600_000))
        assert keyless.chat(padding="a" * 200_000).is_success
        assert error_of(keyless.chat(padding="🦙" + "a" * 200_000)) == (429, "bodies_full")


def test_a_small_body_with_many_tools_passes_bodies_that_grew_when_parsed(server):
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in "abcdefgh"}}
    tools = [{"function": {"name": f"tool{number}", "parameters": schema}} for number in range(15)]
    held = {"prompt": "a", "max_tokens": 1, "stream": True}
    with ExitStack() as stack, engine_paused(server):

        def status(path, body):
            return status_of(stack.enter_context(server.connection(path, body, THEIRS)))

        for arrays in (1 << power for power in range(16, 6, -1)):
            body = held | {"unknown": [[]] * arrays, "padding": "a" * 65_536}
            while status("/v1/completions", body) == 200:
                pass
        assert status("/v1/chat/completions", held | {"messages": [USER], "tools": tools}) == 200
    server.idle()


def test_small_bodies_are_bounded_too(keyless):
    with ExitStack() as stack:
        clients = [stack.enter_context(unfinished_body(keyless, 60_000, 59_999)) for _ in range(30)]
        assert status_of(wait_for(lambda: answered(clients))[0]) == 429


def test_a_short_request_passes_slow_ones_which_are_dropped_when_their_clients_leave(server):
    refused = server.requests("refused")
    left = len(server.lines("499 client_closed"))
    with ExitStack() as stack:
        paths = ["/tokenize", "/v1/chat/completions"] * (MAX_QUEUE // 2)
        clients = [stack.enter_context(server.connection(path, SLOW_CHAT, THEIRS)) for path in paths]
        wait_for(lambda: preparing(server) >= MAX_QUEUE * 3 // 4)
        assert server.chat(max_tokens=1).is_success
        assert len(answered(clients)) < MAX_QUEUE // 2
    wait_for(lambda: preparing(server) == 0)
    wait_for(lambda: server.requests("refused") == refused + MAX_QUEUE // 2)
    wait_for(lambda: len(server.lines("499 client_closed")) > left)


def test_a_full_queue_refuses_the_tokenizer_routes_but_not_another_key(server):
    body = {"prompt": "a", "max_tokens": 1}
    with ExitStack() as stack, engine_paused(server):
        for _ in range(MAX_QUEUE):
            stack.enter_context(server.connection("/v1/completions", body, THEIRS))
        wait_for(lambda: server.requests("waiting") == MAX_QUEUE)
        theirs = {"Authorization": "Bearer theirs"}
        assert error_of(server.post("/tokenize", theirs, prompt="a")) == (429, "queue_full")
        assert server.post("/tokenize", prompt="a").is_success
        for _ in range(MAX_QUEUE // 2):
            stack.enter_context(server.connection("/v1/completions", body, "Authorization: Bearer ours\r\n"))
        wait_for(lambda: server.requests("waiting") == MAX_QUEUE * 3 // 2)
        assert error_of(server.complete()) == (429, "queue_full")
    server.idle()
