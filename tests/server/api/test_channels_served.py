"""Scripted models that write gpt-oss's and Gemma 4's syntax, over each API."""

import json

import pytest

from tests.support.apis import ask
from tests.support.checkpoints import save_scripted
from tests.support.server import serving
from tests.support.templates import CHANNELS, OPEN_TURNS

# Each starts with a prompt's last token. A token can have only one follower, so some hold several tags.
# No config names the token that ends the call, and the one that they name ends only a message in Harmony.
HARMONY_SCRIPT = [
    *("assistant", "<|channel|>", "analysis", "<|message|>", "Let me", " see.", "<|end|>"),
    *(
        "<|start|>",
        "assistant<|chan",
        "nel|>commentary<|message|>Sure.<|e",
        "nd|><|st",
        "art|>assistant to=func",
    ),
    *('tions.add<|channel|>commentary <|constrain|>json<|message|>{"x": ["1"', ", 2]}", "<|call|>", "More."),
]
GEMMA_SCRIPT = [
    *("\n", "<|channel>", "thought\n", "Let me", " see.", "<channel|>", "Sure.", "<|tool_call>"),
    *('call:add{x:[<|"|>1<|', '"|>,2]}', "<tool_call|>", "<|tool_response>", "More."),
]
MODELS = {"harmony": (HARMONY_SCRIPT, CHANNELS), "gemma": (GEMMA_SCRIPT, OPEN_TURNS)}
SCHEMA = {"type": "object", "properties": {"x": {"type": "array"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
ANTHROPIC_TOOLS = [{"name": "add", "input_schema": SCHEMA}]
OPTIONS = {
    "/v1/chat/completions": {"tools": TOOLS, "reasoning_effort": "high"},
    "/v1/responses": {
        "tools": [{"type": "function", "name": "add", "parameters": SCHEMA, "strict": False}],
        "reasoning": {"effort": "high"},
    },
    "/v1/messages": {"tools": ANTHROPIC_TOOLS, "thinking": {"type": "adaptive"}},
    "/api/chat": {"tools": TOOLS, "think": True},
}


@pytest.fixture(scope="module", params=MODELS)
def server(request, tmp_path_factory):
    with serving(save_scripted(tmp_path_factory.mktemp(request.param), *MODELS[request.param])) as server:
        yield server


def values(payload, *keys):
    """Those under any of the keys, at any depth."""
    if isinstance(payload, list):
        return [value for item in payload for value in values(item, *keys)]
    if not isinstance(payload, dict):
        return []
    return [
        found
        for key, value in payload.items()
        for found in ([value] if key in keys else values(value, *keys))
    ]


def reasoning_and_arguments(path, payloads):
    if path == "/v1/responses":
        thought, _, call = payloads[-1].get("response", payloads[-1])["output"]
        return thought["content"][0]["text"], json.loads(call["arguments"])
    reasoning = "".join(filter(None, values(payloads, "reasoning_content", "thinking")))
    [arguments] = filter(None, values(payloads, "arguments", "input", "partial_json"))
    return reasoning, json.loads(arguments) if isinstance(arguments, str) else arguments


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", OPTIONS)
def test_reasoning_text_and_a_call_come_apart(server, path, stream):
    answer = ask(server, path, "Hi", 40, stream, **OPTIONS[path])
    assert answer.text == "Sure."
    assert reasoning_and_arguments(path, answer.payloads) == ("Let me see.", {"x": ["1", 2]})
    assert server.done(answer.id)["finish"] == "tool_calls"


def test_only_the_reasonings_own_tokens_are_counted(server):
    usage = server.chat("Hi", max_tokens=40, **OPTIONS["/v1/chat/completions"]).json()["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 2}


@pytest.mark.parametrize(
    ("thinking", "thoughts"),
    [({"type": "enabled", "budget_tokens": 1}, ["Let me"]), ({"type": "disabled"}, [])],
)
def test_reasoning_is_cut_at_its_budget(server, thinking, thoughts):
    answer = ask(server, "/v1/messages", "Hi", 40, tools=ANTHROPIC_TOOLS, thinking=thinking)
    assert (values(answer.payloads, "thinking"), answer.text) == (thoughts, "Sure.")
