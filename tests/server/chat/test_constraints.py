"""The layout that a grammar allows in each tool format, with tags as tokens and spelled out."""

from dataclasses import replace
from functools import partial

import pytest

from tests.server.chat.grammars import FORMATS, NAMES, Held, record, spelling, written
from tokometer.chat.formats import ReasoningFormat
from tokometer.errors import RequestError
from tokometer.generation import Tool

THINK = ReasoningFormat("<think>", "</think>")
WEATHER = Tool(
    "weather", "", record(city={"type": "string"}, days={"type": "integer"}) | {"required": ["city"]}
)
STRICT = replace(WEATHER, strict=True)
SHELL = Tool("shell", "", record(command={"type": "string"}))
TAGGER = Tool("tag", "", record(tags={"type": "array", "items": {"type": "string"}, "uniqueItems": True}))
FIRST = ("weather", {"city": "São\nPaulo", "days": 2})
SECOND = ("weather", {"city": "12"})
WRONG = [("whether", {"city": "a"}), ("weather", {"town": "a"}), ("weather", {"city": "a", "days": "two"})]

each_format = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(params=["tokens", "spelled"])
def held(request):
    return partial(Held, spelled=request.param == "spelled")


@each_format
def test_a_required_call_is_well_formed(held, name):
    calls = written(name, FIRST, SECOND)
    reply = held(name, [WEATHER], "required", reasoning=THINK)
    assert reply.allows(calls)
    assert reply.allows(f"<think>\nHm.\n</think>\n\n{calls}")
    for wrong in ("", "Hello", f"{calls} Done.", *(written(name, call) for call in WRONG)):
        assert not reply.allows(wrong)


@each_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_single_call_has_no_second(held, name, choice):
    reply = held(name, [STRICT], choice, single_call=True)
    assert reply.allows(written(name, FIRST))
    assert not reply.allows(written(name, FIRST, SECOND))


@each_format
def test_free_text_is_not_hindered(held, name):
    reply = held(name, [STRICT, SHELL], reasoning=THINK)
    call = written(name, FIRST)
    tagged = f"<|python_tag|>{call}" if name == "llama-3" else call
    for text in (
        "",
        "Hello {world} <b> [a] a <think> tag\n",
        '{"name": "Ann", "parameters": 2}',
        written(name, FIRST, SECOND),
        f"\n{call}\n",
        f"{call}\nThat is all.",
        f"One moment.\n{tagged}\nAnd:\n{tagged} Done.",
        f"\n<think>Use {FORMATS[name].open} here.</think>\n\n\n\n\n\nSure.\n{tagged}",
        f"<think>Hm.</think>\n\n{call}",
        written(name, ("shell", {"any": [1, {"a": None}], "thing": "é\n</b>"}), SECOND),
        written(name, ("shell", {})),
    ):
        assert reply.allows(text), text


@each_format
def test_beside_free_text_a_strict_tool_is_held_to_its_schema(held, name):
    reply = held(name, [STRICT, SHELL], reasoning=THINK)
    for call in WRONG[1:]:
        assert not reply.allows(written(name, call))
        assert not reply.allows(written(name, FIRST, call))
        assert not reply.allows(f"<think>Hm.</think> {written(name, call)}")
    assert not reply.allows(spelling(FORMATS[name].open))


def test_a_tool_that_is_not_strict_may_escape_characters_or_leave_a_value_empty():
    escaped = written("hermes", ("shell", {"a": "X"})).replace("X", r"\u00e9")
    assert Held("hermes", [STRICT, SHELL]).allows(escaped)
    empty = written("qwen-xml", ("shell", {"a": ""})).replace("\n\n", "\n")
    assert Held("qwen-xml", [STRICT, SHELL]).allows(empty)


def test_an_xml_call_without_its_opening_tag_is_held_too(held):
    reply = held("qwen-xml", [STRICT])
    assert reply.allows(written("qwen-xml", FIRST).removeprefix("<tool_call>"))
    assert not reply.allows(written("qwen-xml", WRONG[1]).removeprefix("<tool_call>"))


def test_no_grammar_is_needed_for_tools_that_are_not_strict():
    assert Held("hermes", [WEATHER, TAGGER]).grammar is None


