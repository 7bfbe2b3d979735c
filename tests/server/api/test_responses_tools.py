"""Namespaces, custom tools and tool_choice on the Responses API."""

import pytest

from tests.server.api.responses_support import chat_of, refusal, start, streamed, whole
from tokometer.api.fields import MAX_TOOLS
from tokometer.generation import InputGrammar, ToolCall

TIDE = {"type": "function", "name": "tide", "description": "Tides.", "strict": None}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCH = {"type": "custom", "name": "patch", "format": GRAMMAR}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


def function(name):
    return {"type": "function", "name": name}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "tools": list(tools)}


TOOLS = [function("add"), PATCH, namespace("mcp__port", TIDE, PATCH), {"type": "web_search"}]


def names(tools):
    return [tool.name for tool in tools]


def test_the_model_sees_flat_functions():
    chat = chat_of(input="Hi", tools=TOOLS)
    assert names(chat.tools) == ["add", "patch", "mcp__port__tide", "mcp__port__patch"]
    assert [tool.strict for tool in chat.tools] == [False, True, False, True]
    assert chat.tools[3].input_grammar == InputGrammar("lark", "start: /.+/")
    assert chat.has_built_in_tools


def test_a_namespace_is_described_once():
    tools = [namespace("port", TIDE, TIDE | {"name": "ebb"}) | {"description": "Brest only."}]
    descriptions = [tool.description for tool in chat_of(input="Hi", tools=tools).tools]
    assert descriptions == ["Tides.\n\nAbout all port tools: Brest only.", "Tides."]


def test_names_that_would_clash_differ_in_any_order_and_lead_back():
    tools = [function("a__b__c"), namespace("a", function("b__c")), namespace("a__b", function("c"))]
    flat = names(chat_of(input="Hi", tools=tools).tools)
    assert (len(set(flat)), flat[0]) == (3, "a__b__c")
    assert names(chat_of(input="Hi", tools=tools[::-1]).tools) == flat[::-1]
    output = whole(start(input="Hi", tools=tools), *(ToolCall("1", name, "{}") for name in flat))["output"]
    assert [(item.get("namespace"), item["name"]) for item in output] == [
        (None, "a__b__c"),
        ("a", "b__c"),
        ("a__b", "c"),
    ]


def test_calls_come_back_in_their_tools_form_and_are_read_again_as_the_model_wrote_them():
    calls = [
        ToolCall("1", "mcp__port__tide", '{"at": 1}'),
        ToolCall("2", "mcp__port__patch", '{"input":"a\\n\\"b\\""}'),
        ToolCall("3", "made_up", "{}"),
        ToolCall("4", "tool_search", '{"query":"tide"}'),
    ]
    tools = [*TOOLS, SEARCH]
    output = whole(start(input="Hi", tools=tools), *calls)["output"]
    assert [{key: item[key] for key in item.keys() - {"id", "status", "call_id"}} for item in output] == [
        {"type": "function_call", "name": "tide", "namespace": "mcp__port", "arguments": '{"at": 1}'},
        {"type": "custom_tool_call", "name": "patch", "namespace": "mcp__port", "input": 'a\n"b"'},
        {"type": "function_call", "name": "made_up", "arguments": "{}"},
        {"type": "tool_search_call", "execution": "client", "arguments": {"query": "tide"}},
    ]
    for declared in (tools, []):
        [reply] = chat_of(input=output, tools=declared).messages
        assert reply.tool_calls == calls


def test_a_custom_call_has_its_own_events():
    events = streamed(start(input="Hi", tools=TOOLS), ToolCall("1", "patch", '{"input": "text"}'))
    added, delta, done, item_done = events[2:-1]
    assert (added["item"]["type"], added["item"]["input"]) == ("custom_tool_call", "")
    assert (delta["type"], delta["delta"]) == ("response.custom_tool_call_input.delta", "text")
    assert (done["type"], done["input"]) == ("response.custom_tool_call_input.done", "text")
    assert [item_done["item"]] == events[-1]["response"]["output"]


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


@pytest.mark.parametrize(
    ("choice", "mode", "callable_names"),
    [
        ("none", "none", []),
        ("required", "required", ["add", "patch", "mcp__port__tide", "mcp__port__patch"]),
        (function("add"), "required", ["add"]),
        ({"type": "function", "function": {"name": "add"}}, "required", ["add"]),
        (function("tide"), "required", ["mcp__port__tide"]),
        ({"type": "custom", "name": "patch"}, "required", ["patch"]),
        ({"type": "custom", "name": "patch", "namespace": "mcp__port"}, "required", ["mcp__port__patch"]),
        ({"type": "namespace", "name": "mcp__port"}, "required", ["mcp__port__tide", "mcp__port__patch"]),
        (allowed("auto", function("add"), {"type": "web_search"}), "auto", ["add"]),
        (allowed("required", function("tide") | {"namespace": "mcp__port"}), "required", ["mcp__port__tide"]),
    ],
)
def test_each_form_of_tool_choice(choice, mode, callable_names):
    chat = chat_of(input="Hi", tools=TOOLS, tool_choice=choice)
    assert (chat.tool_choice, names(chat.callable_tools), len(chat.tools)) == (mode, callable_names, 4)


@pytest.mark.parametrize(
    ("body", "param", "advice"),
    [
        ({"tool_choice": {"type": "web_search_preview"}}, "tool_choice", "name a function"),
        ({"tool_choice": {"type": "mcp", "name": "add"}}, "tool_choice", "name a function"),
        ({"tool_choice": function("absent")}, "tool_choice", "not in tools"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.name", "required"),
        (
            {"tools": [namespace("a", TIDE), namespace("b", TIDE)], "tool_choice": function("tide")},
            "tool_choice",
            "add its namespace",
        ),
        ({"tools": [namespace("a", {"type": "function"})]}, "tools[0].tools[0].name", "required"),
        (
            {"tools": [namespace(name, *(function(f"f{n}") for n in range(MAX_TOOLS))) for name in "ab"]},
            "tools",
            "more than",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(body, param, advice):
    error = refusal(**{"input": "Hi", "tools": TOOLS} | body)
    assert (error.status, error.param) == (400, param)
    assert advice in error.message


def test_tools_that_the_input_brings_are_offered():
    found = {"type": "tool_search_output", "call_id": "1", "tools": [namespace("port", TIDE)]}
    added = {"type": "additional_tools", "role": "developer", "tools": [namespace("functions", PATCH)]}
    chat = chat_of(input=[added, found, found], tools=[SEARCH], tool_choice=function("tide"))
    assert names(chat.tools) == ["tool_search", "patch", "port__tide"]
    assert chat.messages[0].content == "These tools are now available: port__tide"
