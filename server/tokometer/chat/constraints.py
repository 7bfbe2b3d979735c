"""Writes the grammar that holds a reply to a JSON schema or to tool calls, in llguidance's Lark."""

import json
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher

from ..errors import RequestError
from ..generation import Chat, Generation, Tool
from .formats import ARGS_TAG, ToolFormat
from .grammar_check import compile_error
from .shape import ReplyShape
from .vocabulary import Vocabulary

MAX_SCHEMA_BYTES = 256 << 10
SPACE_AFTER_REASONING = r"/\s{0,4}/"
XML_VALUE_END = "\n</parameter>\n"
# Unbounded white space lets a small model pad for ever. oneOf is taken as anyOf, which llguidance can follow.
JSON_OPTIONS = (("whitespace_pattern", r"[ \n\t]{1,32}"), ("coerce_one_of", True))


def json_rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": dict(JSON_OPTIONS)})


def arguments_schema(tool: Tool) -> dict[str, Any]:
    """A tool takes the arguments that it lists, unless it says that it takes others."""
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    return {"additionalProperties": False} | schema if "properties" in schema else schema


class GrammarWriter:
    """Writes one grammar. Each private method returns a Lark expression, and may add rules that it needs."""

    def __init__(self, vocabulary: Vocabulary, free_text: bool) -> None:
        """With `free_text` the model may answer in words, and only strict tools are held to their schemas."""
        self._vocabulary = vocabulary
        self._free_text = free_text
        self._rules: list[str] = []

    def write(self, shape: ReplyShape, schema: dict[str, Any] | None, callable_tools: list[Tool]) -> str:
        """A reply that is the schema's JSON or calls of these tools, after any reasoning."""
        answers = [self._rule(json_rule(schema))] if schema is not None else []
        if callable_tools and (format := shape.tool_format):
            calls = self._calls(format, callable_tools, shape.single_call)
            if self._free_text:
                text = self._text_without_calls(format)
                # A bare call counts only at the start of a reply, so no text may come before it.
                calls = f"{text} | {calls}" if format.bare else f"{text}? ({calls})?"
            answers.append(calls)
        start = f"({' | '.join(answers)})"
        if tags := shape.reasoning:
            reasoning = f"{self._until(tags.close)} {SPACE_AFTER_REASONING}"
            if not shape.starts_reasoning:
                reasoning = f"({self._tag(tags.open)} {reasoning})?"
            start = f"{reasoning} {start}"
        return "\n".join([f"start: {start}", *self._rules])

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _tag(self, text: str) -> str:
        """The tag's own token if it has one, or else its spelling."""
        token = self._vocabulary.added_token(text)
        return json.dumps(text) if token is None else f"<[{token}]>"

    def _until(self, tag: str) -> str:
        """Any text, up to and including the tag."""
        if self._vocabulary.added_token(tag) is None:
            return self._rule(rf"/(.|\n)*/ {json.dumps(tag)}", "[lazy]")
        return rf"/(.|\n)*/ {self._tag(tag)}"

    def _text_without_calls(self, format: ToolFormat) -> str:
        """Spelling the tag out in ordinary tokens would open a call that no rule holds."""
        bare_call = r" & ~/\s*\{(.|\n)*/" if format.bare else ""
        self._rules.append(rf"TEXT: /(.|\n)+/ & ~(/(.|\n)*/ {json.dumps(format.open)} /(.|\n)*/){bare_call}")
        return "TEXT"

    def _calls(self, format: ToolFormat, tools: list[Tool], single: bool) -> str:
        call = self._rule(" | ".join(self._call(format, tool) for tool in tools))
        separator = {"list": '", "', "named": ""}.get(format.body, r'"\n"')
        if format.close:
            padding = json.dumps(format.padding)
            call = self._rule(
                f"{self._tag(format.open)} {padding} {call} {padding} {self._tag(format.close)}"
            )
        elif format.body == "named":
            call = self._rule(f"{self._tag(format.open)} {call}")
        calls = call if single else f"{call} ({separator} {call})*"
        return f'{self._tag(format.open)} " "? "[" {calls} "]"' if format.body == "list" else calls

    def _call(self, format: ToolFormat, tool: Tool) -> str:
        enforced = tool.strict or not self._free_text
        schema: dict[str, Any] = arguments_schema(tool) if enforced else {"type": "object"}
        if format.body == "xml":
            if enforced:
                properties = schema.get("properties", {})
                parameters = " ".join(self._xml_parameter(schema, key) for key in properties)
            else:
                parameters = rf"(/<parameter=[^>\n]+>\n/ {self._until(XML_VALUE_END)})*"
            return json.dumps(f"<function={tool.name}>\n") + f' {parameters} "</function>"'
        arguments = self._rule(json_rule(schema))
        if format.body == "named":
            return f"{json.dumps(tool.name)} {self._tag(ARGS_TAG)} {arguments}"
        head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{format.arguments_key}": '
        return f'{json.dumps(head)} {arguments} "}}"'

    def _xml_parameter(self, arguments: dict[str, Any], key: str) -> str:
        """A string is written as it is, without quotes. Any other value is written as JSON."""
        schema = arguments["properties"][key]
        close = json.dumps(XML_VALUE_END)
        if schema.get("type") == "string" and "enum" in schema:
            value = f"({' | '.join(json.dumps(str(option)) for option in schema['enum'])}) {close}"
        elif schema.get("type") == "string":
            value = self._until(XML_VALUE_END)
        else:
            definitions = {name: arguments[name] for name in ("$defs", "definitions") if name in arguments}
            value = f"{self._rule(json_rule(schema | definitions))} {close}"
        opening = json.dumps(f"<parameter={key}>\n")
        parameter = f"({opening} {value})"
        return parameter if key in arguments.get("required", ()) else f"{parameter}?"


