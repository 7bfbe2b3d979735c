"""Calls whose arguments are JSON: those that are recovered, and those that stay text."""

import pytest

from tests.support.replies import calls_of, parsed, shape_with, transcribe

SCHEMA = {"properties": {"text": {"type": "string"}, "n": {}, "id": {}}, "required": ["text"]}
CALL = '{"name": "f", "arguments": {"text": "a"}}'
A = ("f", {"text": "a"})


def read(format, text, **options):
    reply = transcribe(shape_with(format, SCHEMA), text, **options)
    return reply.text, calls_of(reply)


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"text": "ends with </tool_call> here"}', {"text": "ends with </tool_call> here"}),
        (r'{"text": "<tool_call>{\"a\\"}', {"text": '<tool_call>{"a\\'}),
        ('{"text": "two\n\tlines"}', {"text": "two\n\tlines"}),
        ('{"text": "a,}", "n": [1, 2,],}', {"text": "a,}", "n": [1, 2]}),
        (r'"{\"text\": \"a\"}"', {"text": "a"}),
        (
            r"""{'text': 'it\'s "True"\x21', 'n': [True, None]}""",
            {"text": 'it\'s "True"!', "n": [True, None]},
        ),
        ('{"text": "a", "text": "a"}', {"text": "a"}),
        ('{"text": "a"}, "n": 2, "id": 7', {"text": "a", "n": 2, "id": 7}),
        ("null", {}),
    ],
)
def test_arguments_are_recovered(arguments, expected):
    assert read("hermes", tagged(f'{{"name": "f", "arguments": {arguments}}}')) == ("", [("f", expected)])


def test_numbers_and_half_characters_keep_their_spelling():
    arguments = r'{"n": [0.12345678901234567890123, 123456789012345678901234567890, 1e3], "text": "\ud83d"}'
    reply = transcribe(shape_with("mistral-named", SCHEMA), f"[TOOL_CALLS]f[ARGS]{arguments}")
    assert [call.arguments for call in reply.tool_calls] == [arguments]


NEARLY_WELL_FORMED = [
    ("hermes", f"<tool_call>\n{CALL}"),
    ("hermes", f"<tool_call>\n{CALL[:-1]}"),
    ("hermes", tagged(CALL[:-1])),
    ("hermes", tagged(CALL.replace('"', "'"))),
    ("hermes", tagged('{"name": "f", "text": "a"}')),
    ("hermes", tagged(f'{{"type": "function", "function": {CALL}}}')),
    ("llama-3", '{"type": "function", "name": "f", "parameters": {"text": "a"}}'),
    ("llama-3", ' {"name": "f", "text": "a"}'),
    ("mistral", f"[TOOL_CALLS][{CALL[:-1]}]"),
    ("mistral-named", '[TOOL_CALLS]f{"text": "a"}'),
]


@pytest.mark.parametrize(("format", "text"), NEARLY_WELL_FORMED)
def test_a_nearly_well_formed_call_needs_the_name_of_a_tool(format, text):
    assert read(format, text) == ("", [A])
    unknown = text.replace('"f"', '"g"').replace("'f'", "'g'").replace("]f", "]g")
    assert read(format, unknown) == (unknown, [])


