"""One adapter ends a stream that another began, as an entry point does when it loses a replica."""

import json
from types import SimpleNamespace

import pytest

from tokometer.api.openai_chat import ChatCompletion
from tokometer.api.openai_responses import OpenAiResponse
from tokometer.errors import RequestError
from tokometer.generation import Text
from tokometer.sampling import SamplingParams

LOST = RequestError("The replica stopped", None, "replica_failed", 500)
FORGED = ',"sequence_number":99}\n\nevent: response.completed\ndata: {"sequence_number":99}\n\n'


def new_adapter(protocol, body):
    adapter = protocol(body, protocol.id_prefix + "1")
    adapter.model = "m"
    return adapter


def sequence_numbers(stream):
    lines = [line.removeprefix("data: ") for line in stream.splitlines() if line.startswith("data: ")]
    return [json.loads(line)["sequence_number"] for line in lines]


@pytest.mark.parametrize("text", ["word", FORGED])
@pytest.mark.parametrize("count", range(7))
def test_a_failed_response_has_the_next_sequence_number(text, count):
    body = {"input": "a", "stream": True, "metadata": {"sequence_number": 99}}
    replica = new_adapter(OpenAiResponse, body)
    entry_point = new_adapter(OpenAiResponse, body)
    texts = [
        replica.opening(),
        replica.stream([(0, Text(text))], last=False),
        "",
        replica.heartbeat(),
        replica.stream([(0, Text(text))] * 100, last=False),
        replica.stream([(0, Text(text))], last=False),
    ]
    pieces = ["".join(text) for text in texts[:count]]
    for piece in pieces:
        entry_point.relayed(piece.encode())
    numbers = sequence_numbers("".join([*pieces, *entry_point.failure(LOST)]))
    assert numbers == list(range(len(numbers)))


def test_a_failed_response_is_the_one_that_the_replica_began():
    body = {"input": "a", "stream": True}
    replica = new_adapter(OpenAiResponse, body)
    replica.job = SimpleNamespace(prepared=SimpleNamespace(sampling=SamplingParams(temperature=0.6)))
    entry_point = new_adapter(OpenAiResponse, body)
    entry_point.relayed("".join(replica.opening()).encode())
    failed = json.loads("".join(entry_point.failure(LOST)).partition("data: ")[2])["response"]
    error = {"code": "server_error", "message": LOST.message}
    assert failed == replica.response() | {"status": "failed", "error": error}
    assert failed["temperature"] == 0.6


def test_a_protocol_without_numbers_fails_as_before():
    adapter = new_adapter(ChatCompletion, {"messages": [{"role": "user", "content": "a"}], "stream": True})
    adapter.job = SimpleNamespace(prepared=SimpleNamespace(fingerprint="fp"))
    before = adapter.failure(LOST)
    adapter.relayed("".join(adapter.stream([(0, Text("word"))], last=False)).encode())
    assert adapter.failure(LOST) == before
