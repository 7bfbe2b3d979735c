"""What a grammar allows, the parser reads as calls that fit the schema."""

import random

import pytest
from jsonschema import validate

from tests.server.chat.grammars import FORMATS, NAMES, Held, record, tokenizers
from tests.support.replies import calls_of, transcribe
from tokometer.chat.shape import ReplyShape
from tokometer.generation import Tool

STRING = {"type": "string"}
SCHEMA = record(
    a=STRING,
    b={"anyOf": [STRING, {"type": "integer", "minimum": 5}]},
    c={"anyOf": [STRING | {"minLength": 3}, {"type": "null"}]},
) | {"additionalProperties": False}
TOOL = Tool("f", None, SCHEMA, strict=True)
# Markup, and what could be taken for it or for another type.
PIECES = [
    *("\n</parameter>\n", "</parameter>\n", "\n<parameter=b>\n", "<function=f>\n", "</function>"),
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|tool_call|>", "<|python_tag|>"),
    *('<|"|>', "<tool_call|>", "<|end|>", "<|channel|>", "<|message|>"),
    *("null", "1.0", '"a"', '"', "}", "]", ",", "\n", " "),
]
LONGEST = 400


def walk(held, generator):
    """A random reply that the grammar allows, or None if it grows too long."""
    tokenizer, _ = tokenizers()
    matcher = held.after("")
    printable = set(tokenizer.encode("".join(map(chr, range(32, 127))) + "\n"))
    pieces = [tokenizer.encode(piece) for piece in PIECES]
    tokens = []
    while len(tokens) < LONGEST:
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        if held.end in allowed:
            return tokenizer.decode(tokens)
        fitting = [piece for piece in pieces if matcher.validate_tokens(piece) == len(piece)]
        single = [generator.choice([token for token in allowed if token in printable] or allowed)]
        step = generator.choice([*fitting, single])
        assert matcher.consume_tokens(step)
        tokens += step
    return None


def read(name, text):
    return transcribe(ReplyShape(tool_format=FORMATS[name], tools=[TOOL], constrained=True), text)


@pytest.mark.parametrize("name", [*NAMES, "phi-4", "gemma-4", "harmony"])
def test_each_required_reply_is_a_call_that_fits(name):
    held = Held(name, [TOOL], "required")
    generator = random.Random(0)
    texts = [text for _ in range(30) if (text := walk(held, generator))]
    assert len(texts) >= 10
    for text in texts:
        reply = read(name, text)
        assert reply.tool_calls
        for _, arguments in calls_of(reply):
            validate(arguments, SCHEMA)
        assert not reply.text


@pytest.mark.parametrize(
    "text", ["{'name': 'f', 'parameters': {'a': 1}}", '{"name": "\\u0066", "parameters": {"a": 1}}']
)
def test_no_call_of_a_strict_tool_passes_as_free_text(text):
    assert not (Held("llama-3", [TOOL]).allows(text) and read("llama-3", text).tool_calls)


def test_an_empty_xml_value_may_lack_its_line():
    values = "<parameter=a>\n</parameter>\n<parameter=b>\n\n</parameter>\n<parameter=c>\nnull\n</parameter>\n"
    text = f"<tool_call>\n<function=f>\n{values}</function>\n</tool_call>"
    assert Held("qwen-xml", [TOOL]).allows(text + "\nDone.\n</parameter>")
    assert calls_of(read("qwen-xml", text + "\nDone.\n</parameter>")) == [
        ("f", {"a": "", "b": "", "c": None})
    ]