@pytest.mark.parametrize(
    ("format", "text", "expected"),
    [
        ("hermes", tagged(f"```json\n{CALL}\n```"), ("", [A])),
        ("hermes", tagged(CALL + "}"), ("", [A])),
        ("hermes", f"<tool_call>\n{tagged(CALL)}", ("", [A])),
        ("hermes", tagged(f"{CALL}\n{CALL}"), ("", [A, A])),
        ("hermes", tagged(f"[{CALL}, {CALL},]"), ("", [A, A])),
        ("hermes", f"<tool_call>{CALL}\n{tagged(CALL)}", ("", [A, A])),
        ("hermes", f"I use <tool_call> tags.\n{tagged(CALL)}\nSee?", ("I use <tool_call> tags.\nSee?", [A])),
        ("hermes", tagged('{"name": f}') + tagged(CALL), (tagged('{"name": f}'), [A])),
        ("qwen-xml", tagged(CALL), ("", [A])),
        ("llama-3", f"{CALL}\n\nAnything else?", ("Anything else?", [A])),
        ("llama-3", f"{CALL}\n```sh\nls\n```", ("```sh\nls\n```", [A])),
        ("llama-3", f'<|python_tag|>{CALL}\n{{"name": "Pat"}}', ('{"name": "Pat"}', [A])),
        ("mistral", f'[TOOL_CALLS][{CALL[:-1]}, "id": "a1b2c3d4e"}}]\n\nDone.', ("Done.", [A])),
        ("mistral-named", '[TOOL_CALLS]f[ARGS]{"text": "a"} Now f {x}.', ("Now f {x}.", [A])),
        ("mistral-named", '[TOOL_CALLS]f[ARGS]{"text": "a"}, f[ARGS]{"text": "a"}', ("", [A, A])),
        ("mistral-named", f"[TOOL_CALLS][{CALL}]", ("", [A])),
    ],
)
def test_calls_amid_other_text(format, text, expected):
    assert read(format, text) == expected


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"text": "a"'),
        ("hermes", '<tool_call>{"name": "f"'),
        ("hermes", f"Write <tool_call>{CALL} and then close it."),
        ("hermes", tagged('{"name": "f", "arguments": {"text": "a", "text": "b"}}')),
        ("hermes", tagged('{"name": "f", "arguments": {"n": 1, "n": true}}')),
        ("hermes", tagged('{"name": "f", "arguments": {"text": "a"}, "text": "b"}')),
        ("hermes", tagged('{"name": "f", "args": {"text": "a"}}')),
        ("hermes", tagged('{"name": "f"}\n{"text": "a"}')),
        ("hermes", tagged('{"name": "f", "arguments": ["a"]}')),
        ("hermes", tagged('{"name": "f", "arguments": {"text": "say "hi" now"}}')),
        ("hermes", tagged(r'{"name": "f", "arguments": {"text": "C:\new\dir"}}')),
        *(
            ("hermes", tagged(f'{{"name": "f", "arguments": {{"n": {value}}}}}'))
            for value in ("NaN", "1e999", "1 2", "9" * 5000, "[" * 200 + "]" * 200)
        ),
        ("llama-3", '{"name": "Pat", "age": 31}'),
        ("llama-3", '{"name": "f", "age": 31}'),
        ("llama-3", '{"name": "f"}'),
        ("llama-3", '{"name": "f", "description": "Does f", "parameters": {"type": "object"}}'),
        ("llama-3", f'{CALL}, "n": 2}}'),
        ("llama-3", "<|python_tag|>print({1: 2})"),
        ("mistral-named", '[TOOL_CALLS]f[ARGS]{"n": {"a": 1}'),
        ("mistral-named", '[TOOL_CALLS]f[ARGS]{"text": "awk "}" file"}'),
        ("mistral-named", '[TOOL_CALLS]f[ARGS]{"text": "a"} "n": 2}'),
        ("llama-3", '{"name": "f", "parameters": {"text": "print("}}")"}}'),
        ("granite-3", '<|tool_call|>[{"name": "f", "arguments": {"text": "print("}} + x")"}}]'),
        ("hermes", tagged(CALL + '{"n": 2}')),
    ],
    ids=lambda value: value[:80],
)
def test_what_cannot_be_recovered_is_text(format, text):
    assert read(format, text) == (text, [])


@pytest.mark.parametrize("text", [f"<tool_call>{CALL}", f"<tool_call>{CALL[:-1]}"])
def test_nothing_is_recovered_when_the_tokens_run_out(text):
    assert read("hermes", text, finish="length") == (text, [])


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("</tool_call>", ("Hi.", [A])),
        ("\n</", ("Hi.", [A])),
        ("<tool_call>", ("Hi.\n", [])),
        ('"a"', ('Hi.\n<tool_call>\n{"name": "f", "arguments": {"text": ', [])),
        ("}\n", (f"Hi.\n<tool_call>\n{CALL[:-1]}", [])),
    ],
)
def test_a_stop_string_leaves_a_call_only_if_it_is_whole(stop, expected):
    assert read("hermes", f"Hi.\n{tagged(CALL)}{tagged(CALL)}", stops=[stop]) == expected


@pytest.mark.parametrize(("before", "said"), [("", ""), ("functools", ""), ("So. functools", "So.")])
def test_phis_list_needs_no_tags_if_it_names_a_known_tool(before, said):
    text = before + '[{"name": "f", "arguments": {"a": 1}}, {"name": "f", "arguments": {}}]'
    shape = shape_with("phi-4", None)
    assert parsed(shape, text, 1) == ("", said, [("f", {"a": 1}), ("f", {})])
    for other in (text.replace('"f"', '"g"'), f"{before}[1, 2]"):
        assert parsed(shape, other, 1) == ("", other, [])
    assert parsed(shape_with("phi-4", None, constrained=True), text, 1) == ("", text, [])
