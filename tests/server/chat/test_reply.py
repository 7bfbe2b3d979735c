"""Reasoning and tool calls in each format: parsed, and enforced by grammar."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checkpoints import END, byte_tokenizer
from tokometer.chat.formats import REASONING_FORMATS, TOOL_FORMATS
from tokometer.chat.parsing.calls import CallScanner
from tokometer.chat.parsing.parameters import ToolParameters
from tokometer.chat.reply import ReplyParser
from tokometer.chat.shape import ReplyShape
from tokometer.chat.tables import ReplyTables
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
GEMMA = '<|tool_call>call:weather{city:<|"|>%s<|"|>%s}<tool_call|>'
HEADER = " to=functions.weather<|channel|>commentary json<|message|>"
NEXT_MESSAGE = "<|end|><|start|>assistant"
WRITTEN = {
    "harmony": HEADER + FIRST + NEXT_MESSAGE + HEADER + SECOND,
    "gemma-4": GEMMA % ("São\nPaulo", ",days:2") + GEMMA % ("12", ""),
    "phi-4": f"<|tool_call|>[{', '.join(OBJECTS)}]<|/tool_call|>",
    "hermes": "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in OBJECTS),
    "qwen-xml": XML.format("São\nPaulo", "<parameter=days>\n2\n</parameter>\n") + "\n" + XML.format("12", ""),
    "llama-3": "\n".join(OBJECTS).replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{', '.join(OBJECTS)}]",
    "mistral-named": f"[TOOL_CALLS]weather[ARGS]{FIRST}[TOOL_CALLS]weather[ARGS]{SECOND}",
    "mistral-named-id": f"[TOOL_CALLS]weather[ARGS]{FIRST}[TOOL_CALLS]weather[ARGS]{SECOND}",
    "granite-3": f"<|tool_call|>[{', '.join(OBJECTS)}]",
}
CALLS = [("weather", json.loads(FIRST)), ("weather", json.loads(SECOND))]
TOKENIZER = byte_tokenizer(special=["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|tool_call|>", "<|python_tag|>"])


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
    transcriber = Transcriber(
        Vocabulary(TOKENIZER), frozenset({END}), ReplyTables(shape_of(name)), shape_of(name), True
    )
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


def test_a_call_id_stays_out_of_the_name_even_if_the_template_shows_none():
    for name in ("mistral-named", "mistral-named-id"):
        transcriber = Transcriber(
            Vocabulary(TOKENIZER), frozenset({END}), ReplyTables(shape_of(name)), shape_of(name), True
        )
        tokens = TOKENIZER.encode(f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{SECOND}")
        events = [event for token in tokens for event in transcriber.feed(token)]
        assert summary(events + transcriber.finish("stop")[0]) == ("", "", CALLS[1:])


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_is_sent_before_the_next_one_ends(name):
    text = WRITTEN[name].partition("12")[0]
    assert summary(ReplyParser(shape_of(name)).feed(text)) == ("", "", CALLS[:1])


@pytest.mark.parametrize("name", FORMATS)
def test_a_single_call_ends_the_reply(name):
    parser = ReplyParser(shape_of(name, single_call=True))
    assert (summary(parser.feed(WRITTEN[name])), parser.complete) == (("", "", CALLS[:1]), True)


@pytest.mark.parametrize("finish", ["stop", "length"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_that_ends_anywhere_has_no_wrong_value(name, finish):
    for end in range(len(WRITTEN[name])):
        written = WRITTEN[name][:end]
        _, text, calls = parse(shape_of(name), [written], finish)
        if finish == "length":
            assert calls == CALLS[: len(calls)]
        for (_, arguments), (_, whole) in zip(calls, CALLS, strict=False):
            assert "city" in arguments
            assert arguments.items() <= whole.items()
        assert calls or text == written


@pytest.mark.parametrize("name", FORMATS)
def test_calls_before_one_that_is_cut_are_calls(name):
    _, text, calls = parse(shape_of(name), WRITTEN[name].partition("12")[0] + "1", "length")
    assert (calls, "weather" in text, text[-1]) == (CALLS[:1], True, "1")


@pytest.mark.parametrize("name", FORMATS)
def test_a_tagged_call_of_an_unknown_tool_is_passed_on_but_not_of_a_barred_one(name):
    other = Tool("other")
    unknown = ReplyShape(tool_format=FORMATS[name], tools=[other])
    called = [tool for tool, _ in parse(unknown, WRITTEN[name])[2]]
    assert called == ([] if FORMATS[name].bare else ["weather", "weather"])
    barred = replace(unknown, barred_tools=frozenset({"weather"}))
    assert parse(barred, WRITTEN[name]) == ("", WRITTEN[name].replace(NEXT_MESSAGE, "\n\n"), [])


FRAGMENTS = [
    *("<think>", "</think>", "<response>", "</response>", "<function=weather>", "</function>"),
    *("<parameter=city>", "</parameter>", "[ARGS]", "[CALL_ID]", "weather", "```", "word", OBJECTS[1]),
    *"{}[]<\"'\\,: \n",
]


@st.composite
def replies(draw):
    """A format's name, and its calls amid fragments of markup, with a stretch taken out."""
    name = draw(st.sampled_from(list(FORMATS)))
    markup = st.sampled_from([*sorted(FORMATS[name].markers), WRITTEN[name]])
    text = "".join(draw(st.lists(markup | st.sampled_from(FRAGMENTS), max_size=12)))
    start = draw(st.integers(0, len(text)))
    return name, text[:start] + text[start + draw(st.integers(0, 12)) :]


@given(replies(), st.sampled_from(["stop", "length"]), st.booleans(), st.booleans(), st.data())
def test_parsing_does_not_depend_on_where_the_chunks_split(reply, finish, starts_reasoning, single, data):
    name, text = reply
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    reasoning = data.draw(st.sampled_from(REASONING_FORMATS[:2]))
    shape = shape_of(name, reasoning=reasoning, starts_reasoning=starts_reasoning, single_call=single)
    assert parse(shape, pieces, finish) == parse(shape, [text], finish) == parse(shape, text, finish)


@given(replies(), st.sampled_from(["model", "stop_string", "length"]))
def test_every_character_is_text_or_part_of_a_call(reply, ending):
    name, text = reply
    scanner = CallScanner(shape_of(name), ToolParameters(shape_of(name).tools))
    parts = [part for character in text for part in scanner.feed(character)] + scanner.finish(ending)
    assert "".join(part if isinstance(part, str) else part.source for part in parts) == text


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "', "a\\n</tool_call>"),
        ("hermes", "", '<tool_call>{"'),
        ("hermes", "<tool_call>", '{"a": ['),
        ("hermes", "<think>a", " " * 8),
        ("hermes", "<think>", f"<tool_call>{OBJECTS[1]}</tool_call>"),
        ("qwen-xml", "<function=weather>\n<parameter=city>\n", "a\n</parameter>\n</function>\n"),
        ("gemma-4", "<|tool_call>call:weather{", "a:["),
        ("harmony", "<|channel|>analysis<|message|>", "<|end|> <|channel|"),
        ("harmony", "", HEADER + '{"'),
        ("qwen-xml", "", "<function=weather>\n<parameter=city>\n"),
    ],
)
def test_a_long_reply_is_read_alike_whole_and_in_pieces(name, start, repeated):
    text = start + repeated * (30_000 // len(repeated))
    pieces = [text[at : at + 16] for at in range(0, len(text), 16)]
    shape = shape_of(name, reasoning=THINK)
    assert parse(shape, pieces) == parse(shape, [text])
