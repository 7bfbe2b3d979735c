"""Decides what a reply is held to, and what becomes of the parts of a schema that cannot be enforced."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

from llguidance import LLMatcher

from ..errors import RequestError
from ..generation import CUSTOM_INPUT, Chat, Generation, InputGrammar, Tool
from .grammar.channel_grammar import ChannelGrammar
from .grammar.custom_input import InputWriter, check_input_grammar
from .grammar.gemma_arguments import GemmaArguments, GemmaStrings
from .grammar.grammar_check import GrammarError, Probes, compile_error
from .grammar.lark import AddedToken, Rules, json_rule, literal
from .grammar.patterns import Untranslatable
from .grammar.reply_grammar import Call, ReplyGrammar
from .grammar.schema_reader import SchemaReader
from .grammar.schema_subset import COMBINERS, Schema, Skipped, Subset
from .grammar.xml_arguments import XmlArguments, XmlStrings, any_parameters, opening
from .shape import ReplyShape

MAX_SCHEMA_BYTES = 256 << 10
JSON_SPACE = r"[ \n\t]{0,8}"
NOT_STRICT = (
    "Remove it, or set strict to false (strictJsonSchema in the Vercel AI SDK) to have the rest enforced. "
    "Some clients set strict unless they are told not to"
)


@dataclass(frozen=True)
class Constraint:
    grammar: str  # in llguidance's form, and known to compile
    # The path of each keyword that the grammar does not enforce. A tool's paths start with its name.
    skipped: tuple[str, ...] = ()


@dataclass(frozen=True)
class Demand:
    """What a request demands of its reply. With the model's tokens, this alone decides its Constraint."""

    shape: ReplyShape
    schema: Schema | None
    strict_schema: bool
    free_text: bool  # the model may answer in words, and only strict tools are held to their schemas
    shown_tools: list[str]
    field: str  # the one that an error names


def demand_of(generation: Generation, shape: ReplyShape) -> Demand | None:
    """The first of these that applies: a required call, a schema, a limit on chosen calls. This is quick."""
    chat = generation.source
    shown = chat.tools if isinstance(chat, Chat) else []
    required = isinstance(chat, Chat) and chat.tool_choice == "required"
    schema = None if required else generation.json_schema
    free_text = not required and schema is None
    limits_calls = any(tool.strict for tool in shape.tools) or len(shape.tools) < len(shown)
    # Harmony has no token that only a call starts with, so tool_choice none takes a grammar there.
    if free_text and not ((shape.tool_format or shape.channels) and limits_calls):
        return None
    tools = [
        replace(tool, description=None, parameters=tool.parameters if tool.strict or not free_text else None)
        for tool in shape.tools
    ]
    return Demand(
        replace(shape, tools=tools, barred_tools=frozenset()),
        schema,
        generation.strict_schema,
        free_text,
        shown_tools=[tool.name for tool in shown],
        field="tools" if schema is None else generation.schema_field,
    )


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


def cannot_enforce(field: str, subject: str, cause: str) -> RequestError:
    return RequestError(f"{field}: {subject} cannot be enforced: {cause}", field, "invalid_schema")


@contextmanager
def refusing(field: str, subject: str) -> Iterator[None]:
    """Turns what cannot be followed into a 400."""
    try:
        yield
    except (GrammarError, RecursionError) as error:
        cause = error if isinstance(error, GrammarError) else "it is too deep to compile"
        raise cannot_enforce(field, subject, str(cause)) from error


