"""How models write tool calls and reasoning. A new family is an entry here."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from transformers.utils.chat_parsing import parse_response

from ..generation import ToolCall

ARGS_TAG = "[ARGS]"
# transformers needs a text that marks where a reply starts in the prompt, but is given no prompt here.
NO_ANCHOR = "\0"


@dataclass(frozen=True)
class ReasoningFormat:
    """How one family sets its reasoning apart. A chat template that holds either tag asks for it."""

    open: str
    close: str
    answer_tags: tuple[str, str] | None = None  # the answer that follows may stand between these


REASONING_FORMATS = (ReasoningFormat("<think>", "</think>"),)


def reasoning_format_of(template: str) -> ReasoningFormat | None:
    return next((format for format in REASONING_FORMATS if format.open in template), None)


@dataclass(frozen=True)
class ToolFormat:
    """How one family writes its calls. Both the parser and the grammar are built from this."""

    name: str
    sign: str  # a chat template that holds this text asks for this format
    open: str
    close: str | None = None  # None: the calls run to the end of the reply
    # object: {"name": ..., "arguments": ...}; list: a list of those; named: name[ARGS]{...};
    # xml: <function=name><parameter=key>value</parameter></function>
    body: Literal["object", "list", "named", "xml"] = "object"
    arguments_key: str = "arguments"
    padding: str = ""  # between the body and its tags
    bare: bool = False  # a reply that starts with a JSON object is a call, with or without `open`
    id_tag: str | None = None  # in a named call, this tag and an id may follow the name

    @property
    def markers(self) -> frozenset[str]:
        """The format's tags, each of which may be a special token."""
        tags = {self.open}
        if self.close:
            tags.add(self.close)
        if self.body == "named":
            tags.add(ARGS_TAG)
        return frozenset(tags)

    @property
    def open_pattern(self) -> str:
        tag = re.escape(self.open)
        return rf"{tag}|\A\s*\{{" if self.bare else tag


# The first whose sign is in the template applies.
TOOL_FORMATS = (
    ToolFormat("qwen-xml", "<function=", "<tool_call>", "</tool_call>", body="xml", padding="\n"),
    ToolFormat("hermes", "<tool_call>", "<tool_call>", "</tool_call>", padding="\n"),
    ToolFormat("mistral-named", ARGS_TAG, "[TOOL_CALLS]", body="named"),
    ToolFormat("mistral", "[TOOL_CALLS]", "[TOOL_CALLS]", body="list"),
    ToolFormat("granite-3", "<|tool_call|>", "<|tool_call|>", body="list"),
    ToolFormat("llama-3", "<|start_header_id|>", "<|python_tag|>", arguments_key="parameters", bare=True),
)


def tool_format_of(template: str) -> ToolFormat | None:
    return next((format for format in TOOL_FORMATS if format.sign in template), None)


def write_calls(calls: list[ToolCall], format: ToolFormat, quote: Callable[[str], str]) -> str:
    """Calls as the model writes them. `quote` is applied to all that is not the format's own markup."""
    lines = []
    for call in calls:
        body = quote(f'{{"name": {json.dumps(call.name)}, "{format.arguments_key}": {call.arguments}}}')
        lines.append(format.padding.join((format.open, body, format.close or "")))
    return "\n".join(lines)


def xml_calls(body: str, tools: list[Any]) -> list[tuple[Any, Any]]:
    """XML values are all text, so transformers casts them to the types in the tool's schema."""
    call = {
        "open_pattern": r"<function=(?P<name>[^>\n]+)>",
        "close": "</function>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        "repeats": True,
    }
    template = {"start_anchor": NO_ANCHOR, "fields": {"calls": call}}
    found = parse_response(body, template, prefix="", tools=tools)
    return [(each["function"]["name"], each["function"]["arguments"]) for each in found.get("calls", [])]


def skip_separator(text: str, format: ToolFormat) -> str:
    """Between two calls, models write white space, a comma, a semicolon or the opening tag again."""
    return text.lstrip(" \t\r\n;,").removeprefix(format.open).lstrip()


def split_json(text: str) -> tuple[Any, str]:
    """The JSON value that the text starts with, and the text after it."""
    text = text.lstrip()
    value, end = json.JSONDecoder(strict=False).raw_decode(text)
    return value, text[end:]


def json_calls(body: str, format: ToolFormat) -> list[tuple[Any, Any]]:
    calls: list[tuple[Any, Any]] = []
    rest = skip_separator(body, format)
    while rest:
        if format.body == "named":
            name, _, rest = rest.partition(ARGS_TAG)
            arguments, rest = split_json(rest)
            calls.append((name.strip(), arguments))
        else:
            value, rest = split_json(rest)
            for call in value if isinstance(value, list) else [value]:
                # Models mix up the two keys, whichever their template shows.
                calls.append((call["name"], call.get("arguments", call.get("parameters", {}))))
        rest = skip_separator(rest, format)
    return calls


def read_calls(body: str, format: ToolFormat, tools: list[Any]) -> list[tuple[str, str]]:
    """The name and JSON arguments of each call, or nothing if any is malformed."""
    calls = []
    try:
        found = xml_calls(body, tools) if format.body == "xml" else json_calls(body, format)
        for name, given in found:
            arguments = json.loads(given) if isinstance(given, str) else given
            if not isinstance(name, str) or not name.isprintable() or not isinstance(arguments, dict):
                return []
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            text = text.encode(errors="backslashreplace").decode()  # escapes half a surrogate pair again
            calls.append((name, text))
    except (ValueError, KeyError, TypeError, RecursionError):
        return []
    return calls
