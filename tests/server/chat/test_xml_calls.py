"""XML calls: where their values end, and which types those get."""

import json

import pytest

from tests.support.replies import calls_of, shape_with, transcribe

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
OPTIONAL_STRING = {"anyOf": [STRING, NULL]}
DEFINITIONS = {
    "Count": INTEGER,
    "When": {"type": "object", "properties": {"day": INTEGER}},
    "Level": {"enum": ["low", "1", "None"]},
    "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, INTEGER]},
    "a/b c": STRING,
}
TWO = {"properties": {"a": STRING, "b": INTEGER}, "required": ["a"]}
A = "<parameter=a>\nx\n</parameter>\n"
B = "<parameter=b>\n2\n</parameter>\n"
X = ("f", {"a": "x"})


def call(body, name="f"):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def with_value(text):
    return call(f"<parameter=a>\n{text}\n</parameter>\n")


def read(text, parameters=TWO, **options):
    reply = transcribe(shape_with("qwen-xml", parameters), text, **options)
    return reply.text, calls_of(reply)


def one_parameter(schema, **more):
    return {"properties": {"a": schema}, "$defs": DEFINITIONS, "definitions": DEFINITIONS, **more}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/Count"}, "10", 10),
        ({"$ref": "#/definitions/When"}, '{"day": 3}', {"day": 3}),
        ({"$ref": "#/$defs/Loop"}, "10", 10),
        ({"$ref": "#/$defs/a~1b%20c"}, "10", "10"),
        ({"allOf": [{"$ref": "#/$defs/Count"}, {"minimum": 1}]}, "10", 10),
        ({"allOf": [{"type": ["integer", "string"]}, STRING]}, "10", "10"),
        ({"oneOf": [{"$ref": "#/$defs/When"}, NULL]}, "None", None),
        ({"$ref": "#/$defs/Level"}, "1", "1"),
        ({"$ref": "#/$defs/Level"}, '"low"', "low"),
        ({"anyOf": [{"$ref": "#/$defs/Level"}, NULL]}, "None", "None"),
        ({"enum": [1, 2]}, "2", 2),
        ({"const": True}, "True", True),
        ({"type": "number"}, "3", 3),
        ({"type": "array"}, "['a', False]", ["a", False]),
        (INTEGER, '"10"', 10),
        (STRING, "null", "null"),
        (STRING, '{"a":1}', '{"a":1}'),
        (STRING, '"quoted"', '"quoted"'),
        (STRING, "\n  indented \n", "\n  indented \n"),
        (STRING, "", ""),
        (STRING | {"nullable": True}, "null", None),
        (OPTIONAL_STRING, "12", "12"),
        (OPTIONAL_STRING, '"hello"', "hello"),
        (OPTIONAL_STRING, '"a" or "b"', '"a" or "b"'),
        (OPTIONAL_STRING, "null", None),
        (OPTIONAL_STRING, "None", None),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"]}, "1.0", "1.0"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "array"]}, "['a']", "['a']"),
        ({}, "[1]", [1]),
        ({"$ref": "#/nowhere", "type": [{}], "anyOf": 3}, "word", "word"),
    ],
)
def test_a_value_gets_its_declared_type(schema, text, expected):
    reply = transcribe(shape_with("qwen-xml", one_parameter(schema)), with_value(text))
    assert [call.arguments for call in reply.tool_calls] == [json.dumps({"a": expected})]


@pytest.mark.parametrize(
    "parameters",
    [
        {"additionalProperties": STRING},
        {"patternProperties": {"^a": STRING}},
        {"$ref": "#/$defs/Root", "$defs": {"Root": {"properties": {"a": STRING}}}},
        {"anyOf": [{"properties": {"b": INTEGER}}, {"properties": {"a": STRING}}, {"$ref": "#"}]},
    ],
)
def test_a_parameter_may_be_declared_indirectly(parameters):
    assert read(with_value("10"), parameters) == ("", [("f", {"a": "10"})])