class ConstraintWriter:
    """Writes the Constraint of one request. That can take any time or crash, so the server does it in a fork.

    The first draft assumes that llguidance can enforce each keyword that it knows. Only if that draft does
    not compile are the doubtful keywords tried, all together, and a new draft written.
    """

    def __init__(self, demand: Demand, added_token: AddedToken) -> None:
        self._shape = demand.shape
        self._added_token = added_token
        self._schema = demand.schema
        self._strict_schema = demand.strict_schema
        self._free_text = demand.free_text
        self._shown_tools = demand.shown_tools
        self._field = demand.field
        body = self._shape.tool_format.body if self._shape.tool_format else None
        self._in_xml = body == "xml"
        self._in_gemma = body == "gemma"
        self._probes = Probes()
        # These belong to the latest draft.
        self._rules = Rules()
        self._skipped: list[str] = []
        self._refusals: list[RequestError] = []
        self._any_gemma_object = ""  # its rule, once a tool has needed it

    def write(self) -> Constraint:
        """Raises a RequestError for a schema that cannot be followed, or is strict and not enforced whole."""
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
            # A raw string compiles even if no text fits it, so there the questions are always put.
            if not ((error or self._in_xml or self._in_gemma) and self._probes.errors.settle()):
                return lark, error

    def _draft(self) -> str:
        self._rules = Rules()
        self._skipped = []
        self._refusals = []
        self._any_gemma_object = ""
        schema = None if self._schema is None else self._reply_schema(self._schema)
        calls = [self._call(tool) for tool in self._shape.tools]
        if self._shape.channels:
            messages = ChannelGrammar(self._shape, self._added_token, self._rules, calls)
            return messages.with_text() if self._free_text else messages.without_text(schema)
        grammar = ReplyGrammar(self._shape, self._added_token, self._rules, calls)
        if self._free_text and self._shape.tool_format:
            return grammar.with_text(self._shape.tool_format, self._shown_tools)
        return grammar.without_text(schema)

    def _reply_schema(self, schema: Schema) -> Schema:
        subset = SchemaReader(schema, self._probes).read()
        for part in subset.skipped:
            self._skipped.append(part.path)
            if self._strict_schema or part.kind == "malformed":
                self._refuse(self._field, "the schema", part)
        return subset.standalone(subset.root)

    def _call(self, tool: Tool) -> Call:
        if not self._is_enforced(tool):
            if self._in_xml:
                return Call(tool.name, any_parameters(self._rules))
            if self._in_gemma:
                self._any_gemma_object = self._any_gemma_object or self._gemma_arguments(Subset())
                return Call(tool.name, self._any_gemma_object)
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
        elif self._in_gemma:
            call = Call(tool.name, self._gemma_arguments(subset))
        else:
            schema = subset.standalone(subset.root)
            call = Call(tool.name, self._rules.rule(json_rule(schema)), schema)
            if error := self._probes.errors.ask(json_rule(schema)):
                self._refusals.append(cannot_enforce("tools", subject, error))
        for part in subset.skipped:
            self._skipped.append(tool.name + part.path)
            if tool.strict and part.kind != "layout":
                self._refuse("tools", subject, part)
        return call

    def _gemma_arguments(self, subset: Subset) -> str:
        strings = GemmaStrings(self._rules, self._added_token)
        return GemmaArguments(subset, self._rules, self._probes, strings).write()

    def _custom_arguments(self, grammar: InputGrammar) -> str:
        writer = partial(InputWriter, grammar, self._rules, self._probes)
        if self._in_xml:
            return f"{opening(self._rules, literal(CUSTOM_INPUT))} {writer(XmlStrings(self._rules)).write()}"
        if self._in_gemma:
            value = writer(GemmaStrings(self._rules, self._added_token)).write()
            return f'"{{" "{CUSTOM_INPUT}:" {value} "}}"'
        value = writer(None).write()
        return rf'/\{{{JSON_SPACE}"{CUSTOM_INPUT}": ?/ {value} /{JSON_SPACE}\}}/'

    def _refuse(self, field: str, subject: str, part: Skipped) -> None:
        if part.kind == "malformed":
            message = f"{field}: {subject} is malformed at {part.path}: {part.cause}"
        else:
            fault = f"{part.path} cannot be enforced: {part.cause}"
            message = f"{field}: {subject} is strict, but {fault}. {NOT_STRICT}"
        self._refusals.append(RequestError(message, field, "invalid_schema"))
