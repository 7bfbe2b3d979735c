"""What is enforced of a schema, what is skipped, and what is refused."""

import datetime
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, HttpUrl

from tests.server.chat.grammars import Held, record
from tokometer.chat.grammar import grammar_check
from tokometer.errors import RequestError

INTEGER = {"type": "integer"}
STRING = {"type": "string"}
SELF = {"$ref": "#"}
EMAIL = STRING | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.+-]+@[a-z0-9.-]+\.[a-z]{2,}$"}
CLOSED = {"type": "object", "additionalProperties": False}
INTEGERS = {"type": "object", "additionalProperties": INTEGER}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (INTEGERS | {"propertyNames": STRING}, {"a": 1}, {"a": "b"}),
        (INTEGERS | {"propertyNames": STRING | {"enum": ["a", "b"]}}, {"b": 1}, {"c": 1}),
        (INTEGERS | {"propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"ba": 1}),
        ({"type": "array", "items": [STRING], "additionalItems": INTEGER}, ["a", 1], ["a", "b"]),
        ({"type": "array", "prefixItems": [STRING], "items": False}, ["a"], ["a", 1]),
        ({"type": "array", "uniqueItems": False, "maxItems": 1.0}, [1], [1, 2]),
        ({"properties": {"a": {"not": {}}}, "readOnly": True, "deprecated": True}, {}, {"a": 1}),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1, "a"),
        (INTEGER | {"format": "int64", "maximum": 2**53 - 1, "multipleOf": 5, "enum": None}, 10, 11),
        ({"type": "number", "minimum": -1.7976931348623157e308}, -1.5, "a"),
        (STRING | {"format": "starts_with", "pattern": "^a.*"}, "ab", "ba"),
        (STRING | {"pattern": r"^[(?=]\(?=$"}, "?=", "a"),
        (record(kids={"type": "array", "items": SELF}), {"kids": [{"kids": []}]}, {"kids": [{}]}),
        (record(a=INTEGER, b={"$ref": "#/properties/a"}), {"a": 1, "b": 2}, {"a": 1, "b": "c"}),
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": INTEGER, "unused": {"not": STRING}}}, 1, "a"),
        ({"$ref": "#n", "$defs": {"a": INTEGER | {"$anchor": "n"}}}, 1, "a"),
        ({"$id": "https://a.test/b", "$ref": "c", "$defs": {"c": INTEGER | {"$id": "c"}}}, 1, "a"),
        (record(uniqueItems={"const": {"not": 1}}), {"uniqueItems": {"not": 1}}, {"uniqueItems": {}}),
        (STRING | {"required": True, "uniqueItems": True}, "a", 1),
        (INTEGER | {"x-guidance": {"lenient": 5}}, 1, "a"),
    ],
)
def test_a_strict_schema_is_enforced_whole(schema, good, bad):
    reply = Held(schema=schema, strict=True)
    assert (reply.allows_json(good), reply.allows_json(bad), reply.skipped) == (True, False, [])


@pytest.mark.parametrize(
    ("schema", "skipped", "good", "bad"),
    [
        (record(to=EMAIL), ["properties/to/pattern"], {"to": "a@b.org"}, {"to": "a"}),
        (STRING | {"pattern": r"(a)\1", "maxLength": 2}, ["pattern"], "aa", "aaa"),
        (STRING | {"format": "path", "pattern": "^/"}, ["format"], "/a", "a"),
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, ["uniqueItems"], [1], ["a"]),
        (INTEGER | {"not": {"const": 1}, "if": {"minimum": 1}, "then": False}, ["not", "if"], 0, "a"),
        (INTEGERS | {"propertyNames": {"maxLength": 3}}, ["propertyNames"], {"a": 1}, {"a": "b"}),
        ({"type": "number", "multipleOf": 1e-12, "minimum": 1}, ["multipleOf"], 1.5, 0),
        ({"type": "object", "properties": {"a": INTEGER}, "minProperties": 2}, ["minProperties"], {}, 1),
        (
            CLOSED | record(a=INTEGER) | {"patternProperties": {"^x": {}, "y$": {}}},
            ["patternProperties", "additionalProperties"],
            {"a": 1, "xy": 1},
            {"a": "b"},
        ),
        (
            {"type": "object", "properties": {"a": SELF | {"required": ["b"]}}},
            ["properties/a/required"],
            {"a": {"b": 1}},
            {"a": 1},
        ),
    ],
)
def test_only_the_keyword_is_skipped_and_only_strict_is_refused(schema, skipped, good, bad):
    reply = Held(schema=schema)
    assert (reply.allows_json(good), reply.allows_json(bad)) == (True, False)
    assert reply.skipped == [f"#/{path}" for path in skipped]
    with pytest.raises(RequestError, match=f"#/{skipped[0]} cannot be enforced: .*set strict to false"):
        Held(schema=schema, strict=True)