def test_the_schemas_of_tools_that_are_not_enforced_are_not_read():
    odd = Tool("odd", "", {"$ref": "#/nowhere", "description": "a" * 300_000})
    assert Held("hermes", [STRICT, odd, TAGGER]).skipped == []


@each_format
def test_only_allowed_tools_can_be_called(held, name):
    reply = held(name, [WEATHER, SHELL], allowed=frozenset({"weather"}))
    assert reply.allows("Hello")
    assert reply.allows(written(name, WRONG[1]))
    assert not reply.allows(written(name, ("shell", {"command": "ls"})))
    assert not reply.allows(written(name, FIRST, ("shell", {"command": "ls"})))


@each_format
@pytest.mark.parametrize("key", ["city", "name", "n"])
def test_a_schema_beside_tools_allows_both(held, name, key):
    schema = {
        "anyOf": [record(**{key: {"type": "string"}}) | {"additionalProperties": False}, {"type": "array"}]
    }
    reply = held(name, [WEATHER, TAGGER], schema=schema, strict=True, reasoning=THINK)
    assert reply.allows_json({key: "Brest"})
    assert reply.allows_json({key: "weather"})
    assert reply.allows_json([1])
    assert reply.allows(written(name, FIRST, SECOND))
    assert not reply.allows_json({key: 1})
    assert not reply.allows(written(name, WRONG[1]))
    assert reply.skipped == ["tag#/properties/tags/uniqueItems"]


@each_format
def test_only_the_strict_tool_itself_is_refused(name):
    reply = Held(name, [STRICT, TAGGER], "required")
    assert reply.allows(written(name, ("tag", {"tags": ["a", "a"]})))
    assert not reply.allows(written(name, ("tag", {"tags": [1]})))
    with pytest.raises(RequestError, match="tag is strict, but #/properties/tags/uniqueItems"):
        Held(name, [WEATHER, replace(TAGGER, strict=True)])


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
@pytest.mark.parametrize("kind", ["integer", "string"])
def test_a_tool_that_cannot_be_called_is_named(name, kind):
    broken = Tool(
        "broken", "", record(x={"type": kind, "minimum": 2, "maximum": 1, "minLength": 2, "maxLength": 1})
    )
    with pytest.raises(RequestError, match=r"the schema of broken .*'x'"):
        Held(name, [WEATHER, broken], "required")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_named_call_may_have_an_id(held, choice):
    reply = held(replace(FORMATS["mistral-named"], id_tag="[CALL_ID]"), [STRICT], choice)
    call = '[TOOL_CALLS]weather{}[ARGS]{{"city": "a"}}'.format
    assert reply.allows(call("[CALL_ID]a1b2c3d4E") + call(""))
    assert not reply.allows(call("[CALL_ID]a1b2"))


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_bare_call_may_have_its_tag_or_a_type(held, choice):
    reply = held("llama-3", [STRICT], choice)
    call = written("llama-3", FIRST)
    assert reply.allows(f"<|python_tag|>{call}; {call}")
    assert reply.allows('{"type": "function", ' + call[1:])


def test_an_answer_may_stand_between_tags(held):
    tags = replace(THINK, answer_tags=("<response>", "</response>"))
    reply = held("granite-3", [STRICT], schema={"type": "integer"}, reasoning=tags)
    assert reply.allows("<think>Hm.</think><response>4</response>")
    assert reply.allows("<think>Hm.</think>4")
    assert not reply.allows("<think>Hm.</think><response>four</response>")
    assert held("granite-3", [STRICT], reasoning=tags).allows("<think>Hm.</think><response>Hi</response>")


@pytest.mark.parametrize("tags", [THINK, ReasoningFormat("[THINK]", "[/THINK]")])
def test_a_schema_holds_after_the_reasoning(held, tags):
    reply = held(schema={"type": "integer"}, reasoning=tags)
    assert reply.allows(f"{tags.open}Hm.{tags.close}\n4")
    assert not reply.allows(f"{tags.open}Hm.{tags.close}four{tags.close}4")
    assert held(schema={"type": "integer"}, reasoning=tags, starts_reasoning=True).allows(f"Hm.{tags.close}4")
