"""The items and options that clients send to the Responses API."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.server.api.responses_support import chat_of, refusal, said, start
from tokometer.errors import RequestError
from tokometer.generation import ImageSource

USER = {"role": "user", "content": "Hi"}
IMAGE = {"type": "input_image", "image_url": "data:,"}


@pytest.mark.parametrize(
    ("items", "name", "arguments", "result"),
    [
        (
            [
                {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "x"},
                {
                    "type": "custom_tool_call_output",
                    "call_id": "1",
                    "output": [{"type": "input_text", "text": "ok"}],
                },
            ],
            "patch",
            {"input": "x"},
            "ok",
        ),
        (
            [{"type": "web_search_call", "id": "1", "status": "completed", "action": {"query": "tide"}}],
            "web_search",
            {"query": "tide"},
            "[The result was not kept.]",
        ),
        (
            [{"type": "mcp_call", "id": "1", "name": "tide", "arguments": '{"at": 1}', "output": "High"}],
            "tide",
            {"at": 1},
            "High",
        ),
        (
            [{"type": "file_search_call", "id": "1", "queries": ["a"], "results": [{"text": "b"}]}],
            "file_search",
            {"queries": ["a"]},
            '[{"text":"b"}]',
        ),
        (
            [{"type": "image_generation_call", "id": "1", "result": "AAAA"}],
            "image_generation",
            {},
            "[An image was left out here, because you cannot read it.]",
        ),
        (
            [
                {"type": "local_shell_call", "id": "x", "call_id": "1", "action": {"command": ["ls"]}},
                {"type": "local_shell_call_output", "id": "1", "output": "a.txt"},
            ],
            "local_shell",
            {"command": ["ls"]},
            "a.txt",
        ),
        (
            [
                {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
                {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a.txt"}]},
            ],
            "shell",
            {"commands": ["ls"]},
            '[{"stdout":"a.txt"}]',
        ),
        (
            [
                {"type": "apply_patch_call", "call_id": "1", "operation": {"path": "a"}},
                {"type": "apply_patch_call_output", "call_id": "1", "status": "failed"},
            ],
            "apply_patch",
            {"path": "a"},
            '{"status":"failed"}',
        ),
        (
            [
                {"type": "tool_search_call", "call_id": "1", "execution": "client", "arguments": {"q": "a"}},
                {"type": "tool_search_output", "call_id": "1", "tools": []},
            ],
            "tool_search",
            {"q": "a"},
            "No tools were found.",
        ),
    ],
)
def test_any_call_is_read_as_a_call_and_its_result(items, name, arguments, result):
    _, reply, answer = chat_of(input=[USER, *items]).messages
    [call] = reply.tool_calls
    assert (call.id, call.name, json.loads(call.arguments)) == ("1", name, arguments)
    assert (answer.role, answer.tool_call_id, answer.content) == ("tool", "1", result)


@pytest.mark.parametrize(
    ("item", "text"),
    [
        ({"type": "compaction", "encrypted_content": "xyz"}, "summary is encrypted"),
        ({"type": "agent_message", "content": [{"type": "input_text", "text": "Done."}]}, "Done."),
        ({"type": "current_time_reminder", "id": "1", "current_time": "noon"}, "noon"),
        ({"id": "msg_1", "type": None, "content": "Plain."}, "Plain."),
    ],
)
def test_any_other_item_is_read_for_its_text(item, text):
    first, _ = chat_of(input=[item, USER]).messages
    assert (first.role, text in first.content) == ("user", True)


@pytest.mark.parametrize(
    "item",
    [
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": None, "encrypted_content": "xyz"},
        {"type": "context_compaction"},
        {"type": "compaction_trigger"},
    ],
)
def test_an_item_that_says_nothing_adds_no_turn(item):
    assert said(chat_of(input=[USER, item, USER])) == [("user", "Hi")] * 2


def test_the_items_of_one_reply_are_one_message():
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        {"role": "assistant", "phase": "commentary", "content": "Looking."},
        {
            "role": "assistant",
            "phase": "final_answer",
            "content": [{"type": "output_text", "text": "Found."}],
        },
    ]
    [reply] = chat_of(input=items).messages
    assert (reply.reasoning, reply.content) == ("Hmm.", "Looking.\nFound.")


def test_what_was_left_out_is_noted_on_its_message():
    items = [{"role": "user", "content": [IMAGE]}, {"type": "function_call_output", "output": [IMAGE]}]
    for message in chat_of(input=items).messages:
        assert "An image was left out" in message.content
        assert isinstance(message.parts[-1], ImageSource)


def test_an_item_can_change_the_effort():
    update = {"type": "configuration_update", "reasoning": {"effort": "ultra"}}
    chat = chat_of(input=[update, USER], reasoning={"effort": "none"})
    assert (chat.thinking, chat.template_variables) == (True, {"reasoning_effort": "max"})


@pytest.mark.parametrize(
    "option",
    [
        {"truncation": "auto"},
        {"max_tool_calls": 3},
        {"context_management": [{"type": "compaction", "compact_threshold": 1000}]},
        {"background": True},
        {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "a", "service_tier": "flex"},
    ],
)
def test_an_option_that_changes_nothing_is_accepted(option):
    assert start(input="Hi", **option).generation == start(input="Hi").generation


@pytest.mark.parametrize(
    ("body", "param", "advice"),
    [
        ({"input": "Hi", "conversation": "conv_1"}, "conversation", "use previous_response_id"),
        ({"input": "Hi", "prompt": {"id": "pmpt_1"}}, "prompt", "send the text"),
        ({"input": [USER, {"type": "compaction_trigger"}]}, "input", "ask the model"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id", "required"),
        ({"input": []}, "input", "no message"),
        ({}, "input", "required"),
    ],
)
def test_a_refusal_names_the_field_and_says_what_to_do(body, param, advice):
    error = refusal(**body)
    assert (error.status, error.param) == (400, param)
    assert advice in error.message


KINDS = ["", "message", "reasoning", "mcp_call", "shell_call_output", "tool_search_output", "compaction"]
KEYS = ["id", "role", "content", "summary", "name", "namespace", "arguments", "action", "output", "tools"]
VALUES = [None, 1, "", "a", [], [None], ["a"], {}, {"type": []}, {"type": "a"}, [{"type": "namespace"}]]


@given(st.sampled_from([*KINDS, *VALUES]), st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES)))
def test_any_item_is_read_or_refused_by_name(kind, fields):
    try:
        outcome = said(chat_of(input=[fields | {"type": kind}, USER]))[-1]
    except RequestError as error:
        outcome = error.param.partition(".")[0]
    assert outcome in (("user", "Hi"), "input[0]")
