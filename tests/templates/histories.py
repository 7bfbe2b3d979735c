"""Valid conversations. Each word of the form `w1w` must reach the prompt, in the order of the numbers."""

import json

from tokometer.generation import Chat, Message, Tool, ToolCall

TIDE = Tool(
    "get_tide",
    "Tide times",
    {
        "type": "object",
        "properties": {
            "port": {"type": "string", "description": "The port"},
            "days": {"type": "integer", "description": "How many days"},
        },
        "required": ["port"],
    },
)
# As pydantic and zod emit them.
BOOK = Tool(
    "book",
    None,
    {
        "type": "object",
        "properties": {
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
            "berth": {"type": ["string", "null"]},
            "level": {"$ref": "#/$defs/Level"},
            "when": {"$ref": "#/$defs/When"},
            "crew": {"type": "array", "items": {"type": "string"}},
            "paid": {"type": "boolean"},
        },
        "$defs": {
            "Level": {"type": "string", "enum": ["low", "high"]},
            "When": {"type": "object", "properties": {"day": {"type": "integer"}}},
        },
    },
)
TOOLS = [TIDE, BOOK, Tool("ping")]
SYSTEM = "wSw"  # a template may put it anywhere


def system(text=SYSTEM):
    return Message("system", text)


def user(text):
    return Message("user", text)


def assistant(text="", *calls, reasoning=""):
    return Message("assistant", text, reasoning, list(calls))


def call(port, id="abcDEF123"):
    return ToolCall(id, TIDE.name, json.dumps({"port": port}))


def result(text, id="abcDEF123", name=None):
    return Message("tool", text, tool_call_id=id, name=name)


def with_arguments(arguments):
    return [user("w1w"), assistant("", ToolCall("abcDEF123", TIDE.name, arguments)), result("w3w")]


LOOP = [user("w1w"), assistant("", call("w2w")), result("w3w")]
# A template takes these as they are, so their prompts must equal transformers'.
PLAIN = {
    "one question": [user("w1w")],
    "two rounds": [user("w1w"), assistant("w2w"), user("w3w")],
}
TALK = PLAIN | {
    "a system prompt": [system(), user("w1w"), assistant("w2w"), user("w3w")],
    "two system prompts": [system("w1w"), system("w2w"), user("w3w")],
    "a late system prompt": [system(), user("w1w"), assistant("w2w"), system("w3w"), user("w4w")],
    "a last system prompt": [user("w1w"), system("w2w")],
    "only a system prompt": [system()],
    "two user turns": [user("w1w"), user("w2w")],
    "two assistant turns": [user("w1w"), assistant("w2w"), assistant("w3w"), user("w4w")],
    "the assistant first": [system(), assistant("w1w"), user("w2w")],
    "the assistant last": [system(), user("w1w"), assistant("w2w")],
    "an empty reply": [user("w1w"), assistant(), user("w2w")],
    "an empty question": [user("w1w"), assistant("w2w"), user("")],
    "reasoning in its field": [user("w1w"), assistant("w2w", reasoning="Hm."), user("w3w")],
    "only reasoning": [user("w1w"), assistant(reasoning="Hm."), user("w2w")],
    "reasoning in the text": [user("w1w"), assistant("<think>\nHm.\n</think>\n\nw2w"), user("w3w")],
}
CALLS = {
    "a call": LOOP,
    "a system prompt and a call": [system(), *LOOP],
    "a finished loop": [system(), *LOOP, assistant("w4w"), user("w5w")],
    "two calls in turn": [*LOOP, assistant("", call("w4w", "abcDEF124")), result("w5w", "abcDEF124")],
    "a user after a result": [*LOOP, user("w4w")],
    "a system prompt after a result": [*LOOP, system("w4w")],
    "a user before a result": [*LOOP[:2], user("w4w"), result("w3w")],
    "text beside a call": [user("w1w"), assistant("w2w", call("w3w")), result("w4w"), assistant("w5w")],
    "text before a call": [user("w1w"), assistant("w2w"), assistant("", call("w3w")), result("w4w")],
    "a call with no result": [*LOOP[:2], user("w3w")],
    "a result with no call": [system(), result("w1w", "lost"), user("w2w")],
    "a call first": [system(), *LOOP[1:]],
    "an empty result": [*LOOP[:2], result("")],
    "a long id": [
        user("w1w"),
        assistant("", call("w2w", "call_0123456789")),
        result("w3w", "call_0123456789"),
    ],
    "no ids": [user("w1w"), assistant("", call("w2w", "")), result("w3w", None, TIDE.name)],
    # A template may interleave these calls and results, so only the results' order counts.
    "two calls at once": [
        user("w1w"),
        assistant("w2w", call("wAw", "a"), call("wBw", "b")),
        result("w3w", "a"),
        result("w4w", "b"),
    ],
    "results out of order": [
        user("w1w"),
        assistant("", call("wAw", "a"), call("wBw", "b")),
        result("w3w", "b"),
        result("w2w", "a"),
    ],
    "cut arguments": with_arguments('{"port": "w2w'),
    "arguments in a list": with_arguments('["w2w"]'),
    "no arguments": with_arguments(""),
    "null arguments": with_arguments("null"),
}
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def chats():
    """Each history by its name, with tools and without."""
    for name, messages in (TALK | CALLS).items():
        yield name, Chat(messages)
        yield f"{name}, with tools", Chat(messages, TOOLS)
    for effort in EFFORTS:
        options = {"thinking": effort != "none", "template_variables": {"reasoning_effort": effort}}
        yield f"effort {effort}", Chat([user("w1w")], **options)
