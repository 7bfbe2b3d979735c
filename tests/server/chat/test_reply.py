"""Reasoning and tool calls in each format: parsed, and enforced by grammar."""

import json
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from tests.support.checkpoints import END, byte_tokenizer
from tokometer.chat.constraints import reply_grammar
from tokometer.chat.formats import REASONING_FORMATS, TOOL_FORMATS
from tokometer.chat.reply import ReplyParser
from tokometer.chat.shape import ReplyShape
from tokometer.chat.transcriber import Transcriber
from tokometer.chat.vocabulary import Vocabulary
from tokometer.generation import Reply, Tool

FORMATS = {format.name: format for format in TOOL_FORMATS}
THINK = REASONING_FORMATS[0]
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOL = Tool("weather", "", {"type": "object", "properties": PROPERTIES, "required": ["city"]})
FIRST, SECOND = '{"city": "São\\nPaulo", "days": 2}', '{"city": "12"}'
OBJECTS = [f'{{"name": "weather", "arguments": {arguments}}}' for arguments in (FIRST, SECOND)]
XML = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n{}</function>\n</tool_call>"
WRITTEN = {
    "hermes": "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in OBJECTS),
    "qwen-xml": XML.format("São\nPaulo", "<parameter=days>\n2\n</parameter>\n") + "\n" + XML.format("12", ""),
    "llama-3": "\n".join(OBJECTS).replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{', '.join(OBJECTS)}]",
    "mistral-named": f"[TOOL_CALLS]weather[ARGS]{FIRST}[TOOL_CALLS]weather[ARGS]{SECOND}",
    "granite-3": f"<|tool_call|>[{', '.join(OBJECTS)}]",
}
CALLS = [("weather", json.loads(FIRST)), ("weather", json.loads(SECOND))]
TOKENIZER = byte_tokenizer(special=["[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<|python_tag|>"])


def shape_of(name, **options):
    return ReplyShape(tool_format=FORMATS[name], tools=[TOOL], **options)


def summary(events):
    reply = Reply()
    for event in events:
        reply.add(event)
    return reply.reasoning, reply.text, [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def parse(shape, pieces, finish="stop"):
    parser = ReplyParser(shape)
    return summary([event for piece in pieces for event in parser.feed(piece)] + parser.finish(finish))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_from_tokens(name):
    transcriber = Transcriber(Vocabulary(TOKENIZER), frozenset({END}), [], shape_of(name), True)
    events = [event for token in [*TOKENIZER.encode(WRITTEN[name]), END] for event in transcriber.feed(token)]
    rest, end = transcriber.finish("stop")
    assert (summary(events + rest), end.finish) == (("", "", CALLS), "tool_calls")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "hermes",
            f"<think>\nHm.\n</think>\n\nOne moment.\n{WRITTEN['hermes']}\n",
            ("Hm.", "One moment.", CALLS),
        ),
        ("hermes", "<think>use <tool_call></think>", ("use <tool_call>", "", [])),
        ("hermes", " The tag <think> is text here. ", ("", " The tag <think> is text here. ", [])),
        ("hermes", "a <tool_call>{broken</tool_call> b", ("", "a <tool_call>{broken</tool_call> b", [])),
        ("hermes", f"<tool_call>{OBJECTS[1]}", ("", "", CALLS[1:])),
        ("llama-3", f"<|python_tag|>{OBJECTS[0]}; {OBJECTS[1]}", ("", "", CALLS)),
        ("llama-3", '{"answer": 42}', ("", '{"answer": 42}', [])),
        ("llama-3", f"Like this: {OBJECTS[1]}", ("", f"Like this: {OBJECTS[1]}", [])),
    ],
)
def test_mixed_and_malformed_replies_lose_nothing(name, text, expected):
    assert parse(shape_of(name, reasoning=THINK), text) == expected


def test_a_prompt_may_open_the_reasoning():
    assert parse(ReplyShape(reasoning=THINK, starts_reasoning=True), "Hm.</think>Yes") == ("Hm.", "Yes", [])


@given(st.sampled_from(list(FORMATS)), st.sampled_from(["stop", "length"]), st.booleans(), st.data())
def test_parsing_does_not_depend_on_where_the_chunks_split(name, finish, starts_reasoning, data):
    format = FORMATS[name]
    parts = ["<think>", "</think>", format.open, format.close or "<", WRITTEN[name], "{", " ", "\n", "word"]
    text = "".join(data.draw(st.lists(st.sampled_from(parts), max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    shape = shape_of(name, reasoning=THINK, starts_reasoning=starts_reasoning)
    assert parse(shape, pieces, finish) == parse(shape, [text], finish) == parse(shape, text, finish)


def grammar_allows(name, text, tool=TOOL, free_text=False, **options):
    grammar = reply_grammar(
        Vocabulary(TOKENIZER), shape_of(name, **options), None, [tool], "tools", free_text
    )
    matcher = LLMatcher(
        LLTokenizer(TOKENIZER.backend_tokenizer.to_str(), eos_token=END), grammar, log_level=0
    )
    tokens = TOKENIZER.encode(text) if isinstance(text, str) else text
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("name", FORMATS)
def test_beside_free_text_only_a_strict_tool_is_held_to_its_schema(name):
    allows = partial(grammar_allows, name, tool=replace(TOOL, strict=True), free_text=True)
    calls, wrong = WRITTEN[name], WRITTEN[name].replace("city", "town")
    assert allows("Hello {world}\n")
    assert allows(calls)
    assert allows(f"<think>Hm.</think>\n\nOne moment.\n{calls}", reasoning=THINK)
    assert not allows(wrong)
    assert allows(wrong, tool=TOOL)
    assert not allows([TOKENIZER.encode(character)[0] for character in FORMATS[name].open])


@pytest.mark.parametrize("name", FORMATS)
def test_the_grammar_allows_well_formed_calls_only(name):
    allows = partial(grammar_allows, name)
    calls = WRITTEN[name]
    assert allows(calls)
    assert allows(f"<think>\nHm.\n</think>\n\n{calls}", reasoning=THINK)
    assert not allows(calls, single_call=True)
    for wrong in (
        "Hello",
        calls.replace("weather", "whether"),
        calls.replace("city", "town"),
        calls.replace("2", "two", 1),
    ):
        assert not allows(wrong)
