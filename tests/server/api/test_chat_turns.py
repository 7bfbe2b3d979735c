"""Where a chat's turn ends, and chat completions' custom tools and choices of tool."""

import json

import pytest

from tests.support.apis import CHAT_PATHS, ask
from tests.support.checkpoints import TEMPLATE, save_scripted
from tests.support.server import serving

# The template ends a turn with a token that no config names, and the model would go on after it.
SCRIPT = [
    *("\n", "Sure.", "<tool_call>", '{"name": "note", "arguments": {"input": "a\\nb"}}', "</tool_call>"),
    *("<turn_end>", "More.", "<|end|>"),
]
NOTE = {"type": "custom", "custom": {"name": "note"}}
OTHER = {"type": "function", "function": {"name": "other"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_scripted(
        tmp_path_factory.mktemp("turns"), SCRIPT, TEMPLATE.replace("<|end|>", "<turn_end>")
    )
    with serving(folder) as server:
        yield server


def message_of(server, messages="Hi", **options):
    return server.chat(messages, max_tokens=80, **options).raise_for_status().json()["choices"][0]["message"]


@pytest.mark.parametrize("path", CHAT_PATHS)
def test_a_chat_stops_at_its_templates_end_of_turn(server, path):
    options = {"thinking": {"type": "adaptive"}} if path == "/v1/messages" else {}
    answer = ask(server, path, "Hi", 20, **options)
    assert answer.text.endswith("</tool_call>")
    assert server.done(answer.id)["finish"] == "stop"


def test_a_text_completion_goes_past_it(server):
    assert ask(server, "/v1/completions", "\n", 20).text.endswith("<turn_end>More.")


def test_a_custom_tools_call_has_its_text_and_can_be_sent_back(server):
    message = message_of(server, tools=[NOTE])  # under a grammar, which must let the turn end too
    [call] = message["tool_calls"]
    assert (message["content"], call["type"]) == ("Sure.", "custom")
    assert call["custom"] == {"name": "note", "input": "a\nb"}

    history = [message, {"role": "tool", "tool_call_id": call["id"], "content": "Noted"}]
    tokens = server.post("/tokenize", messages=history).json()["tokens"]
    assert json.dumps({"input": "a\nb"}) in server.post("/detokenize", tokens=tokens).json()["prompt"]


@pytest.mark.parametrize(
    ("choice", "called"),
    [
        ({"type": "custom", "custom": {"name": "note"}}, {"note"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [OTHER]}}, {"other"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NOTE]}}, {"note"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}, set()),
    ],
)
def test_only_the_chosen_tools_are_called(server, choice, called):
    # Off its script the model has no preferences, and would reason or pad for ever.
    closers = server.post("/tokenize", content='"}<tool_call>').json()["tokens"]
    options = {"logit_bias": dict.fromkeys(closers, 1), "parallel_tool_calls": False}
    message = message_of(server, tools=[NOTE, OTHER], tool_choice=choice, **options)
    assert {call[call["type"]]["name"] for call in message.get("tool_calls", [])} == called
    assert "<tool_call>" not in (message["content"] or "")
