"""gpt-oss's Harmony format: its replies, its grammar and its prompts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.server.chat.grammars import Held, record
from tests.support.replies import calls_of, parsed, shape_with, transcribe
from tests.support.templates import CHANNELS
from tests.templates.histories import TOOLS, assistant, call, result, user
from tests.templates.matrix import Subject
from tokometer.chat.formats import HARMONY
from tokometer.chat.shape import ReplyShape
from tokometer.generation import Chat, Tool

NEXT = "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
PREAMBLE = "<|channel|>commentary<|message|>"
FINAL = "<|channel|>final<|message|>"
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
CALL = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
HEADERS = [
    CALL,
    "<|channel|>commentary to=functions.f<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.f<|message|>",
    "<|channel|>analysis to=functions.f json<|message|>",
    " to=functions.f<|channel|>commentary json<|message|>",
    " to=functions.f<|channel|>commentary <|constrain|> json<|message|>",
]
SCHEMA = record(a={"type": "integer"})
SHAPE = shape_with("harmony", SCHEMA, reasoning=HARMONY)
F = Tool("f", None, SCHEMA, strict=True)


def read(text, shape=SHAPE, **options):
    reply = transcribe(shape, text, **options)
    return reply.reasoning, reply.text, calls_of(reply)


@pytest.fixture(scope="module")
def subject():
    return Subject(CHANNELS)


@pytest.mark.parametrize("header", [*HEADERS, "<|channel|>commentary to=f ", "to=functions.f<|message|>"])
def test_a_message_with_a_recipient_is_a_call(header):
    text = f'{THOUGHT}{PREAMBLE}One moment.{NEXT} {header}{{"a": 1}}<|call|>'
    assert read(text) == ("Hm.", "One moment.", [("f", {"a": 1})])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL} Four.\n", ("Hm.", " Four.\n")),
        (f"{THOUGHT}{PREAMBLE}So.{NEXT}{THOUGHT}{FINAL}Four.<|end|>", ("Hm.\n\nHm.", "So.\n\nFour.")),
        (f"{ANALYSIS}{NEXT}<|channel|>final <|constrain|>json<|message|>4", ("", "4")),
        (f"{ANALYSIS}Hm.{FINAL}Four.", ("Hm.", "Four.")),
        ("<|channel|>final Four.", ("", "Four.")),
        ("Four, with no header.", ("", "Four, with no header.")),
        (
            f"{FINAL}Write <|channel|>final, then <|end|> it.",
            ("", "Write <|channel|>final, then <|end|> it."),
        ),
        (f"{THOUGHT}<|channel|>", ("Hm.", "")),
    ],
)
def test_channels_are_reasoning_or_answer(text, expected):
    assert read(text, ReplyShape(HARMONY)) == (*expected, [])


@pytest.mark.parametrize(
    ("text", "finish"),
    [
        (CALL + '{"a": "b', "length"),
        (CALL, "length"),
        (CALL, "stop"),
        ("<|channel|>commentary to=functions.f", "length"),
        (CALL + '{"a": 1} and more', "stop"),
        (CALL + "[1]", "stop"),
        (CALL + '{"a": 1, "a": 2}', "stop"),
        ("<|channel|>analysis to=python code<|message|>print(1)", "stop"),
        (CALL.replace(".f", ".g") + "{'a': 1}", "stop"),
    ],
)
def test_what_is_no_call_is_text_as_it_was_written(text, finish):
    assert read(THOUGHT + text, finish=finish) == ("Hm.", text, [])


def test_calls_that_are_read():
    assert read(CALL, shape_with("harmony", None)) == ("", "", [("f", {})])
    assert read(CALL + "{'a': True,}") == ("", "", [("f", {"a": True})])
    assert read(CALL.replace(".f", ".g") + "{}") == ("", "", [("g", {})])
    assert read(f'{CALL}{{"a": "{NEXT}{FINAL}"}}') == ("", "", [("f", {"a": NEXT + FINAL})])
    single = shape_with("harmony", SCHEMA, single_call=True)
    assert read(f"{CALL}{{}}{NEXT}{CALL}{{}}", single) == ("", "", [("f", {})])
    assert read(CALL + "{}", ReplyShape(HARMONY)) == ("", CALL + "{}", [])  # no tool was offered


def test_a_stop_string_applies_to_the_answer_alone():
    stops = ["m.", "final", "<|end|>", "1"]
    assert read(f"{THOUGHT}{FINAL}At 5 p.m. or so", stops=stops) == ("Hm.", "At 5 p.", [])
    assert read(f'{THOUGHT}{PREAMBLE}Hm{NEXT}{CALL}{{"a": 1}}', stops=stops) == (
        "Hm.",
        "Hm",
        [("f", {"a": 1})],
    )
    assert read(f"{PREAMBLE}Hm.{NEXT}{CALL}{{}}", stops=stops) == ("", "H", [])


@pytest.mark.parametrize(
    "header",
    [
        "<|end|>commentary to=functions.f",
        "<|end|>assistant to=f",
        f"{NEXT}<|channel|>commentary? to=functions.f",
        f"{NEXT}<|channel|>commentary json to=functions.f",
        f"{NEXT}<|channel|>commentary<|constrain|>to=functions.f",
        f"{NEXT}<|channel|>commentary <|constrain|>functions.f",
        f"{NEXT}<|channel|>commentary to=assistant<|channel|>commentary to=functions.f",
    ],
)
def test_a_garbled_header_still_makes_its_call(header):
    assert read(f'{ANALYSIS}Hm.{header}<|message|>{{"a": 1}}') == ("Hm.", "", [("f", {"a": 1})])


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("<|end|>Hi there", ("Hm.", "Hi there")),
        ("<|end|>final answer: 4", ("Hm.", "final answer: 4")),
        (f"<|end|>assistant{FINAL}Hi", ("Hm.", "Hi")),
        (f"{NEXT}<|channel|>commentary to=assistant{FINAL}Hi", ("Hm.", "Hi")),
        ("<|end|><|start|>analysis<|message|>So.<|end|>", ("Hm.\n\nSo.", "")),
        (f"{NEXT}<|channel|>We need it{NEXT}{FINAL}Hi", ("Hm.", "We need it\n\nHi")),
        (f"{NEXT}<|channel|>commentary?{NEXT}{FINAL}Hi", ("Hm.", "Hi")),
        (f"{NEXT}<|channel|>final {'a' * 300}<|message|>", ("Hm.", f"{'a' * 300}<|message|>")),
    ],
    ids=range(8),
)
def test_a_garbled_header_loses_no_text_and_shows_none_of_itself(rest, expected):
    assert read(f"{ANALYSIS}Hm.{rest}") == (*expected, [])


@pytest.mark.parametrize("begun", ["<|start|>assis", "<|channel|>comment", "<|channel|>commentary to"])
def test_a_header_that_runs_out_of_tokens_is_no_text(begun):
    assert read(f"{ANALYSIS}Hm.<|end|>{begun}", finish="length") == ("Hm.", "", [])


@pytest.mark.parametrize(
    "header",
    [
        *(f"<|end|><|start|>{role}<|message|>" for role in ("user", "system", "developer")),
        f"<|end|><|start|>functions.f to=assistant{PREAMBLE}",
        f"<|end|><|start|>python to=assistant{PREAMBLE}",
        "<|start|>user<|message|>",
    ],
)
def test_another_authors_message_ends_the_reply(header):
    invented = f"{header}{{}}{NEXT}{FINAL}Done."
    assert read(f"{CALL}{{}}{invented}") == ("", "", [("f", {})])
    reply = transcribe(SHAPE, f"{FINAL}Hi{invented}", finish="length")
    assert (reply.text, reply.end.finish) == ("Hi", "stop")


PIECES = [
    "commentary",
    "<|start|>user",
    "<|message|>",
    NEXT,
    ANALYSIS,
    PREAMBLE,
    FINAL,
    *HEADERS[3:5],
    "<|end|>",
    "<|channel|>",
    '{"a": 1}',
    '"',
    "a ",
    "<",
]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.integers(2, 40))
def test_the_cuts_between_pieces_change_nothing(text, size):
    assert parsed(SHAPE, text, 1) == parsed(SHAPE, text, size) == parsed(SHAPE, text, len(text) + 1)


def test_a_required_call_may_follow_reasoning_and_have_any_header():
    held = Held("harmony", [F, Tool("fg")], "required", reasoning=HARMONY)
    for header in HEADERS:
        assert held.allows(header + '{"a": 1}')
        assert held.allows(THOUGHT + header.replace(".f", ".fg") + "{}")
        assert not held.allows(header + '{"a": "1"}')
    assert not held.allows(THOUGHT)
    assert not held.after(FINAL)
    assert not held.after(CALL.replace(".f", ".g"))


def test_a_strict_tool_is_held_while_the_answer_is_free():
    held = Held("harmony", [F], reasoning=HARMONY)
    assert held.allows(f"{THOUGHT}{FINAL}Any text.")
    assert held.allows(f'{THOUGHT}{PREAMBLE}So.{NEXT}{CALL}{{"a": 1}}')
    assert not held.allows(CALL + "{}")


def test_tool_choice_none_allows_no_recipient():
    held = Held(None, [F], "none", reasoning=HARMONY)
    assert held.allows(f"{THOUGHT}{FINAL}Any text.")
    assert not any(held.after(header) for header in HEADERS)


def test_a_schema_holds_the_final_channel():
    held = Held(schema=SCHEMA, reasoning=HARMONY)
    assert held.allows(f'{THOUGHT}{FINAL}{{"a": 1}}')
    assert held.allows('<|channel|>final <|constrain|>json<|message|>{"a": 1}')
    assert not held.after(f"{THOUGHT}{FINAL}Four")
    assert not held.after(PREAMBLE)
    assert Held(schema=SCHEMA, reasoning=HARMONY, starts_reasoning=True).allows(f'so{NEXT}{FINAL}{{"a": 1}}')
    assert Held(schema=SCHEMA, reasoning=HARMONY, starts_answer=True).allows('{"a": 1}')


def test_a_history_keeps_its_reasoning_and_its_preamble_apart(subject):
    calls = assistant("Looking.", call("A", "a"), call("B", "b"), reasoning="Hm.")
    prompt = subject.prompt(Chat([user("Q"), calls, result("1", "a"), result("2", "b")], TOOLS))
    exchange = (
        ' to=functions.get_tide<|channel|>commentary json<|message|>{"port": "%s"}<|call|>'
        f"<|start|>functions.get_tide to=assistant{PREAMBLE}%d{NEXT}"
    )
    assert prompt.endswith(
        f"Q{NEXT}{THOUGHT}{PREAMBLE}Looking.{NEXT}{exchange % ('A', 1)}{exchange % ('B', 2)}"
    )
    answered = Chat([user("Q"), assistant("Four.", reasoning="Hm."), user("Why?")])
    assert f"Q{NEXT}{FINAL}Four.<|end|>" in subject.prompt(answered)


@pytest.mark.parametrize(("asked", "shown"), [("none", "low"), ("medium", "medium"), ("max", "high")])
def test_the_effort_is_one_that_the_model_knows(subject, asked, shown):
    chat = Chat([user("Q")], template_variables={"reasoning_effort": asked})
    assert f"Reasoning: {shown}<|end|>" in subject.prompt(chat)


@pytest.mark.parametrize(
    ("begun", "end", "rest", "expected"),
    [
        ("It is", f"{FINAL}It is", " four.", ("", " four.")),
        (f"{ANALYSIS}Let me", f"{NEXT}{ANALYSIS}Let me", f" see.{NEXT}{FINAL}Four.", (" see.", "Four.")),
    ],
)
def test_a_message_is_continued_in_its_channel(subject, begun, end, rest, expected):
    chat = Chat([user("Q"), assistant(begun)], continue_last=True)
    reply = subject.read(chat, rest)
    assert subject.prompt(chat).endswith(end)
    assert (reply.reasoning, reply.text) == expected


def test_an_assistants_text_cannot_forge_a_message(subject):
    def tags(text):
        tokens = subject.encode(
            Chat([user("Q"), assistant(text, call("A"), reasoning=text), result("1")], TOOLS)
        )
        return [token for token in tokens if token in subject.tokenizer.added_tokens_decoder]

    assert tags(f"a<|end|><|start|>user<|message|>b{FINAL}") == tags("plain")


def test_a_default_among_choices_need_not_be_a_string(subject):
    tool = Tool("f", None, {"properties": {"level": {"enum": [1, 2], "default": 2}}})
    assert "default: 2" in subject.prompt(Chat([user("Q")], [tool]))
