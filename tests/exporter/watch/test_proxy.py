"""What passes through the proxy, in both directions."""

import gzip
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.other_engines import DONE, asks_for_usage, chunk, listing
from tests.support.server import wait_for
from tests.support.watching import EVENTS, Answer, StandIn, sse, watching
from tokometer_exporter.watch.names import MOST_MODELS
from tokometer_exporter.watch.proxy import MOST_READ_BYTES

CHAT = "/v1/chat/completions"
USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
WHOLE = {"model": "a", "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}], "usage": USAGE}
SECRET = "sk-secret-1234"


def openai_events(asked):
    nothing = {"usage": None} if asked else {}
    chunks = [chunk('é,"usage":null', **nothing), chunk("b", **nothing), chunk(finish="length", **nothing)]
    return sse(*chunks, *([{"choices": [], "usage": USAGE}] if asked else []), DONE)


def openai_chat(call):
    if not call.json.get("stream"):
        return WHOLE | {"model": call.json.get("model")}
    return Answer(openai_events(asks_for_usage(call.json)), content_type=EVENTS)


@pytest.fixture(scope="module")
def shared():
    with (
        StandIn({"/v1/models": listing("a", "b:latest")}) as engine,
        watching(engine.url, "--proxy") as proxy,
    ):
        yield engine, proxy


@pytest.fixture
def engine(shared):
    engine, _ = shared
    engine.routes[CHAT] = openai_chat
    engine.calls.clear()
    return engine


@pytest.fixture
def proxy(shared):
    _, proxy = shared
    wait_for(lambda: not proxy.stats()["requests"].get("active"))
    cursor = proxy.http.get("/v1/requests").json()["next_cursor"]

    def last_entry():
        [entry] = wait_for(lambda: proxy.http.get(f"/v1/requests?since={cursor}").json()["entries"])
        return entry

    proxy.last_entry = last_entry
    return proxy


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("ending", [b"\n\n", b"\r\n\r\n"])
@pytest.mark.parametrize(
    "options", [{}, {"stream_options": None}, {"stream_options": {"include_usage": False}}]
)
def test_usage_is_asked_for_and_removed_to_the_byte(engine, proxy, options, ending, size):
    def body(asked):
        return b": ping" + ending + b"".join(openai_events(asked)).replace(b"\n\n", ending)

    def cut(call):
        whole = body(asks_for_usage(call.json))
        return Answer([whole[at : at + size] for at in range(0, len(whole), size)], content_type=EVENTS)

    engine.routes[CHAT] = cut
    assert proxy.chat(model="a", stream=True, **options).content == body(asked=False)
    wanted = {"prompt_tokens": 9, "cached_prompt_tokens": 4, "completion_tokens": 2, "finish": "length"}
    assert wanted.items() <= proxy.last_entry().items()


def test_a_client_that_asks_gets_the_usage_and_its_body_is_untouched(engine, proxy):
    body = b'{ "stream": true,\n"stream_options": {"include_usage": true}, "top_p": 1.00 }'
    assert proxy.http.post(CHAT, content=body).content == b"".join(openai_events(asked=True))
    assert engine.calls_to(CHAT)[0].body == body


@pytest.mark.parametrize("body", [b'\xef\xbb\xbf{"stream":true}', b' {"user":"\\ud83d","stream":true}'])
def test_usage_is_asked_for_despite_a_bom_or_half_an_emoji(engine, proxy, body):
    proxy.http.post(CHAT, content=body)
    assert proxy.last_entry()["completion_tokens"] == 2


def test_a_request_that_hides_its_reasoning_is_not_timed(engine, proxy):
    proxy.chat(stream=True, include_reasoning=False)
    assert not proxy.last_entry().keys() & {"decode_seconds", "time_to_first_token_seconds"}


@pytest.mark.parametrize("in_body", [False, True])
def test_an_id_that_is_made_of_the_clients_text_is_not_kept(engine, proxy, in_body):
    text = "MyPrivateProjectName"
    engine.routes[CHAT] = WHOLE | {"id": f"chatcmpl-{text}"}
    proxy.chat(**{"request_id": text} if in_body else {"headers": {"X-Request-Id": text}})
    assert proxy.last_entry()["id"].startswith("req-")


def test_an_engine_that_rejects_the_asking_gets_the_clients_own_body(engine, proxy):
    engine.routes[CHAT] = lambda call: (
        Answer(status=422) if "stream_options" in call.json else openai_chat(call)
    )
    assert proxy.chat(model="a", stream=True).content == b"".join(openai_events(asked=False))
    entry = proxy.last_entry()
    assert entry["outcome"] == "completed"
    assert not entry.keys() & {"prompt_tokens", "completion_tokens", "decode_tps"}


def test_a_stream_passes_as_it_comes_and_is_timed_by_our_clock(engine, proxy):
    seen = threading.Semaphore(0)

    def gated():
        events = openai_events(asked=True)
        for event in events[:2]:
            yield event
            assert seen.acquire(timeout=60)
        yield from events[2:]

    engine.routes[CHAT] = lambda _: Answer(gated(), content_type=EVENTS)
    with proxy.http.stream("POST", CHAT, json={"model": "a", "stream": True}) as response:
        for line in response.iter_lines():
            if '"content":"' in line:
                assert proxy.requests("active") == 1
                seen.release()
    entry = proxy.last_entry()
    assert (entry["timed_by"], entry["prefill_tokens"], entry["decode_tokens"]) == ("watcher", 5, 1)
    assert entry["prefill_seconds"] == entry["time_to_first_token_seconds"]
    assert 0 < entry["decode_seconds"] < entry["seconds"]
    assert "queue_seconds" not in entry


def test_a_whole_reply_adds_its_tokens_and_leaves_the_speeds_alone(engine, proxy):
    before = proxy.stats()["requests"]
    proxy.chat(model="a")
    assert not proxy.last_entry().keys() & {"prefill_tps", "decode_tps", "time_to_first_token_seconds"}
    after = proxy.stats()["requests"]
    gained = {name for name in after if name.endswith("_total") and after[name] != before.get(name, 0)}
    assert gained == {"prompt_tokens_total", "cached_prompt_tokens_total", "completion_tokens_total"}


@pytest.mark.parametrize("begun", [False, True], ids=["before the head", "within the stream"])
def test_a_hang_up_reaches_the_engine(engine, proxy, begun):
    def stalled(call):
        def pieces():
            yield from sse(chunk("a"))
            wait_for(call.was_hung_up_on)

        if not begun:
            wait_for(call.was_hung_up_on)
        return Answer(pieces(), content_type=EVENTS)

    engine.routes[CHAT] = stalled
    with proxy.connection(CHAT, {"model": "a", "stream": begun}) as client:
        [call] = wait_for(lambda: engine.calls_to(CHAT))
        if begun:
            assert client.recv(100)
    wait_for(lambda: call.connection.fileno() < 0 or call.was_hung_up_on())
    entry = proxy.last_entry()
    assert (entry["outcome"], "completion_tokens" in entry) == ("aborted", False)


def test_an_engine_that_breaks_off_breaks_off_the_clients_stream(engine, proxy):
    engine.routes[CHAT] = Answer([*sse(chunk("a")), None], content_type=EVENTS)
    with pytest.raises(Exception, match="incomplete chunked read"):
        proxy.chat(model="a", stream=True)
    assert proxy.last_entry()["outcome"] == "failed"
    assert not proxy.lines("ERROR")


@pytest.mark.parametrize(
    ("answer", "outcome", "code"),
    [
        (Answer(b"no such model", 404, "text/plain"), "refused", "model_not_found"),
        (Answer(b"{}", 429, headers=[("Retry-After", "7")]), "refused", "queue_full"),
        (Answer(b"", 307, headers=[("Location", "http://127.0.0.1:1/")]), "refused", "other"),
        (Answer(b'{"error":{}}', 500), "failed", None),
        (Answer(b'{"error":"too long"}'), "failed", None),
        (Answer(b"".join(sse(chunk("a"), {"error": {"code": 1}})), content_type=EVENTS), "failed", None),
        (Answer(b"".join(sse(chunk("a"))), content_type=EVENTS), "failed", None),
        (Answer(b"".join(sse(chunk(""))), content_type=EVENTS), "failed", None),
        (Answer(b"\xff[" * 99), "completed", None),
        (
            Answer(json.dumps(WHOLE | {"usage": {"prompt_tokens": -1, "completion_tokens": "2"}}).encode()),
            "completed",
            None,
        ),
    ],
)
def test_errors_and_odd_replies_pass_unchanged(engine, proxy, answer, outcome, code):
    engine.routes[CHAT] = answer
    response = proxy.http.post(CHAT, content=b"{not json")
    assert (response.status_code, response.content) == (answer.status, answer.body)
    assert all(response.headers[name] == value for name, value in answer.headers)
    assert [call.body for call in engine.calls_to(CHAT)] == [b"{not json"]
    entry = proxy.last_entry()
    assert (entry["outcome"], entry.get("code"), entry.get("prompt_tokens")) == (outcome, code, None)


@pytest.mark.parametrize("method", ["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"])
def test_an_unknown_route_passes_unchanged(engine, proxy, method):
    cookies = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Encoding", "gzip")]
    engine.routes["/odd%2Fone"] = Answer(gzip.compress(b"tea"), 418, "text/x-odd", cookies)
    body = b"\0\xff" if method in ("POST", "PUT") else None
    headers = {"X-Own": "1", "Authorization": "Bearer theirs", "Accept-Encoding": "gzip"}
    response = proxy.http.request(method, "/odd%2Fone?q=%2f&q=é", content=body, headers=headers)
    proxy.http.cookies.clear()
    assert (response.status_code, response.content) == (418, b"" if method == "HEAD" else b"tea")
    assert response.headers.get_list("set-cookie") == ["a=1", "b=2"]
    [call] = engine.calls_to("/odd%2Fone")
    assert (call.method, call.target, call.body) == (method, "/odd%2Fone?q=%2f&q=%C3%A9", body or b"")
    assert (headers | {"host": f"127.0.0.1:{engine.port}"}).items() <= {
        name: call.headers[name] for name in (*headers, "host")
    }.items()


def test_the_root_is_the_engines_unless_a_browser_asks(engine, proxy):
    engine.routes["/"] = Answer(b"It runs")
    assert proxy.http.get("/").text == "It runs"
    assert "<title>Tokometer" in proxy.http.get("/", headers={"Accept": "text/html"}).text


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_too_large_to_read_passes_whole(engine, proxy, chunked):
    body = json.dumps({"model": "b", "image": "x" * 2 * MOST_READ_BYTES}).encode()
    assert proxy.http.post(CHAT, content=iter([body[:9], body[9:]]) if chunked else body).is_success
    assert engine.calls_to(CHAT)[0].body == body
    assert proxy.last_entry()["model"] == "b:latest"


def test_no_target_leads_to_another_address(engine, proxy):
    with StandIn() as bystander:
        authority = f"127.0.0.1:{bystander.port}"
        for line in (
            f"GET {bystander.url}/x",
            f"CONNECT {authority}",
            f"GET //{authority}/x",
            f"GET @{authority}/",
        ):
            with socket.create_connection(("127.0.0.1", proxy.port)) as client:
                client.sendall(f"{line} HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode())
                assert client.recv(12) in (b"HTTP/1.1 400", b"HTTP/1.1 404")
        assert bystander.calls == []


def test_labels_and_lines_hold_only_names_that_the_engine_lists(engine, proxy):
    names = [
        "B",
        "b:latest",
        'x"\nRequest done:',
        *(f"made-up-{number}" for number in range(40)),
        ["a"],
        None,
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: proxy.chat(model=name), names))
    wait_for(lambda: not proxy.requests("active"))
    assert set(proxy.stats()["models"]) <= {"a", "b:latest", "(other)"}
    assert not proxy.lines("made-up")


def test_a_model_that_was_just_pulled_has_its_own_label():
    with (
        StandIn({"/v1/models": listing("old"), CHAT: openai_chat}) as engine,
        watching(engine.url, "--proxy", "--interval", 1000) as proxy,
    ):
        engine.routes["/v1/models"] = listing("old", "new")
        for model in ("new", "alias"):
            proxy.chat(model=model)
        assert [entry["model"] for entry in proxy.entries(2)] == ["new", "(other)"]
        listings = len(engine.calls_to("/v1/models"))
        proxy.chat(model="alias")
        assert len(engine.calls_to("/v1/models")) == listings


def test_labels_are_bounded_if_the_engine_lists_nothing_and_repeats_any_name():
    with StandIn({CHAT: openai_chat}) as engine, watching(engine.url, "--proxy") as proxy:
        for number in range(MOST_MODELS + 5):
            proxy.chat(model=f"m{number}")
        proxy.reaches(completed=MOST_MODELS + 5)
        models = proxy.stats()["models"]
        assert (len(models), models["(other)"]["requests"]["completed"]) == (MOST_MODELS + 1, 5)


def test_a_request_is_found_by_the_id_that_its_client_saw(engine, proxy):
    engine.routes[CHAT] = WHOLE | {"id": "chatcmpl-956"}  # too short to be unique
    proxy.chat(model="a")
    entry = proxy.last_entry()
    found = proxy.http.get("/v1/requests/chatcmpl-956").json()
    assert found["id"] == entry["id"] != "chatcmpl-956"
    assert found["explanation"].endswith("It read 9 tokens (4 cached) and generated 2.")


def test_access_is_checked_and_no_key_is_passed_on_or_logged(tmp_path):
    (tmp_path / "keys").write_text(f"ann = {SECRET}\n")
    flags = ("--api-key-file", tmp_path / "keys", "--monitoring-token", "watch", "--log-format", "json")
    with (
        StandIn({f"/llm{CHAT}": openai_chat}) as engine,
        watching(
            f"{engine.url}/llm/v1", "--proxy", *flags, env={"TOKOMETER_ENGINE_KEY": "sk-engine"}
        ) as proxy,
    ):
        key = {"x-api-key": SECRET}
        refused = [
            proxy.post(f"{CHAT}?key=sk-wrong", {"Authorization": "Bearer sk-wrong"}),
            proxy.http.get("/api/tags"),
            proxy.post(CHAT, key | {"Origin": "https://elsewhere.example"}),
            proxy.post(CHAT, key | {"Host": "rebound.example"}),
            proxy.http.get("/%2e%2e/private", headers=key),
            proxy.http.get("/metrics", headers=key),
        ]
        assert [response.status_code for response in refused] == [401, 401, 403, 403, 400, 401]
        assert proxy.post(CHAT, key, model="a").is_success
        [call] = [call for call in engine.calls if call.headers["user-agent"] != "tokometer-exporter"]
        assert (call.headers["authorization"], call.headers["x-api-key"]) == ("Bearer sk-engine", None)

        assert json.loads(proxy.line("Request done"))["key"] == "ann"
        metrics = proxy.metrics(headers={"Authorization": "Bearer watch"})
        assert metrics["tokometer_key_completion_tokens_total", "ann"] == 2
        engine.stop()
        assert proxy.post(CHAT, key).status_code == 502
        proxy.line("Cannot watch")
        proxy.process.terminate()
        assert proxy.wait() == 0
        assert "sk-" not in "".join(proxy.log)
        assert b"sk-" not in proxy.history_path.read_bytes()


def test_the_engines_key_is_lent_to_no_client_of_an_open_proxy():
    with (
        StandIn({CHAT: openai_chat}) as engine,
        watching(engine.url, "--proxy", "--engine-key", "k") as proxy,
    ):
        proxy.chat()
        assert engine.calls_to(CHAT)[0].headers["authorization"] is None
        assert engine.calls_to("/v1/models")[0].headers["authorization"] == "Bearer k"


def test_a_stream_that_outlasts_the_shutdown_is_booked():
    def endless(call):
        yield from sse(chunk("a"))
        wait_for(call.was_hung_up_on)

    with (
        StandIn({CHAT: lambda call: Answer(endless(call), content_type=EVENTS)}) as engine,
        watching(engine.url, "--proxy", "--shutdown-timeout", 0.1) as proxy,
        proxy.connection(CHAT, {"stream": True}) as client,
    ):
        assert client.recv(100)
        proxy.process.terminate()
        assert proxy.wait() == 0
        assert "finish failed" in proxy.line("Request done")
