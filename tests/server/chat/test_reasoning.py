"""Reasoning: its tags, the calls and stop strings inside it, and prompts that have begun it."""

import pytest

from tests.support.replies import TOKENIZER, VOCABULARY, calls_of, shape_with, transcribe
from tokometer.chat.formats import REASONING_FORMATS
from tokometer.chat.shape import ReplyShape, reply_shape
from tokometer.generation import Chat, End, Message, Tool

THINK, GRANITE, MISTRAL, _ = REASONING_FORMATS
CALL = "<tool_call>\n<function=f>\n<parameter=text>\na\n</parameter>\n</function>\n</tool_call>"
A = ("f", {"text": "a"})
OPENED = shape_with("qwen-xml", None, reasoning=THINK, starts_reasoning=True)


def read(shape, text, **options):
    reply = transcribe(shape, text, **options)
    return reply.reasoning, reply.text, calls_of(reply)


@pytest.mark.parametrize(
    ("tags", "text", "reasoning", "answer"),
    [
        (MISTRAL, "[THINK]Two and two.[/THINK]Four.", "Two and two.", "Four."),
        (GRANITE, "<think>Add.</think><response>Four.</response>", "Add.", "Four."),
        (GRANITE, "<think>Add.</think>\n<response>\nFour.\n</response>\n", "Add.", "Four."),
        (
            GRANITE,
            "<think>Add.</think><response>Use </response> so.</response>",
            "Add.",
            "Use </response> so.",
        ),
        (GRANITE, "<think>Add.</think>Four.", "Add.", "Four."),
        (GRANITE, "<response>4</response>", "", "<response>4</response>"),
        (THINK, "<think>Add.</think><response>4</response>", "Add.", "<response>4</response>"),
    ],
)
def test_each_family_has_its_own_tags(tags, text, reasoning, answer):
    assert read(ReplyShape(reasoning=tags), text) == (reasoning, answer, [])


def test_a_call_may_follow_a_tagged_answer():
    text = '<think>Hm.</think><response>Wait.</response><|tool_call|>[{"name": "f"}]'
    assert read(shape_with("granite-3", None, reasoning=GRANITE), text) == ("Hm.", "Wait.", [("f", {})])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"I should look.\n{CALL}", ("I should look.", "", [A])),
        (f"<think>\n{CALL}\n{CALL}\n", ("", "", [A, A])),
        (f"Say {CALL}\n</think>\n{CALL}", (f"Say {CALL}", "", [A])),
        (f"Say {CALL}\n</think>", (f"Say {CALL}", "", [])),
        (f"Say {CALL} or not.", (f"Say {CALL} or not.", "", [])),
        (f"Say {CALL} Yes:\n{CALL}", (f"Say {CALL} Yes:", "", [A])),
        (CALL.replace("=f", "=g"), (CALL.replace("=f", "=g"), "", [])),
    ],
)
def test_calls_in_reasoning_are_made_only_if_the_reply_ends_with_them(text, expected):
    assert read(OPENED, text) == expected


def test_calls_in_reasoning_that_is_cut_off_are_drafts():
    assert read(OPENED, CALL, finish="length") == (CALL, "", [])
    assert read(OPENED, f"{CALL}</think>No.", stops=["</think>"]) == (CALL, "", [])


@pytest.mark.parametrize(
    ("stop", "reasoning", "answer"),
    [
        ("Question:", "The Question: a sum.", "4\n\n"),
        ("\n", "The Question: a sum.", "4"),
        ("</think>", "The Question: a sum.", ""),
        (".\n</think>\n", "The Question: a sum", ""),
    ],
)
def test_a_stop_string_ends_reasoning_only_with_its_tag(stop, reasoning, answer):
    reply = transcribe(OPENED, "The Question: a sum.\n</think>\n\n4\n\nQuestion: 5?", [stop], "length")
    assert (reply.reasoning, reply.text, reply.end) == (reasoning, answer, End("stop", stop))


def test_a_stop_string_applies_to_a_reply_that_does_not_reason():
    shape = ReplyShape(reasoning=THINK)
    assert transcribe(shape, "a. b", ["."]).text == "a"
    assert transcribe(shape, "<th", ["t"], "length").end == End("stop", "t")


def shape_after(prompt, begun=None, tags=THINK):
    """The system prompt and the user's message both leave a tag open."""
    user = Message("user", f"What is {tags.open}")
    chat = Chat([user, begun] if begun else [user], continue_last=bool(begun))
    text = f"<|start|>system\n{tags.close}{tags.open}<|end|>{user.content}<|end|><|start|>{prompt}"
    return reply_shape(chat, TOKENIZER.encode(text), VOCABULARY, tags, None)


@pytest.mark.parametrize(
    ("prompt", "begun", "expected"),
    [
        ("", None, ("", " on</think>4")),
        ("<think>\n", None, ("on", "4")),
        ("<think>\n\n</think>\n\n", None, ("", " on</think>4")),
        ("It is", Message("assistant", "It is"), ("", " on</think>4")),
        ("The tag <think>", Message("assistant", "The tag <think>"), ("", " on</think>4")),
        ("<think>\nGo", Message("assistant", "<think>\nGo"), (" on", "4")),
        ("<think>", Message("assistant", "<think>\n"), ("on", "4")),
        ("<think>\nGo", Message("assistant", "", reasoning="Go"), (" on", "4")),
        ("<think>\n" + "Café " * 9, Message("assistant", "Cafe\u0301 " * 9), (" on", "4")),
        ("<think>\n\n</think>\n\nIt is", Message("assistant", "It is"), ("", " on</think>4")),
        ("<think>a</think>It is", Message("assistant", "<think>a</think>It is"), ("", " on</think>4")),
        ("It is", Message("assistant", "<think>a</think>It is"), ("", " on</think>4")),
    ],
)
def test_the_prompt_says_whether_the_reply_starts_inside_reasoning(prompt, begun, expected):
    assert read(shape_after(prompt, begun), " on</think>4") == (*expected, [])


def test_no_reasoning_is_looked_for_once_the_prompt_has_closed_it():
    begun = Message("assistant", "[THINK]a[/THINK]It is")
    assert shape_after(begun.content, begun, MISTRAL).reasoning is None
    assert shape_after("", None, MISTRAL).reasoning == MISTRAL


def test_a_continued_answer_loses_its_closing_tag():
    begun = Message("assistant", "<think>a</think><response>It is")
    assert read(shape_after(begun.content, begun, GRANITE), " 4.</response>") == ("", " 4.", [])


def test_tools_that_are_shown_but_not_allowed_are_barred():
    chat = Chat([], [Tool("f"), Tool("g")], allowed_tools=frozenset("f"))
    assert reply_shape(chat, [], VOCABULARY, None, None).barred_tools == {"g"}
