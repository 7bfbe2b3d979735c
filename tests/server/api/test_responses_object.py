"""The response object and its events have the fields and types that Open Responses and OpenAI require."""

from types import NoneType

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.api.responses_support import start, streamed
from tests.support.server import stream_payloads
from tokometer.api.openai_responses import OpenAiResponse
from tokometer.errors import RequestError, internal_error
from tokometer.generation import Reasoning, ScoredToken, Text, ToolCall

REQUIRED = {
    **dict.fromkeys(("id", "object", "status", "model", "truncation", "service_tier"), (str,)),
    **dict.fromkeys(("created_at", "top_logprobs"), (int,)),
    **dict.fromkeys(("temperature", "top_p", "presence_penalty", "frequency_penalty"), (int, float)),
    **dict.fromkeys(("parallel_tool_calls", "store", "background"), (bool,)),
    **dict.fromkeys(("output", "tools"), (list,)),
    **dict.fromkeys(("completed_at", "max_output_tokens", "max_tool_calls"), (int, NoneType)),
    **dict.fromkeys(("previous_response_id", "instructions"), (str, NoneType)),
    **dict.fromkeys(("safety_identifier", "prompt_cache_key"), (str, NoneType)),
    **dict.fromkeys(("incomplete_details", "error", "reasoning", "usage", "metadata"), (dict, NoneType)),
    "tool_choice": (str, dict),
    "text": (dict,),
}
TOOLS = [
    {"name": "add"},
    {"type": "custom", "name": "say"},
    {"type": "namespace", "name": "port", "tools": [{"type": "function", "name": "tide"}]},
    {"type": "web_search"},
]
BODIES = [
    {},
    {"tools": TOOLS, "tool_choice": {"type": "custom", "name": "say"}, "reasoning": {"effort": "minimal"}},
    {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "tools": TOOLS}, "reasoning": {}, "text": {}},
    {"temperature": "0.5", "max_output_tokens": "9", "metadata": {"a": "b"}, "instructions": "Add."},
]
REPLY = [
    Reasoning("Hmm"),
    Text("Sure"),
    ToolCall("1", "port__tide", "{}"),
    ToolCall("2", "say", '{"input": ""}'),
]


def check(response):
    assert {
        name: type(response[name]) for name in REQUIRED if type(response[name]) not in REQUIRED[name]
    } == {}
    assert response["text"]["format"]["type"] == "text"
    for tool in response["tools"]:
        assert tool["type"] == "function"
        assert tool.keys() >= {"name", "description", "parameters", "strict"}
    if response["reasoning"] is not None:
        assert response["reasoning"].keys() == {"effort", "summary"}
        assert response["reasoning"]["effort"] in (None, "none", "low", "medium", "high", "xhigh")


@pytest.mark.parametrize("finish", ["stop", "length"])
@pytest.mark.parametrize("body", BODIES)
def test_every_event_is_valid(body, finish):
    events = streamed(start(input="Hi", **body), *REPLY, finish=finish)
    events += stream_payloads("".join(start(input="Hi", **body).failure(internal_error())))
    schema = TypeAdapter(ResponseStreamEvent)
    for event in events:
        schema.validate_python(event)
        if "response" in event:
            check(event["response"])
            assert (event["response"]["completed_at"] is not None) == (event["type"] == "response.completed")


def test_an_entry_point_has_no_job_and_still_fails_validly():
    adapter = OpenAiResponse({"input": "Hi", "top_p": 0.5}, "resp_1")
    adapter.model = "m"
    [event] = stream_payloads("".join(adapter.failure(internal_error())))
    check(event["response"])
    assert event["response"]["top_p"] == 0.5


def test_a_stream_that_overflows_the_context_fails_with_that_code():
    [event] = stream_payloads(
        "".join(start(input="Hi").failure(RequestError("Long", None, "context_length_exceeded")))
    )
    assert event["response"]["error"]["code"] == "context_length_exceeded"


def test_a_schemas_format_is_reported_in_full():
    schema = {"type": "integer"}
    response = start(
        input="Hi", text={"format": {"type": "json_schema", "name": "a", "schema": schema}}
    ).response()
    expected = {"type": "json_schema", "name": "a", "description": None, "schema": schema, "strict": False}
    assert response["text"]["format"] == expected


@pytest.mark.parametrize(
    ("asked", "reported"),
    [
        ({"effort": "low", "summary": "auto"}, {"effort": "low", "summary": "auto"}),
        ({"effort": "max", "summary": "none"}, {"effort": "xhigh", "summary": None}),
    ],
)
def test_the_reasoning_options_are_repeated_in_the_schemas_words(asked, reported):
    assert start(input="Hi", reasoning=asked).response()["reasoning"] == reported


def test_only_the_answers_tokens_have_log_probabilities():
    def score(piece):
        return ScoredToken(piece, -1.0, [])

    reply = [
        *(score(b"<think>"), Reasoning("Hmm"), score(b"Hmm"), score(b"</think>")),
        *(score(b"\xc3"), Text("é"), score(b"\xa9"), score(b" "), Text(" a"), score(b"a")),
        *(score(b"<call>"), ToolCall("1", "add", "{}"), score(b"</call>"), score(b"<end>")),
    ]
    events = streamed(start(input="Hi", top_logprobs=1), *reply)
    deltas = [event["logprobs"] for event in events if event["type"] == "response.output_text.delta"]
    assert [[bytes(entry["bytes"]) for entry in delta] for delta in deltas] == [
        [b"\xc3", b"\xa9"],
        [b" ", b"a"],
    ]
    assert events[-1]["response"]["output"][1]["content"][0]["logprobs"] == [*deltas[0], *deltas[1]]
