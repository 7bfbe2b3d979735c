"""What Ollama's clients do to manage models."""

import math
from datetime import UTC, datetime, timedelta

import ollama
import pytest

from tests.support.server import serving, wait_for
from tokometer.api.keep_alive import read_keep_alive


@pytest.fixture(scope="module")
def server(tiny_folder):
    with serving(tiny_folder, "--alias", "tiny", "--idle-unload", 3600) as server:
        yield server


@pytest.fixture
def client(server):
    with ollama.Client(server.url, trust_env=False) as client:
        yield client


def time_left(client):
    [model] = client.ps().models
    return model.expires_at - datetime.now(UTC)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(0, 0), ("0", 0), ("0s", 0), (1.5, 1.5), ("300", 300), ("10m", 600), ("1h30m", 5400)],
        *[("1.5h", 5400), ("250ms", 0.25), ("", None)],
        *[(-1, math.inf), ("-1", math.inf), ("-1m", math.inf), (10**400, math.inf), ("9999999h", math.inf)],
    ],
)
def test_durations(value, seconds):
    assert read_keep_alive(value) == seconds


@pytest.mark.parametrize("value", ["soon", "5 m", "1d", "m", True, [], {}, "1s" * 99])
def test_a_bad_duration_is_refused_by_name(server, value):
    response = server.post("/api/generate", prompt="Hi", keep_alive=value)
    assert response.status_code == 400
    assert response.json()["error"].startswith("keep_alive: must be a number of seconds")


def test_null_means_the_usual_time(server):
    assert server.post("/api/generate", keep_alive=None).json()["done_reason"] == "load"


def test_a_stop_frees_the_memory_and_a_request_loads_the_model_again(server, client):
    assert timedelta(minutes=50) < time_left(client) <= timedelta(hours=1)
    client.generate("tiny", "Hi", options={"num_predict": 2}, keep_alive="24h")
    assert time_left(client) > timedelta(hours=23)
    client.chat("tiny", keep_alive=-1)
    assert time_left(client) > timedelta(days=36500)

    assert client.generate("tiny:latest", keep_alive=0).done_reason == "unload"  # as `ollama stop` asks
    wait_for(lambda: not server.engines())
    assert client.ps().models == []
    assert server.http.get("/health").status_code == 200
    assert server.metrics()["tokometer_model_loaded",] == 0

    assert server.complete([1, 2, 3], max_tokens=2, ignore_eos=True).json()["usage"]["completion_tokens"] == 2
    assert time_left(client) <= timedelta(hours=1)
    assert not server.lines("Restarting")


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda client: client.pull("llama3"), "tokometer serve owner/repo:Q4_K_M"),
        (lambda client: list(client.pull("llama3", stream=True)), "ollama pull NAME"),
        (lambda client: client.create("mine", from_="tiny"), "--config"),
        (lambda client: client.copy("tiny", "other"), "--alias"),
        (lambda client: client.delete("tiny"), "hf cache rm"),
        (lambda client: client.push("tiny"), "ollama push"),
    ],
)
def test_routes_that_are_lacking_say_what_to_run(client, call, advice):
    with pytest.raises(ollama.ResponseError, match=advice) as raised:
        call(client)
    assert raised.value.status_code == 501
