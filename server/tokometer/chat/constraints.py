"""Decides what a reply is held to, and what becomes of the parts of a schema that cannot be enforced."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from llguidance import LLMatcher

from ..errors import RequestError
from ..generation import CUSTOM_INPUT, Chat, Generation, InputGrammar, Tool
from .grammar.custom_input import InputWriter, check_input_grammar
from .grammar.grammar_check import GrammarError, Probes, compile_error
from .grammar.lark import Rules, json_rule, literal
from .grammar.patterns import Untranslatable
from .grammar.reply_grammar import Call, ReplyGrammar
from .grammar.schema_reader import SchemaReader
from .grammar.schema_subset import COMBINERS, Schema, Skipped, Subset
from .grammar.xml_arguments import XmlArguments, any_parameters, opening
from .shape import ReplyShape
from .vocabulary import Vocabulary

MAX_SCHEMA_BYTES = 256 << 10
JSON_SPACE = r"[ \n\t]{0,8}"
NOT_STRICT = (
    "Remove it, or set strict to false (strictJsonSchema in the Vercel AI SDK) to have the rest enforced. "
    "Some clients set strict unless they are told not to"
)


@dataclass(frozen=True)
class Constraint:
    grammar: str | None = None  # in llguidance's form, and known to compile
    # The path of each keyword that the grammar does not enforce. A tool's paths start with its name.
    skipped: tuple[str, ...] = ()


def constrain(generation: Generation, shape: ReplyShape, vocabulary: Vocabulary) -> Constraint:
    """The grammar for the first of these that applies: a required call, a schema, a limit on chosen calls.

    Raises a RequestError for a schema that cannot be followed, or a strict one that cannot be enforced whole.
    """
    chat = generation.source
    shown = chat.tools if isinstance(chat, Chat) else []
    required = isinstance(chat, Chat) and chat.tool_choice == "required"
    schema = None if required else generation.json_schema
    free_text = not required and schema is None
    limits_calls = any(tool.strict for tool in shape.tools) or len(shape.tools) < len(shown)
    if free_text and not (shape.tool_format and limits_calls):
        return Constraint()
    return ConstraintWriter(generation, shape, vocabulary, schema, free_text, shown).write()


def arguments_schema(tool: Tool) -> Schema:
    """A tool takes the arguments that it lists, unless it says that it takes others."""
    schema = {"type": "object"} | (tool.parameters or {"properties": {}})
    listed = schema.get("properties")
    required = schema.get("required")
    if not isinstance(listed, dict) or any(keyword in schema for keyword in ("$ref", *COMBINERS)):
        return schema
    if isinstance(required, list) and not all(isinstance(name, str) and name in listed for name in required):
        return schema
    return {"additionalProperties": False} | schema


@contextmanager
def refusing(field: str, subject: str) -> Iterator[None]:
    """Turns what cannot be followed into a 400."""
    try:
        yield
    except (GrammarError, RecursionError) as error:
        cause = error if isinstance(error, GrammarError) else "it is too deep to compile"
        raise RequestError(
            f"{field}: {subject} cannot be enforced: {cause}", field, "invalid_schema"
        ) from error


class ConstraintWriter:
    """Writes the Constraint of one request.

    The first draft assumes that llguidance can enforce each keyword that it knows. Only if that draft does
    not compile are the doubtful keywords tried, all together, and a new draft written.
    """

    def __init__(
        self,
        generation: Generation,
        shape: ReplyShape,
        vocabulary: Vocabulary,
        schema: Schema | None,
        free_text: bool,
        shown_tools: list[Tool],
    ) -> None:
        """With `free_text` the model may answer in words, and only strict tools are held to their schemas."""
        self._generation = generation
        self._shape = shape
        self._vocabulary = vocabulary
        self._schema = schema
        self._free_text = free_text
        self._shown_tools = [tool.name for tool in shown_tools]
        self._field = "tools" if schema is None else generation.schema_field
        self._in_xml = bool(shape.tool_format and shape.tool_format.body == "xml")
        self._probes = Probes()
        # These belong to the latest draft.
        self._rules = Rules()
        self._skipped: list[str] = []
        self._refusals: list[RequestError] = []

    def write(self) -> Constraint:
        self._check_size()
        for tool in self._shape.tools:
            if tool.input_grammar:
                with refusing("tools", f"the grammar of {tool.name}"):
                    check_input_grammar(tool.input_grammar)
        with refusing(self._field, "the schema"):
            lark, error = self._last_draft()
            if self._refusals:
                raise self._refusals[0]
            if error:
                raise GrammarError(error)
        return Constraint(LLMatcher.grammar_from_lark(lark), tuple(dict.fromkeys(self._skipped)))

    def _is_enforced(self, tool: Tool) -> bool:
        return tool.strict or not self._free_text

    def _check_size(self) -> None:
        tools = [tool.parameters for tool in self._shape.tools if self._is_enforced(tool)]
        size = len(json.dumps([self._schema, tools]))
        if size > MAX_SCHEMA_BYTES:
            message = f"{self._field}: the schema has {size} bytes; the limit is {MAX_SCHEMA_BYTES}"
            raise RequestError(message, self._field, "limit_exceeded")

    def _last_draft(self) -> tuple[str, str]:
        """The grammar, and why it does not compile. Each round settles questions, of which there are few."""
        check = cache(compile_error)  # a new draft may be the same as the last
        while True:
            lark = self._draft()
            if self._probes.empty.settle():
                continue
            error = check(lark)
            # A raw string in XML compiles even if no text fits it, so there the questions are always put.
            if not ((error or self._in_xml) and self._probes.errors.settle()):
                return lark, error

    def _draft(self) -> str:
        self._rules = Rules()
        self._skipped = []
        self._refusals = []
        schema = None if self._schema is None else self._reply_schema(self._schema)
        calls = [self._call(tool) for tool in self._shape.tools]
        grammar = ReplyGrammar(self._shape, self._vocabulary, self._rules, calls)
        if self._free_text and self._shape.tool_format:
            return grammar.with_text(self._shape.tool_format, self._shown_tools)
        return grammar.without_text(schema)

    def _reply_schema(self, schema: Schema) -> Schema:
        subset = SchemaReader(schema, self._probes).read()
        for part in subset.skipped:
            self._skipped.append(part.path)
            if self._generation.strict_schema or part.kind == "malformed":
                self._refuse(self._field, "the schema", part)
        return subset.standalone(subset.root)

    def _call(self, tool: Tool) -> Call:
        if not self._is_enforced(tool):
            if self._in_xml:
                return Call(tool.name, any_parameters(self._rules))
            any_object = json_rule({"type": "object"}, json_allow_general_unicode_escapes=True)
            return Call(tool.name, self._rules.rule(any_object))
        if tool.input_grammar:
            try:
                with refusing("tools", f"the grammar of {tool.name}"):
                    return Call(tool.name, self._custom_arguments(tool.input_grammar))
            except Untranslatable:
                self._skipped.append(f"{tool.name}#/format")
        with refusing("tools", f"the schema of {tool.name}"):
            return self._function_call(tool, SchemaReader(arguments_schema(tool), self._probes).read())

    def _function_call(self, tool: Tool, subset: Subset) -> Call:
        subject = f"the schema of {tool.name}"
        if self._in_xml:
            call = Call(tool.name, XmlArguments(subset, self._rules, self._probes).write())
        else:
            schema = subset.standalone(subset.root)
            call = Call(tool.name, self._rules.rule(json_rule(schema)), schema)
            if error := self._probes.errors.ask(json_rule(schema)):
                message = f"tools: {subject} cannot be enforced: {error}"
                self._refusals.append(RequestError(message, "tools", "invalid_schema"))
        for part in subset.skipped:
            self._skipped.append(tool.name + part.path)
            if tool.strict and part.kind != "layout":
                self._refuse("tools", subject, part)
        return call

    def _custom_arguments(self, grammar: InputGrammar) -> str:
        value = InputWriter(grammar, self._rules, self._probes, in_json=not self._in_xml).write()
        if self._in_xml:
            return f"{opening(self._rules, literal(CUSTOM_INPUT))} {value}"
        return rf'/\{{{JSON_SPACE}"{CUSTOM_INPUT}": ?/ {value} /{JSON_SPACE}\}}/'

    def _refuse(self, field: str, subject: str, part: Skipped) -> None:
        if part.kind == "malformed":
            message = f"{field}: {subject} is malformed at {part.path}: {part.cause}"
        else:
            fault = f"{part.path} cannot be enforced: {part.cause}"
            message = f"{field}: {subject} is strict, but {fault}. {NOT_STRICT}"
        self._refusals.append(RequestError(message, field, "invalid_schema"))
