import pytest
from starlette.datastructures import Headers

from tests.support.apis import PATHS, error_message, request_body
from tests.support.server import Server, serving
from tokometer.errors import RequestError, StartupError
from tokometer.settings import AccessSettings
from tokometer_exporter.access import Access, read_key_file

ALICE, BOB = {"Authorization": "Bearer secret-a"}, {"x-api-key": "secret-b"}
MONITOR = {"Authorization": "Bearer secret-m"}
KEYS = "# who may call\nalice = secret-a\n\nbob = secret-b\n"


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    keys = tmp_path_factory.mktemp("access") / "keys"
    keys.write_text(KEYS)
    env = {"TOKOMETER_MONITORING_TOKEN": "secret-m", "TOKOMETER_ALLOW_HOST": "llm.example, other.example"}
    with serving(
        tiny_folder, "--api-key-file", keys, "--allow-origin", "https://app.example/", env=env
    ) as server:
        yield server
        assert not server.lines("secret")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "headers", [{}, {"Authorization": "Bearer secret-"}, {"x-api-key": "é".encode()}, MONITOR]
)
def test_a_wrong_key_is_refused_and_logged(server, path, headers):
    response = server.post(path, headers, **request_body(path, "Hi", 1, False))
    assert (response.status_code, error_message(path, response.json())) == (
        401,
        "The API key is missing or wrong",
    )
    assert "Request refused: 401 invalid_api_key" in server.line(response.headers["x-request-id"])


@pytest.mark.parametrize(
    ("path", "statuses"),
    [
        *((path, [401, 401, 200]) for path in ("/metrics", "/v1/stats", "/v1/requests")),
        *((path, [401, 200, 401]) for path in ("/v1/models", "/api/tags", "/api/ps")),
        *((path, [200, 200, 200]) for path in ("/health", "/", "/api/version")),
    ],
)
def test_monitoring_has_a_token_of_its_own(server, path, statuses):
    assert [
        server.http.get(path, headers=headers).status_code for headers in ({}, ALICE, MONITOR)
    ] == statuses


def test_keys_are_booked_apart_and_share_no_cache(server):
    replies = [
        server.complete([7] * 40, max_tokens=2, ignore_eos=True, headers=key).json()
        for key in (ALICE, ALICE, BOB)
    ]
    assert [reply["timings"]["cache_n"] for reply in replies] == [0, 32, 0]
    assert [server.line(reply["id"]).rpartition(", ")[2] for reply in replies] == [
        "key alice",
        "key alice",
        "key bob",
    ]
    scraped = server.metrics(headers=MONITOR)
    assert [scraped["tokometer_key_prompt_tokens_total", key] for key in ("alice", "bob")] == [80, 40]
    assert [scraped["tokometer_key_completion_tokens_total", key] for key in ("alice", "bob")] == [4, 2]
    engine = sum(scraped[f"tokometer_engine_{phase}_seconds_total",] for phase in ("prefill", "decode"))
    assert sum(
        scraped["tokometer_key_engine_seconds_total", key] for key in ("alice", "bob")
    ) == pytest.approx(engine)


def test_keys_share_the_cache_when_told_and_scraping_needs_none(tiny_folder, tmp_path):
    (tmp_path / "keys").write_text("bob = secret-b")
    with serving(
        tiny_folder, "--api-key", "secret-a", "--api-key-file", tmp_path / "keys", "--share-prefix-cache"
    ) as server:
        assert [
            server.complete([7] * 40, headers=key).json()["timings"]["cache_n"] for key in (ALICE, BOB)
        ] == [0, 32]
        assert server.metrics()["tokometer_key_requests_total", "default"] == 1


def test_cors_is_on_for_listed_origins_only(server):
    def preflight(origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        return server.http.options("/v1/completions", headers=headers).headers.get(
            "access-control-allow-origin"
        )

    assert (preflight("https://app.example"), preflight("https://evil.example")) == (
        "https://app.example",
        None,
    )
    assert server.http.get("/v1/models", headers=ALICE | {"Origin": "https://app.example"}).status_code == 200
    assert (
        "--allow-origin"
        in server.complete(headers=ALICE | {"Origin": "https://evil.example"}).json()["error"]["message"]
    )


@pytest.mark.parametrize(
    ("host", "allowed"),
    [
        ("localhost:1", True),
        ("[::1]:1", True),
        ("LLM.example:443", True),
        ("other.example", True),
        ("evil.example", False),
        ("127.0.0.1.evil.example", False),
        ("[", False),
    ],
)
def test_a_foreign_host_name_is_refused_with_the_option(server, host, allowed):
    response = server.http.get("/health", headers={"Host": host})
    assert (response.status_code, "--allow-host" in response.text) == (
        (200, False) if allowed else (403, True)
    )


def test_beyond_loopback_any_host_is_taken_unless_some_are_listed():
    headers = Headers({"host": "tokometer:8000"})
    Access(AccessSettings(), on_loopback=False).check_browser(headers)
    with pytest.raises(RequestError, match="--allow-host"):
        Access(AccessSettings(allow_host=("llm.example",)), on_loopback=False).check_browser(headers)


def test_listening_beyond_loopback_without_a_key_warns(tiny_folder):
    with Server(tiny_folder, "--host", "0.0.0.0") as server:
        assert "WARNING" in server.line("no --api-key")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [KEYS, 'alice: "secret-a"  # hers\r\n  bob=\tsecret-b  '])
def test_key_files_as_people_save_them(tmp_path, encoding, text):
    (tmp_path / "keys").write_bytes(text.encode(encoding))
    assert read_key_file(tmp_path / "keys") == [("alice", "secret-a"), ("bob", "secret-b")]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "secret-alone",
        "c2VjcmV0==",
        "alice =",
        "a b = secret",
        "alice = secret\nbob = secret",
        "API keys\nalice = secret",
        "secret #alice",
        "alice = #secret",
        'alice = "secret',
    ],
)
def test_a_bad_key_file_is_refused_without_showing_a_key(tmp_path, text):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(StartupError) as raised:
        Access(AccessSettings(api_key_file=tmp_path / "keys"), on_loopback=True)
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("settings", "option"),
    [
        ({"api_key": ""}, "--api-key"),
        ({"api_key": "clé"}, "--api-key"),
        ({"monitoring_token": " "}, "--monitoring-token"),
        ({"allow_origin": ("app.example",)}, "--allow-origin"),
        ({"allow_host": ("[",)}, "--allow-host"),
    ],
)
def test_a_setting_that_could_never_match_stops_the_start(settings, option):
    with pytest.raises(StartupError, match=option):
        Access(AccessSettings(**settings), on_loopback=True)


def test_settings_as_people_paste_them():
    pasted = {"allow_origin": ("https://App.example:443/chat",), "allow_host": ("https://llm.example/v1",)}
    access = Access(AccessSettings(api_key="secret-a\r\n", **pasted), on_loopback=True)
    headers = Headers(ALICE | {"host": "llm.example", "origin": "https://app.example"})
    access.check_browser(headers)
    assert (access.check_key(headers), access.origins) == ("default", ["https://app.example"])
