"""Limits, files as people save them, and requests damaged at random."""

import copy
import json
from contextlib import closing
from http.client import HTTPConnection

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.apis import PATHS, error_message, request_body
from tests.support.server import stream_payloads

USER = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "maximum": 9}}, "required": ["x"]}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
HISTORY = [
    USER,
    {"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
]
TOOLS = [{"type": "function", "function": FUNCTION}]
SAMPLING = {
    "temperature": 1,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 1,
    "repetition_penalty": 1.1,
    "presence_penalty": 1,
}
OPENAI = SAMPLING | {
    "n": 2,
    "stop": ["x"],
    "logit_bias": {"5": 1},
    "stream_options": {"include_usage": True},
    "ignore_eos": False,
}
BLOCKS = [
    {"type": "thinking", "thinking": "a"},
    {"type": "tool_use", "id": "1", "name": "add", "input": {"x": 1}},
]
ANTHROPIC = {
    "messages": [
        USER,
        {"role": "assistant", "content": BLOCKS},
        {"role": "user", "content": [{"type": "tool_result", "content": "2"}]},
    ],
    "system": [{"type": "text", "text": "a"}],
    "tools": [{"name": "add", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "add"},
    "thinking": {"type": "enabled", "budget_tokens": 2},
}
EXTRAS = {
    "/v1/chat/completions": OPENAI
    | {
        "messages": HISTORY,
        "tools": TOOLS,
        "tool_choice": "required",
        "top_logprobs": 2,
        "chat_template_kwargs": {"a": 1},
        "continue_final_message": False,
    },
    "/v1/completions": OPENAI
    | {
        "prompt": [[1, 2], "a"],
        "echo": True,
        "logprobs": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
    "/v1/responses": {
        "input": [
            USER,
            {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"},
            {"type": "function_call_output", "output": "2"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages": ANTHROPIC,
    "/api/chat": {"messages": HISTORY, "tools": TOOLS, "format": SCHEMA, "think": "low", "logprobs": True},
    "/api/generate": {
        "system": "a",
        "raw": False,
        "format": "json",
        "options": SAMPLING | {"num_predict": 4, "stop": ["x"]},
    },
}
VALID = {path: request_body(path, "Hi", 4, True, **extra) for path, extra in EXTRAS.items()} | {
    "/v1/messages/count_tokens": ANTHROPIC,
    "/tokenize": {"prompt": "a", "messages": HISTORY, "tools": TOOLS},
    "/detokenize": {"tokens": [1, 2]},
    "/api/show": {"model": "a"},
}
ODD = [
    None,
    True,
    0,
    -1,
    2**31,
    2**70,
    1e-50,
    1e300,
    "",
    "\ud83d",
    "\0",
    "<|end|>",
    "{{",
    "\\ud83d",
    [],
    [[]],
    [None],
    {},
    {"type": []},
    {"<|end|>": 1},
    {"$ref": "#"},
]


def places(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [place for key, child in children for place in [(*path, key), *places(child, (*path, key))]]


@pytest.mark.parametrize("path", VALID)
def test_no_damaged_request_gets_a_500(scripted, path):
    assert scripted.post(path, **VALID[path]).status_code == 200

    @settings(max_examples=200)
    @given(st.data())
    def damage(data):
        body = copy.deepcopy(VALID[path])
        *parents, last = data.draw(st.sampled_from(places(body)))
        holder = body
        for key in parents:
            holder = holder[key]
        holder[last] = data.draw(st.sampled_from(ODD) | st.text(max_size=5))
        response = scripted.http.post(path, content=json.dumps(body))
        assert response.status_code in (200, 400), response.text
        if response.status_code == 400:
            assert error_message(path, response.json())
        else:
            last = stream_payloads(response.text)[-1]
            assert not last.get("error") and last.get("type") != "response.failed", last  # noqa: PT018

    damage()
    assert not scripted.lines("Traceback")


@settings(max_examples=100)
@given(
    st.sampled_from(
        [*VALID, "/", "/health", "/metrics", "/v1/stats", "/v1/requests", "/v1/models/a", "/live/a"]
    ),
    st.sampled_from(["GET", "POST", "PUT"]),
    st.binary(max_size=20),
    st.text(max_size=5),
)
def test_no_bytes_get_a_500(scripted, path, method, body, query):
    assert scripted.http.request(method, path, content=body, params={"since": query}).status_code in (
        200,
        400,
        404,
        405,
    )


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ({"padding": "a" * (8 << 20)}, 413, "--max-body-bytes"),
        ({"padding": json.loads("[" * 64 + "]" * 64)}, 400, "64 levels"),
        ({"padding": [0] * 600_000}, 400, "524288 values"),
        ({"messages": [USER] * 10_001}, 400, "messages: List should have at most 10000"),
        ({"n": 129}, 400, "n: Input should be less than or equal to 128"),
        ({"stop": ["a"] * 65}, 400, "stop: List should have at most 64"),
        ({"stop": "a" * 1025}, 400, "stop[0]: String should have at most 1024"),
        (
            {"response_format": {"type": "json_schema", "schema": {"description": "a" * 300_000}}},
            400,
            "the limit is 262144",
        ),
    ],
    ids=range(8),
)
def test_a_limit_is_named(scripted, body, status, said):
    response = scripted.chat(**body)
    assert response.status_code == status
    assert said in response.json()["error"]["message"]


def chain(links):
    steps = {str(n): {"properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": steps | {str(links): {}}}


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        (chain(3000), "too deep to compile"),
        ({"patternProperties": {f"^a{n}$": {} for n in range(10_000)}}, "s to compile"),
        (chain(100) | {"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
    ],
    ids=range(3),
)
def test_a_schema_that_would_crash_or_stall_the_compiler_is_refused(scripted, schema, said):
    response = scripted.chat(response_format={"type": "json_schema", "schema": schema})
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_schema")
    assert said in response.json()["error"]["message"]


def test_a_large_schema_is_enforced(scripted):
    schema = chain(100) | {"$ref": "#/$defs/100", "const": 7}
    reply = scripted.chat(response_format={"type": "json_schema", "schema": schema}, max_tokens=20).json()
    assert reply["choices"][0]["message"]["content"].strip() == "7"


@pytest.mark.parametrize("token", [-1, 300, 2**40])
def test_token_ids_are_range_checked(scripted, token):
    for response in (scripted.complete([1, token]), scripted.post("/detokenize", tokens=[token])):
        assert "token ids must be from 0 to 299" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"{'a': 1}",
        b'{"a": NaN}',
        b'{"a": 1e999}',
        b"[" * 100_000,
        '{"prompt": "café"}'.encode("cp1252"),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("path", PATHS)
def test_what_is_no_json_object_gets_a_400(scripted, path, body):
    response = scripted.http.post(path, content=body)
    assert response.status_code == 400
    assert "JSON" in error_message(path, response.json())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_as_people_save_them(scripted, encoding):
    text = (
        json.dumps({"prompt": "café 🦙", "echo": True, "max_tokens": 0}, indent=2, ensure_ascii=False) + "\n"
    )
    response = scripted.http.post("/v1/completions", content=text.replace("\n", "\r\n").encode(encoding))
    assert response.json()["choices"][0]["text"] == "café 🦙"


@pytest.mark.parametrize(
    "half", [b"\\ud83e", b"\\udd99", b"\xed\xa0\xbe", b"\xf0\x9f", b"\xf0\x9f\xa6", b"\xe2\x9c", b"\xef\xb8"]
)
def test_half_an_emoji(scripted, half):
    response = scripted.http.post(
        "/v1/completions", content=b'{"prompt": "a%s", "echo": true, "max_tokens": 0}' % half
    )
    assert response.json()["choices"][0]["text"] == "a\ufffd"


@pytest.mark.parametrize(
    ("path", "size", "status"),
    [("/v1/moderations", 10, 404), ("/v1/moderations", 4 << 20, 404), ("/v1/completions", 32 << 20, 413)],
)
def test_an_answer_that_comes_before_its_body_is_read_leaves_the_connection_usable(
    scripted, path, size, status
):
    # Unlike httpx, this client gives up when a write fails, and reconnects only when it is told to.
    with closing(HTTPConnection("127.0.0.1", scripted.port, timeout=60)) as client:
        for _ in range(2):
            client.request("POST", path, b" " * size)
            response = client.getresponse()
            assert (response.status, "error" in json.load(response)) == (status, True)
