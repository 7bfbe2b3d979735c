"""Writes the layout of a reply as a grammar: its reasoning, its text and the markup of its calls."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..formats import ARGS_TAG, FUNCTION_CLOSE, FUNCTION_OPEN, ReasoningFormat, ToolFormat
from ..gemma import CALL_PREFIX, QUOTE
from ..shape import ReplyShape
from .lark import ANY_TEXT, AddedToken, Rules, containing, either, json_rule, literal, tag_of
from .schema_subset import Schema

SPACE = r"/[ \t\r\n]{1,4}/?"  # bounded, or a small model would pad for ever
BETWEEN_BARE_CALLS = r"/[ \t\r\n;,]{1,4}/?"
CALL_ID = "/[a-zA-Z0-9]{9}/"
ESCAPED_NAME = r'/"[^"]*\\/'
NAME_END = ">\n"


@dataclass(frozen=True)
class Call:
    """A tool that may be called."""

    name: str
    arguments: str  # a Lark expression
    schema: Schema | None = None  # of the arguments, where they are JSON and it says all


def names_by_arguments(calls: list[Call]) -> dict[str, list[str]]:
    """The names of the tools that take the same arguments."""
    names = defaultdict(list)
    for call in calls:
        names[call.arguments].append(call.name)
    return names


def json_string(text: str) -> str:
    return literal(json.dumps(text, ensure_ascii=False))


class ReplyGrammar:
    """Writes the grammar of one reply. Each private method returns a Lark expression, and may add rules."""

    def __init__(self, shape: ReplyShape, added_token: AddedToken, rules: Rules, calls: list[Call]) -> None:
        self._shape = shape
        self._added_token = added_token
        self._rules = rules
        self._calls = calls
        self._names = names_by_arguments(calls)

    def without_text(self, schema: Schema | None) -> str:
        """After any reasoning, the reply is the schema's JSON or calls."""
        answers = [] if schema is None else [self._rules.rule(json_rule(schema))]
        if format := self._shape.tool_format:
            answers.append(self._only_calls(format, beside_schema=schema is not None))
        answer = self._rules.rule(either(answers))
        reasoning = self._shape.reasoning
        if reasoning and reasoning.answer_tags:
            opening, closing = map(self._tag, reasoning.answer_tags)
            answer = either([answer, f"{opening} {SPACE} {answer} {SPACE} {closing}"])
        return self._rules.grammar(f"{self._reasoning(SPACE)} {answer}")

    def with_text(self, format: ToolFormat, shown_tools: list[str]) -> str:
        """After any reasoning, the reply is text with calls anywhere in it. Text never reads as a call."""
        text = self._free_text(format, shown_tools)
        tags = self._reasoning_tags() + ([format.close] if format.close else [])
        if format.body == "gemma":
            tags.append(QUOTE)
        starts = [f"{self._until(text, format.open, tags)} {self._after_open(format)}"]
        if format.body == "xml":  # models leave the opening tag out
            starts.append(f"{self._until(text, FUNCTION_OPEN, tags)} {self._xml_function()}")
        calls = f"{self._rules.rule(either(starts))}{'?' if self._shape.single_call else '*'}"
        if format.bare:
            bare = f"{self._object_call(format, SPACE)} {self._more_bare_calls(format)}"
            calls = either([bare, calls]) if self._shape.single_call else f"({bare})? {calls}"
        return self._rules.grammar(f"{self._reasoning('')} {calls} {self._mentions(text, tags)} {text}?")

    def _tag(self, text: str) -> str:
        return tag_of(text, self._added_token)

    def _has_token(self, tag: str) -> bool:
        return self._added_token(tag) is not None

    def _mentions(self, text: str, tags: Iterable[str]) -> str:
        """Text in which these tags mean nothing. No terminal matches a tag's own token."""
        tokens = [self._tag(tag) for tag in tags if self._has_token(tag)]
        return f"({text}? {either(tokens)})*" if tokens else ""

    def _until(self, text: str, tag: str, mentioned: Iterable[str]) -> str:
        """Text, up to and including the tag. The terminal `text` must not match the tag's spelling."""
        end = f"{text}? {self._tag(tag)}"
        return (
            f"{self._mentions(text, mentioned)} {end if self._has_token(tag) else self._rules.terminal(end)}"
        )

    def _reasoning_tags(self) -> list[str]:
        tags = self._shape.reasoning
        return sorted(tags.markers) if tags else []

    def _reasoning(self, after: str) -> str:
        tags = self._shape.reasoning
        if not tags:
            return ""
        text = self._rules.terminal(f"/(?s:.+)/ & ~{containing(literal(tags.close))}")
        mentioned = sorted(self._shape.markers - {tags.close})
        reasoning = f"{self._until(text, tags.close, mentioned)} {after}"
        return reasoning if self._shape.starts_reasoning else f"({self._reasoning_open(tags)} {reasoning})?"

    def _reasoning_open(self, tags: ReasoningFormat) -> str:
        opening = f"{SPACE} {self._tag(tags.open)}"
        return opening if self._has_token(tags.open) else self._rules.terminal(opening)

    def _free_text(self, format: ToolFormat, shown_tools: list[str]) -> str:
        """Spelling a tag out in ordinary tokens would open a call that no rule holds."""
        openers = {"xml": [FUNCTION_OPEN], "named": [ARGS_TAG]}.get(format.body, [])
        forbidden = [containing(either(map(literal, [format.open, *openers])))]
        if not format.close:  # JSON that names a tool would be read as a call, or as one more
            names = either([*map(json_string, shown_tools), ESCAPED_NAME])
            naming = containing(rf'/"name"\s*:\s*/ {names}')
            forbidden.append(rf"/[\s;,}}]*[\[{{]/ {naming}")
        if tags := self._shape.reasoning:
            forbidden.append(rf"/\s*/ {literal(tags.open)} {ANY_TEXT}")
        return self._rules.terminal(f"/(?s:.+)/ & ~{either(forbidden)}")

    def _only_calls(self, format: ToolFormat, beside_schema: bool) -> str:
        tagged = self._rules.rule(f"{self._tag(format.open)} {self._after_open(format)}")
        if format.bare:
            first = self._calls_as_json(format) if beside_schema else self._object_call(format, "")
            return either([tagged, f"{first} {self._more_bare_calls(format)}"]) if first else tagged
        if self._shape.single_call or format.body == "list":
            return tagged
        separator = SPACE if format.close else ""
        return f"{tagged} ({separator} {tagged})*"

    def _after_open(self, format: ToolFormat) -> str:
        """What follows the format's opening tag, up to any closing tag."""
        match format.body:
            case "xml":
                body = f"{SPACE} {literal(FUNCTION_OPEN)} {self._xml_function()}"
            case "named":
                body = self._named_call(format)
            case "gemma":
                return f"{self._gemma_call()} {self._tag(format.close or '')}"
            case "list":
                call = self._object_call(format, SPACE)
                more = "" if self._shape.single_call else f'("," {call})*'
                body = f'{SPACE} "[" {call} {more} {SPACE} "]"'
            case _:
                body = self._object_call(format, SPACE)
        if format.bare:
            return f"{body} {self._more_bare_calls(format)}"
        return f"{body} {SPACE} {self._tag(format.close)}" if format.close else body

    def _xml_function(self) -> str:
        calls = [
            f"{self._rules.terminal(either(map(literal, names)))} {literal(NAME_END)} {arguments}"
            for arguments, names in self._names.items()
        ]
        return self._rules.rule(f"{either(calls)} {literal(FUNCTION_CLOSE)}")

    def _gemma_call(self) -> str:
        calls = []
        for arguments, names in self._names.items():
            head = self._rules.terminal(f"{literal(CALL_PREFIX)} {either(map(literal, names))}")
            calls.append(f"{head} {arguments}")
        return self._rules.rule(either(calls))

    def _named_call(self, format: ToolFormat) -> str:
        call_id = f"({self._tag(format.id_tag)} {CALL_ID})?" if format.id_tag else ""
        calls = [
            f"{self._rules.terminal(either(map(literal, names)))} {call_id} {self._tag(ARGS_TAG)} {arguments}"
            for arguments, names in self._names.items()
        ]
        return self._rules.rule(either(calls))

    def _object_call(self, format: ToolFormat, lead: str) -> str:
        """All before the arguments is one terminal, so that it outlasts any text that starts alike."""
        kind = '/"type": ?"function", ?/?' if format.bare else ""  # Llama often writes this first
        call_id = f'(/, ?"{format.id_key}": ?"/ {CALL_ID} /"/)?' if format.id_key else ""
        calls = []
        for arguments, names in self._names.items():
            name = either(map(json_string, names))
            head = f'{lead} "{{" {kind} /"name": ?/ {name} /, ?"{format.arguments_key}": ?/'
            calls.append(f'{self._rules.terminal(head)} {arguments} {call_id} "}}"')
        return self._rules.rule(either(calls))

    def _more_bare_calls(self, format: ToolFormat) -> str:
        return "" if self._shape.single_call else f"{self._object_call(format, BETWEEN_BARE_CALLS)}*"

    def _calls_as_json(self, format: ToolFormat) -> str:
        """Bare calls in the lexemes of JSON, since a longer lexeme would shut out the reply's schema.

        A tool with a grammar of its own has no such form, and is called with the opening tag.
        """
        rules = []
        for call in self._calls:
            if call.schema is None:
                continue
            arguments = {keyword: value for keyword, value in call.schema.items() if keyword != "$defs"}
            properties = {"name": {"const": call.name}, format.arguments_key: arguments}
            whole: Schema = {"type": "object", "properties": properties, "required": list(properties)}
            whole |= {"additionalProperties": False, "$defs": call.schema.get("$defs", {})}
            rules.append(self._rules.rule(json_rule(whole)))
        return either(rules) if rules else ""