def test_references_that_branch_or_run_on_take_no_long_time():
    def chain(length):
        steps = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"} for _ in "ab"]} for n in range(length)}
        return {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": steps | {str(length): STRING}}

    assert read(with_value("1"), chain(60)) == ("", [("f", {"a": "1"})])
    assert read(with_value("1"), chain(2000)) == (with_value("1"), [])


@pytest.mark.parametrize("text", ["", "None", "null"])
def test_no_value_leaves_out_an_optional_parameter_only(text):
    assert read(with_value(text), one_parameter(INTEGER)) == ("", [("f", {})])
    assert read(with_value(text), one_parameter(INTEGER, required=["a"])) == (with_value(text), [])


@pytest.mark.parametrize("text", ["ten", "1.5", "true", "[1]", "1e999"])
def test_a_value_of_another_type_makes_the_call_text(text):
    assert read(with_value(text), one_parameter(INTEGER)) == (with_value(text), [])


@pytest.mark.parametrize(
    "value",
    [
        "ends with </parameter> here",
        "ends with </parameter>",
        "<a>\n</function>\n</a>",
        "x\n</tool_call>\n<tool_call>\ny",
        "<function=g>",
        '<step>\n  <parameter name="b">\n  </parameter>\n</step>',
        'tag = "<function=" + name + "<parameter=b>"',
        f"Like this:\n{call(A + B)}\n{call(B)}",
        "Like this: " + call(A + B).replace("\n", "") * 2,
        (call(A + B) * 2).replace("\n", "\n  "),
    ],
)
def test_a_value_may_hold_tags(value):
    text = call(f"<parameter=a>\n{value}\n</parameter>\n{B}") + "\n" + call(A)
    assert read(text) == ("", [("f", {"a": value, "b": 2}), X])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Let me look.\n\n" + call(A).removeprefix("<tool_call>\n"), ("Let me look.", [X])),
        (f"<function=f>\n{A}</function>", ("", [X])),
        (call("<parameter=a>\nx\n"), ("", [X])),
        (call(f"<parameter=a>\nx\n{B}"), ("", [("f", {"a": "x", "b": 2})])),
        (f"<tool_call>\n<function=f>\n{A}</tool_call>", ("", [X])),
        (f"<tool_call>\n<function=f>\n{A}", ("", [X])),
        (f"<tool_call>\n<function=f>\n{A}</function>\n<function=f>\n{A}</function>", ("", [X, X])),
    ],
)
def test_a_call_that_lacks_a_tag_needs_the_name_of_a_tool(text, expected):
    assert read(text) == expected
    unknown = text.replace("=f>", "=g>")
    assert read(unknown) == (unknown, [])


def test_a_union_at_the_root_is_narrowed_by_its_discriminator():
    branches = [{"properties": {"a": {"const": a}, "b": b}} for a, b in (("x", STRING), ("y", INTEGER))]
    assert read(call(A + B), {"anyOf": branches}) == ("", [("f", {"a": "x", "b": "2"})])
    assert read(call(A.replace("x", "y") + B), {"anyOf": branches}) == ("", [("f", {"a": "y", "b": 2})])


@pytest.mark.parametrize(("branches", "value"), [(255, "1"), (600, 1)])
def test_a_union_of_too_many_branches_gives_no_type(branches, value):
    for parameters in (
        {"anyOf": [{"properties": {"a": STRING}} for _ in range(branches)]},
        {"allOf": [{"properties": {"a": STRING}} for _ in range(branches)]},
        {"patternProperties": {f"a|{number}": STRING for number in range(branches)}},
        one_parameter({"oneOf": [STRING] * branches}),
    ):
        assert read(with_value("1"), parameters) == ("", [("f", {"a": value})])


def test_layout_and_prose_around_a_call():
    assert read(call(A + "</parameter>\n")) == ("", [X])
    assert read(call(A).replace("\n", "\r\n")) == ("", [X])
    assert read(call("  <parameter=a>\n    x\n  </parameter>\n")) == ("", [X])
    assert read(call(A).replace("\n", "")) == ("", [X])
    assert read(f"Before.\n{call(A)}\nBetween.\n{call('')}") == ("Before.\nBetween.", [X, ("f", {})])


@pytest.mark.parametrize(
    "text",
    [
        "Write <function=f> to call it.",
        f"Like this:\n```\n<function=f>\n{A}</function>\n```",
        "<tool_call>\n<function=f>\n<parameter=a>\nx",
        f"<tool_call>\n<function=f>\n{B}",
        call('{"a": "x"}\n'),
        call(A + A.replace("x", "y")),
        call("<parameter=a>\nx\n</a>\n"),
        call("<parameter=a>\nx\n<parameter=c>\ny\n</parameter>\n"),
        call(f"{A}junk\n{B}"),
        call(f"{A}junk\n") + call(A),
        call(A + B.replace("=b>", ' name="b">')),
        call(A + B.replace("=b>", "=b")),
        call(A.replace("</parameter>", "</value>") + B),
        call(A) + "\nDone.\n</parameter>",
        with_value("x\n</parameter>\n</function>\n</tool_call>\ny"),
        with_value('<parameter name="b">\n</parameter>'),
        call(f"{A}</function>\n{B}"),
    ],
)
def test_what_might_lose_an_argument_is_text(text):
    assert read(text) == (text, [])


@pytest.mark.parametrize("stop", ["</function>", "</tool_call>"])
def test_a_closing_tag_as_a_stop_string_leaves_the_call(stop):
    assert read(call(A) + call(A), stops=[stop]) == ("", [X])


def test_any_other_stop_string_inside_a_call_makes_it_text():
    assert read(call(A + B), stops=["<parameter=b"]) == (f"<tool_call>\n<function=f>\n{A}", [])
