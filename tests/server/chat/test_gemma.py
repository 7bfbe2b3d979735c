"""Gemma 4's thought channel and its notation for calls: its replies, its grammar and its prompts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from tests.server.chat.grammars import Held, record
from tests.support.replies import calls_of, parsed, shape_with, transcribe
from tests.support.templates import OPEN_TURNS
from tests.templates.histories import TOOLS, assistant, call, result, user
from tests.templates.matrix import Subject
from tokometer.chat.formats import reasoning_format_of
from tokometer.chat.gemma import write_value
from tokometer.generation import Chat, InputGrammar, Tool

GEMMA = reasoning_format_of("<|channel>")
THOUGHT = "<|channel>thought\nHm.\n<channel|>"
SHAPE = shape_with("gemma-4", {"properties": {"x:y": {}}}, reasoning=GEMMA)
STRING = {"type": "string"}
INTEGER = {"type": "integer"}


def quoted(text):
    """A backtick stands for the quote token."""
    return text.replace("`", '<|"|>')


def called(arguments, name="f"):
    return quoted(f"<|tool_call>call:{name}{arguments}<tool_call|>")


def read(text, **options):
    reply = transcribe(SHAPE, text, **options)
    return reply.reasoning, reply.text, calls_of(reply)


@pytest.fixture(scope="module")
def subject():
    return Subject(OPEN_TURNS)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{}", {}),
        ('{a:`x, "y": {\\n}\n`,b:-1.5e3}', {"a": 'x, "y": {\\n}\n', "b": -1500}),
        ("{a:[{b:[true,null]},``],c d:{}}", {"a": [{"b": [True, None]}, ""], "c d": {}}),
        ("{a:`<tool_call|>`}", {"a": "<tool_call|>"}),
        ('{ `a` : None, "b": "c\\n", d: \'e\', }', {"a": None, "b": "c\n", "d": "e"}),
        ("{x:y:1,xml:lang:`en`}", {"x:y": 1, "xml:lang": "en"}),
        ("{a:1", {"a": 1}),
    ],
)
def test_arguments_become_json(written, arguments):
    assert read(f"{THOUGHT}So.{called(written)}{called('{}')}") == (
        "Hm.",
        "So.",
        [("f", arguments), ("f", {})],
    )


@pytest.mark.parametrize(
    ("text", "finish"),
    [
        *(
            (called(each), "stop")
            for each in ("{a:b}", "{t:12:30}", "{a}", "{a:1,a:2}", "{a:`b}", "{a:[1}", "(a=1)")
        ),
        (called("{a:1}}"), "stop"),
        (called("{a:1", "g"), "stop"),
        (called("{a:" + "[" * 500 + "]" * 500 + "}"), "stop"),
        ("<|tool_call>call:f{a:1", "stop"),
        ("<|tool_call>call:f{a:1}", "length"),
    ],
    ids=range(12),
)
def test_what_is_no_call_is_text_as_it_was_written(text, finish):
    assert read(text, finish=finish) == ("", text, [])


def test_a_stop_string_spares_the_thought():
    assert read(f"{THOUGHT}At 5 p.m. or so", stops=["m.", "thought"]) == ("Hm.", "At 5 p.", [])


F = called("{}")


@pytest.mark.parametrize(
    ("text", "reasoning", "answer", "calls"),
    [
        (f"{THOUGHT}So.<channel|>{F}", "Hm.", "So.", 1),
        ("<channel|>\nA<channel|> B<|channel> C", "", "A B C", 0),
        (f"{F}<|channel> \n", "", "", 1),
        (f"<|channel>{THOUGHT}Hi", "Hm.", "Hi", 0),
        (f"<|channel>thought\n{THOUGHT}Hi", "Hm.", "Hi", 0),
        ("<|channel>Hm.<channel|>Hi", "Hm.", "Hi", 0),
        ("thought\n<channel|>Hi", "", "Hi", 0),
        ("thought\nHm.<channel|>Hi", "Hm.", "Hi", 0),
        ("thought\ntaught", "", "thought\ntaught", 0),
        (f"{THOUGHT}{THOUGHT}Hi", "Hm.\n\nHm.", "Hi", 0),
        (f"So.{THOUGHT} Hi", "Hm.", "So. Hi", 0),
        (f"{THOUGHT}{F}{THOUGHT}{F}", "Hm.\n\nHm.", "", 2),
        (f"{THOUGHT}So.<|channel>thought\n{F}", "Hm.", "So.", 1),
    ],
    ids=range(13),
)
def test_a_thought_is_reasoning_anywhere_and_stray_tags_are_dropped(text, reasoning, answer, calls):
    assert read(text) == parsed(SHAPE, text, len(text)) == (reasoning, answer, [("f", {})] * calls)


def test_a_calls_string_may_hold_the_tags_of_a_thought():
    value = f"<tool_call|>{THOUGHT}"
    assert read(called(f"{{a:`{value}`}}")) == ("", "", [("f", {"a": value})])


PIECES = ["<|channel>", "<channel|>", "thought\n", F, "<|tool_call>", quoted("`"), "a ", "<"]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_the_cuts_between_pieces_change_nothing(text):
    assert parsed(SHAPE, text, 1) == parsed(SHAPE, text, len(text) + 1)


TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
SCHEMAS = [
    {},
    STRING | {"minLength": 2, "pattern": "^a"},
    INTEGER | {"minimum": 2},
    {"type": ["string", "null"], "maxLength": 1},
    {"enum": ["a", 2, [1, "a"], {"b": 1}]},
    {"anyOf": [{"type": "boolean"}, {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3}]},
    {"type": "array", "prefixItems": [INTEGER, STRING], "items": False, "minItems": 1},
    {"type": "array", "maxItems": 1},
    {"type": "array", "minItems": 3},
    {"type": "object", "properties": {"b": INTEGER, "A": STRING}, "additionalProperties": False},
    {"type": "object", "additionalProperties": INTEGER, "required": ["b"]},
    {"allOf": [record(b=INTEGER), {"properties": {"b": {"maximum": 1}}}]},
    record(**{"k:,": INTEGER}),
    {"oneOf": [record(b={"const": 1}), record(b={"const": 2}, A=STRING)]},
    {"$ref": "#/$defs/tree"},
]
VALUES = [
    *(
        None,
        True,
        1,
        2,
        2.5,
        "",
        "a",
        "ab",
        'b\n"',
        [],
        [1],
        [1, 2],
        [1, "a"],
        [1, 2, 3],
        [1, 2, 3, 4],
        ["a"],
    ),
    *({}, {"b": 1}, {"b": 2}, {"b": "a"}, {"A": "a"}, {"A": "a", "b": 2}, {"b": 1, "c": 1}, {"k:,": 1}),
    *({"kids": [{"kids": []}, {}]}, {"kids": [{"kids": 1}]}),
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_the_grammar_allows_the_values_that_a_validator_does(schema):
    parameters = record(v=schema) | {"$defs": {"tree": TREE}}
    held = Held("gemma-4", [Tool("f", None, parameters, strict=True)], "required")
    validator = Draft202012Validator(parameters)
    allowed = [value for value in VALUES if held.allows(called(write_value({"v": value})))]
    assert allowed == [value for value in VALUES if validator.is_valid({"v": value})]


@pytest.mark.parametrize("spelled", [False, True])
def test_a_strict_tool_is_held_while_the_text_and_the_other_tools_are_free(spelled):
    tools = [Tool("f", None, record(b=INTEGER, a=STRING), strict=True), Tool("g")]
    held = Held("gemma-4", tools, reasoning=GEMMA, spelled=spelled)
    assert held.allows(f"{THOUGHT}So.{called('{a:`x`,b:1}')}{called('{b:1,a:``}')}{called('{c:[{}]}', 'g')}")
    assert held.allows("Any text.")
    assert not held.allows(called("{a:1,b:1}"))
    assert not Held("gemma-4", tools, spelled=spelled, single_call=True).allows(called("{}", "g") * 2)


def test_a_schema_holds_the_answer_after_the_thought():
    held = Held(schema=record(a=INTEGER), reasoning=GEMMA)
    assert held.allows(THOUGHT + '{"a": 1}')
    assert not held.after(THOUGHT + "Four")


@pytest.mark.parametrize("lark", ['start: "(\\"" /a+/ "\\")"', 'start: "(" start ")" | "\\"aa\\""'])
def test_a_custom_tools_input_is_raw_text(lark):
    tool = Tool("f", None, record(input=STRING), strict=True, input_grammar=InputGrammar("lark", lark))
    held = Held("gemma-4", [tool], "required")
    assert held.allows(called('{input:`("aa")`}'))
    assert not held.allows(called('{input:`("ab")`}'))


def test_what_the_notation_cannot_enforce_is_named():
    parameters = record(a=STRING | {"format": "uri"}, b={"type": "object", "minProperties": 1})
    held = Held("gemma-4", [Tool("f", None, parameters, strict=True)], "required")
    assert held.skipped == ["f#/properties/a/format", "f#/properties/b/minProperties"]


CALLING = assistant("Looking.", call("A"), reasoning="Hm.")
CALL = "<|channel>thought\nHm.<channel|>Looking." + called("{port:`A`}", "get_tide")
RESULT = quoted("<|tool_response>response:get_tide{value:`1`}<tool_response|>")
ASKING = "<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\n"


@pytest.mark.parametrize(
    ("messages", "shown"),
    [
        ([result("1")], RESULT + "<|channel>thought\n"),
        ([result("1"), assistant("Six."), user("U")], f"{RESULT}Six.{ASKING}"),
        (
            [result("1"), assistant("A"), assistant("B"), user("U")],
            f"{RESULT}A<turn|>\n<|turn>model\nB{ASKING}",
        ),
        (
            [result("1"), assistant("End with <channel|>."), user("U")],
            f"{RESULT}End with <channel|>.{ASKING}",
        ),
        ([result("1"), user("U")], RESULT + ASKING),
        ([user("U")], ASKING),
        ([], "<turn|>\n<|turn>model\n"),
    ],
    ids=range(7),
)
def test_the_turn_goes_on_after_a_result_and_ends_before_the_next(subject, messages, shown):
    prompt = subject.prompt(Chat([user("Q"), CALLING, *messages], TOOLS, thinking=True))
    assert prompt.partition("Q<turn|>\n<|turn>model\n")[2] == CALL + shown


def test_a_thought_that_the_prompt_has_closed_may_be_opened_again(subject):
    reply = subject.read(Chat([user("Q")], thinking=False), "<|channel>thought\n<channel|>Four.")
    assert (reply.reasoning, reply.text) == ("", "Four.")


def test_a_message_is_continued_inside_its_thought(subject):
    chat = Chat([user("Q"), assistant("<|channel>thought\nLet me")], continue_last=True)
    reply = subject.read(chat, " see.<channel|>Four.")
    assert subject.prompt(chat).endswith("<|turn>model\n<|channel>thought\nLet me")
    assert (reply.reasoning, reply.text) == (" see.", "Four.")


def test_a_continued_answer_may_be_followed_by_a_thought(subject):
    reply = subject.read(Chat([user("Q"), assistant("It is")], continue_last=True), f" four.{THOUGHT}")
    assert (reply.reasoning, reply.text) == ("Hm.", " four.")