def test_a_refusal_gives_the_whole_cause():
    with pytest.raises(RequestError, match=r"regex parse error: .* unclosed character class"):
        Held(schema=STRING | {"pattern": "a[^]"}, strict=True)


class Cat(BaseModel):
    kind: Literal["cat"]
    friend: "Cat | None" = Field(None, description="Another cat.")


class Dog(BaseModel):
    kind: Literal["dog"]
    toys: set[str]


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    id: UUID4
    since: datetime.date
    site: HttpUrl
    folder: Path
    place: tuple[float, str]


def test_a_pydantic_model():
    reply = Held(schema=Home.model_json_schema())
    home = {
        "pet": {"kind": "cat", "friend": {"kind": "cat", "friend": None}},
        "id": str(uuid.UUID(int=1, version=4)),
        "since": "2024-02-03",
        "site": "https://a.test/",
        "folder": "/a",
        "place": [1.5, "a"],
    }
    assert reply.allows_json(home)
    assert sorted(reply.skipped) == ["#/$defs/Dog/properties/toys/uniqueItems", "#/properties/folder/format"]
    for wrong in ({"pet": {"kind": "dog"}}, {"id": str(uuid.UUID(int=1, version=1))}, {"site": "a b"}):
        assert not reply.allows_json(home | wrong)


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        (SELF, "no value fits"),
        ({"anyOf": [SELF, INTEGER]}, "leads back to itself"),
        (record(next=SELF), "without end"),
        ({"type": "array", "items": SELF, "minItems": 1}, "without end"),
        (INTEGERS | {"additionalProperties": SELF, "minProperties": 1}, "without end"),
        (record(a={"not": {}}), "no value fits"),
        (record(a=INTEGER | {"minimum": 2, "maximum": 1}), "required property 'a'"),
        ({"allOf": [INTEGER, STRING]}, "Unsatisfiable"),
        (record(a={"$ref": "#/$defs/lost"}), r"#/properties/a/\$ref points to '#/\$defs/lost'"),
        ({"$ref": "https://a.test/schema.json"}, "Nothing is fetched"),
        (record(a={"type": "text"}), "malformed at #/properties/a/type"),
        ({"properties": {"a": 1}}, "malformed at #/properties/a"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_refused(schema, said):
    with pytest.raises(RequestError, match=said) as refusal:
        Held(schema=schema)
    assert (refusal.value.status, refusal.value.code) == (400, "invalid_schema")


def test_an_optional_part_that_never_ends_cannot_be_entered():
    endless = {"$ref": "#/$defs/endless"}
    reply = Held(schema=CLOSED | {"properties": {"a": endless}, "$defs": {"endless": record(a=endless)}})
    assert reply.allows("{}")
    assert not reply.after('{"')


@pytest.mark.parametrize("pattern", ["^mark$", "^(mark|mark)$", "^m[a]r{1}k$"])
def test_a_pattern_that_matches_only_listed_names_is_no_dead_end(pattern):
    schema = (
        CLOSED | record(mark=INTEGER | {"multipleOf": 2}) | {"patternProperties": {pattern: {"maximum": 5}}}
    )
    reply = Held(schema=schema, strict=True)
    assert [reply.allows_json({"mark": mark}) for mark in (4, 3, 6)] == [True, False, False]
    assert not reply.after('{"mark": 4,')
    schema["patternProperties"]["^x"] = STRING
    assert Held(schema=schema).allows_json({"mark": 4, "xy": "a"})


def test_skipping_takes_few_compiles(monkeypatch):
    compiled = []
    compile_error = grammar_check.compile_error
    monkeypatch.setattr(
        grammar_check, "compile_error", lambda lark: compiled.append(lark) or compile_error(lark)
    )
    properties = {f"a{n}": STRING | {"pattern": f"^a{n}$"} for n in range(200)}
    properties |= {f"b{n}": STRING | {"pattern": f"(?!{n})", "format": f"f{n}"} for n in range(200)}
    properties["c"] = STRING | {"pattern": "[^]"}
    assert len(Held(schema=record(**properties)).skipped) == 401
    assert 0 < len(compiled) < 40
