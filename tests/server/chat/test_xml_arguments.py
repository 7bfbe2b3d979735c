"""The values that a grammar allows in an XML call."""

import pytest

from tests.server.chat.grammars import Held, record, written
from tokometer.generation import Tool

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
LEVEL = {"$ref": "#/$defs/Level"}
DEFINITIONS = {"$defs": {"Level": STRING | {"enum": ["low", "high"]}}}


def held(parameters, strict=True):
    return Held("qwen-xml", [Tool("f", "", parameters, strict)], "required")


def call(**arguments):
    return written("qwen-xml", ("f", arguments))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING, ["", '"a"', "a\n\n<b></parameter>"], ["a\n</parameter>\nb"]),
        (LEVEL, ["low", "high"], ['"low"', "lo"]),
        ({"allOf": [LEVEL, {"const": "low"}]}, ["low"], ["high"]),
        ({"anyOf": [LEVEL, {"type": "null"}]}, ["low", "null"], ['"low"', "None"]),
        ({"type": ["string", "null"], "maxLength": 2}, ["é\n", "null"], ["abc"]),
        ({"enum": ["a", 1, None, True]}, ["a", "1", "null", "true"], ['"a"', "2", "false"]),
        ({"oneOf": [STRING, INTEGER | {"maximum": 9}]}, ["9", "10 a", "1.5", "[a]"], ["10"]),
        ({"anyOf": [STRING, {"type": "array", "items": INTEGER}]}, ["a", "[1, 2]", "5"], ['["a"]']),
        ({"enum": [1, ""], "minLength": 1}, ["1"], [""]),
        ({}, ["a", "[a", "1", '{"a": 1}'], []),
        (STRING | {"pattern": r"^\d+/$|b", "minLength": 2}, ["1/", "abc"], ["b", "1/a"]),
        (STRING | {"pattern": "(?i)(^a$)|(^b)"}, ["A", "bc"], ["ab"]),
        (STRING | {"format": "date-time"}, ["2024-01-31T10:00:00Z"], ["2024-02-30T10:00:00Z"]),
        (INTEGER, ["1"], ['"1"', ""]),
        (record(level=LEVEL), ['{"level": "low"}'], ['{"level": low}']),
        ({"type": "array", "items": {"$ref": "#"}}, ['[{"x": []}]'], ["[[]]"]),
    ],
)
def test_a_string_is_raw_and_any_other_value_is_json(schema, good, bad):
    reply = held(record(x=schema) | DEFINITIONS)
    assert [value for value in good + bad if reply.allows(call(x=value))] == good
    assert reply.skipped == []


def test_the_root_and_a_parameter_may_be_references():
    arguments = record(a=LEVEL, b={"$ref": "#/$defs/Arguments/properties/a"})
    reply = held({"$ref": "#/$defs/Arguments", "$defs": DEFINITIONS["$defs"] | {"Arguments": arguments}})
    assert reply.allows(call(a="low", b="high"))
    assert not reply.allows(call(a="low"))
    assert not reply.allows(call(a="low", b="high", c="low"))


def test_parameters_that_are_not_listed():
    reply = held(record(a=STRING) | {"additionalProperties": INTEGER})
    assert reply.allows(call(a="b", c=1, d=2))
    assert not reply.allows(call(a="b", c="d"))
    assert held(None).allows(call())
    assert not held(None).allows(call(a=1))


def test_what_only_xml_cannot_enforce_is_named_and_not_refused():
    reply = held({"anyOf": [record(a=STRING | {"format": "duration"}), record(b=INTEGER)]})
    assert reply.skipped == ["f#/anyOf", "f#/anyOf/0/properties/a/format"]
    assert reply.allows(call(b=1))
    assert not reply.allows(call(b="c"))


def test_a_tool_that_is_not_strict_may_have_a_malformed_schema():
    reply = held(record(a={"type": "text"}, b=INTEGER | {"minimum": "1"}), strict=False)
    assert reply.skipped == ["f#/properties/a/type", "f#/properties/b/minimum"]
    assert reply.allows(call(a="b", b=1))