def reply_grammar(
    vocabulary: Vocabulary,
    shape: ReplyShape,
    schema: dict[str, Any] | None,
    tools: list[Tool],
    field: str,
    free_text: bool = False,
) -> str:
    """A grammar that is known to compile. Otherwise this raises a RequestError that names `field`."""
    size = len(json.dumps([schema, [tool.parameters for tool in tools]]))
    if size > MAX_SCHEMA_BYTES:
        raise RequestError(
            f"{field}: the schema has {size} bytes; the limit is {MAX_SCHEMA_BYTES}", field, "limit_exceeded"
        )
    try:
        lark = GrammarWriter(vocabulary, free_text).write(shape, schema, tools)
        grammar = LLMatcher.grammar_from_lark(lark)
    except (AttributeError, TypeError) as error:
        raise RequestError(f"{field}: the schema is malformed ({error})", field, "invalid_schema") from error
    if reason := compile_error(grammar):
        raise RequestError(f"{field}: the schema cannot be enforced: {reason}", field, "invalid_schema")
    return grammar


@dataclass(frozen=True)
class Constraint:
    grammar: str | None = None  # in llguidance's form, and known to compile
    skipped: tuple[str, ...] = ()  # each part of a schema that the grammar does not enforce


def constrain(generation: Generation, shape: ReplyShape, vocabulary: Vocabulary) -> Constraint:
    """The grammar for the first of these that applies: a required call, a schema, a strict tool."""
    chat = generation.source
    schema = generation.json_schema
    if isinstance(chat, Chat) and chat.tool_choice == "required":
        return Constraint(reply_grammar(vocabulary, shape, None, shape.tools, "tools"))
    if schema is not None:
        return Constraint(reply_grammar(vocabulary, shape, schema, shape.tools, generation.schema_field))
    if any(tool.strict for tool in shape.tools):
        return Constraint(reply_grammar(vocabulary, shape, None, shape.tools, "tools", free_text=True))
    return Constraint()
