"""The input of a custom tool follows the tool's grammar, as raw text and inside a JSON string."""

import pytest

from tests.server.chat.grammars import NAMES, Held, written
from tokometer.api.tools import CustomTool
from tokometer.errors import RequestError

# Lines of any text between line feeds, as in the patches of coding agents.
EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?  // a comment
edit: "file " path LF line+ -> change
    | "drop " path LF

path: /(.+)/
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
EDIT = 'BEGIN\nfile a/é.py\n+print("a\\n")\t# </b>\n+\n-b\ndrop c\nEND'
SUM = """
?start: term (("+" | "\\n") term)*
term: NUMBER | "(" start ")" | "\\"" NAME "\\""
%import common (NUMBER, WS)
%import common.CNAME -> NAME
%ignore WS
"""
both_layouts = pytest.mark.parametrize("name", ["hermes", "qwen-xml"])


def custom(definition, syntax="lark", name="edit"):
    format = {"type": "grammar", "syntax": syntax, "definition": definition}
    return CustomTool.model_validate({"name": name, "format": format}).tool()


def call(name, text, tool="edit"):
    return written(name, (tool, {"input": text}))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("options", [{}, {"choice": "required"}, {"schema": {"type": "integer"}}])
def test_the_input_follows_its_grammar_whoever_chose_the_call(name, options):
    reply = Held(name, [custom(EDITS)], **options)
    tag = "<|python_tag|>" if name == "llama-3" and "schema" in options else ""
    inputs = [EDIT, EDIT + "\n", EDIT + "\n\n", EDIT.replace("-b", "b"), "BEGIN\nEND", ""]
    assert [text for text in inputs if reply.allows(tag + call(name, text))] == inputs[:2]
    assert reply.skipped == []


@both_layouts
@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        ("regex", r'^(?P<a>\w+)/"\d"$', ['é/"1"'], ['a/"b"', 'a/"1" ']),
        ("regex", r"[\s\S]+", ['a\n"b"\n<'], [""]),
        ("lark", 'start: "a"i{2,3} ["x".."z"] /b/i~2 "\\x2e"', ["aAyBb.", "aaabb."], ["abb.", "aabbc"]),
        ("lark", 'start: A A\nA: "a" "b"\n%ignore " "', ["abab", "ab  ab"], ["a bab"]),
        ("lark", SUM, ["1", '(1 + ("a"))\n2.5'], ["(1", "1 +", "a"]),
        ("lark", 'start: "a" | "b" loop | "(" start ")"\nloop: "c" loop', ["(a)"], ["bc"]),
    ],
)
def test_grammars_of_each_kind(name, syntax, definition, good, bad):
    reply = Held(name, [custom(definition, syntax)])
    assert [text for text in good + bad if reply.allows(call(name, text))] == good
    assert reply.skipped == []


@both_layouts
def test_two_tools_may_use_the_same_names(name):
    tools = [custom(f'start: rule1\nrule1: "{word}" rule1?', name=word) for word in "ab"]
    reply = Held(name, tools)
    assert reply.allows(call(name, "aa", "a") + call(name, "b", "b"))
    assert not reply.allows(call(name, "b", "a"))


@both_layouts
@pytest.mark.parametrize(
    "definition",
    [
        'start: %json {"type": "integer"}',
        'start: "(" start ")" | /[^()]+/',
        "start: a0\n" + "".join(f'a{n}: "x" a{n + 1} | "y" a{n + 1}\n' for n in range(40)) + 'a40: "z"',
    ],
    ids=["extension", "recursive", "large"],
)
def test_a_grammar_that_cannot_be_rewritten_is_skipped(name, definition):
    reply = Held(name, [custom(definition)])
    assert reply.skipped == ["edit#/format"]
    assert reply.allows(call(name, "anything"))
    assert not reply.allows(written(name, ("edit", {"other": "a"})))


@pytest.mark.parametrize(
    ("syntax", "definition", "said"),
    [
        ("lark", "start: lost", 'unknown name: "lost"'),
        ("lark", "", "Empty"),
        ("lark", 'start: "a" start', "never end"),
        ("regex", "(?=a)", "look-around"),
        ("regex", "[a&&b]", "no text matches"),
    ],
)
def test_a_grammar_that_cannot_be_followed_is_refused(syntax, definition, said):
    with pytest.raises(RequestError, match=f"tools: the grammar of edit .*{said}"):
        Held("hermes", [custom(definition, syntax)])
