"""Which formats a template asks for, and how calls are written in each."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.replies import FORMATS, calls_of, shape_with, transcribe
from tokometer.chat.formats import (
    HARMONY,
    REASONING_FORMATS,
    reasoning_format_of,
    tool_format_of,
    write_calls,
)
from tokometer.generation import ToolCall

THINK, GRANITE, MISTRAL, GEMMA = REASONING_FORMATS


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("<tool_call><function=", "qwen-xml"),
        ("<|start_header_id|> <tool_call>", "hermes"),
        ("[TOOL_CALLS] [CALL_ID] [ARGS]", "mistral-named-id"),
        ("[TOOL_CALLS] [ARGS]", "mistral-named"),
        ("<|start_header_id|>", "llama-3"),
        ("<|start|> <|call|>", "harmony"),
        ('<|tool_call> <|"|>', "gemma-4"),
        ("<|/tool|>", "phi-4"),
        ("<|/tool|> <|tool_call|>", "phi-4"),
        ("<tool_call>name<arg_key>", None),
        ("<tool_call> <tool_calls>[", None),
        ("<seed:tool_call><function=", None),
        ("<|start_header_id|> <function=", None),
        ("<|start_header_id|> >>>all", None),
        ("<|start_header_id|> functools[", None),
    ],
)
def test_the_tool_format_of_a_template(template, name):
    assert tool_format_of(template) == FORMATS.get(name)


@pytest.mark.parametrize(
    ("template", "format"),
    [
        ("<think> <tool_response></tool_response>", THINK),
        ("content.split('</think>')", THINK),
        ("between <think></think> and <response></response>", GRANITE),
        ("[THINK]", MISTRAL),
        ("<|channel>thought", GEMMA),
        ("<|channel|>final<|message|>", HARMONY),
        ("<response></response>", None),
    ],
)
def test_the_reasoning_format_of_a_template(template, format):
    assert reasoning_format_of(template) == format


OBJECT = '{"name": "F", "arguments": {"K": "É", "N": [1.50, true]}}'
XML = "<function=F>\n<parameter=K>\nÉ\n</parameter>\n<parameter=N>\n[1.50, true]\n</parameter>\n</function>"
WITH_ID = OBJECT[:-1] + ', "id": "ID"}'
MESSAGE = '<|channel|>commentary to=functions.F <|constrain|>json<|message|>{"K": "É", "N": [1.50, true]}'
TWO_CALLS = {
    "harmony": f"{MESSAGE}<|end|><|start|>assistant{MESSAGE}",
    "gemma-4": '<|tool_call>call:F{K:<|"|>É<|"|>,N:[1.50,true]}<tool_call|>' * 2,
    "phi-4": f"<|tool_call|>[{OBJECT}, {OBJECT}]<|/tool_call|>",
    "qwen-xml": "\n".join([f"<tool_call>\n{XML}\n</tool_call>"] * 2),
    "hermes": "\n".join([f"<tool_call>\n{OBJECT}\n</tool_call>"] * 2),
    "mistral-named-id": '[TOOL_CALLS]F[CALL_ID]ID[ARGS]{"K": "É", "N": [1.50, true]}' * 2,
    "mistral-named": '[TOOL_CALLS]F[ARGS]{"K": "É", "N": [1.50, true]}' * 2,
    "mistral": f"[TOOL_CALLS][{WITH_ID}, {WITH_ID}]",
    "granite-3": f"<|tool_call|>[{OBJECT}, {OBJECT}]",
    "llama-3": f"{OBJECT}\n{OBJECT}".replace("arguments", "parameters"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_calls_are_written_as_the_model_writes_them(name):
    call = ToolCall("ID", "F", r'{"K":"\u00c9","N":[1.50,true]}')
    assert write_calls([call, call], FORMATS[name]) == TWO_CALLS[name]


PIECES = ["</tool_call>", "<tool_call>", "</function>", "```", "null", "1", *"\"'\\{}]\n é"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries({}, optional={"name": TEXTS, "id": st.lists(VALUES, max_size=2)})
SCHEMA = {"properties": {"name": {"type": "string"}, "id": {"type": "array"}}}


@given(st.sampled_from(list(FORMATS)), st.lists(ARGUMENTS, max_size=3))
def test_what_is_written_is_read_back(name, arguments):
    calls = [ToolCall("a1b2c3d4e", "f", json.dumps(each)) for each in arguments]
    text = write_calls(calls, FORMATS[name])
    reply = transcribe(shape_with(name, SCHEMA), text)
    assert (reply.text, calls_of(reply)) == ("", [("f", each) for each in arguments])
