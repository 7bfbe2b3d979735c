"""Reads a schema for a form of call whose strings are raw text, which llguidance's JSON cannot hold."""

from typing import Any, Protocol

from ..json_text import type_of
from .grammar_check import Probes
from .lark import ANY_TEXT, Rules, either, json_rule, literal, regex
from .patterns import Untranslatable, unanchored
from .schema_subset import TYPES, UNIONS, Schema, Subset

NO_TEXT = '("a" & "b")'
UNSATISFIABLE = "Unsatisfiable schema"  # llguidance's words

DAY = "(0[1-9]|1[0-9]|2[0-9])"
DATE = f"[0-9]{{4}}-((0[1-9]|1[0-2])-{DAY}|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
TIME = rf"{CLOCK}:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[+-]{CLOCK})"
OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
# llguidance knows formats only between a JSON string's quotes.
RAW_FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}[tT]{TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "hostname": rf"{LABEL}(\.{LABEL})*",
    "email": rf"{ATOM}(\.{ATOM})*@{LABEL}(\.{LABEL})*",
}


class RawStrings(Protocol):
    """How a form of call sets a string apart. Each method returns a Lark expression."""

    hazard: str

    def around_terminal(self, text: str) -> str:
        """For the texts that the terminal matches, except those that would end the string early."""

    def around_rule(self, expression: str) -> str:
        """For an expression none of whose lexemes can hold the `hazard`."""


def all_of(schemas: list[Schema]) -> Schema:
    return schemas[0] if len(schemas) == 1 else {"allOf": schemas}


class RawValues:
    """Says which types and strings the parts of one schema admit. The subset is told what is skipped."""

    def __init__(self, subset: Subset, rules: Rules, probes: Probes) -> None:
        self._subset = subset
        self._rules = rules
        self._probes = probes
        self._types_of: dict[str, frozenset[str]] = {}  # of each definition
        self._strings_of: dict[str, str] = {}

    def skip(self, schema: Schema, keyword: str) -> None:
        self._subset.skip(schema, keyword, "this model's form of call cannot be held to it", "layout")

    def is_unsatisfiable(self, schema: Schema) -> bool:
        return UNSATISFIABLE in self._probes.errors.ask(json_rule(self._subset.standalone(schema)))

    def types(self, schema: Schema) -> frozenset[str]:
        types = frozenset(schema.get("type", TYPES))
        if "number" in types:
            types |= {"integer"}
        for options in listed_values(schema):
            types &= {type_of(option) for option in options}
        if name := schema.get("$ref"):
            if name not in self._types_of:
                self._types_of[name] = self.types(self._subset.definitions[name])
            types &= self._types_of[name]
        for member in schema.get("allOf", ()):
            types &= self.types(member)
        for keyword in UNIONS:
            if keyword in schema:
                types &= {name for member in schema[keyword] for name in self.types(member)}
        return types

    def strings(self, schema: Schema) -> str:
        """A terminal for the strings that fit the schema."""
        if "string" not in schema.get("type", TYPES):
            return NO_TEXT
        conditions = self.string_limits(schema)
        if name := schema.get("$ref"):
            if name not in self._strings_of:
                self._strings_of[name] = self.strings(self._subset.definitions[name])
            conditions.append(self._strings_of[name])
        conditions += map(self.strings, schema.get("allOf", ()))
        conditions += [either(map(self.strings, schema[keyword])) for keyword in UNIONS if keyword in schema]
        return self._rules.terminal(" & ".join(conditions) or ANY_TEXT)

    def string_limits(self, schema: Schema) -> list[str]:
        """A terminal for each of the schema's own keywords that limits a string."""
        limits = []
        if "minLength" in schema:
            limits.append(f"/(?s:.{{{schema['minLength']},}})/")
        if "maxLength" in schema:
            limits.append(f"/(?s:.{{0,{schema['maxLength']}}})/")
        if "pattern" in schema:
            try:
                limits.append(regex(unanchored(schema["pattern"], search=True), "dw"))
            except Untranslatable:
                self.skip(schema, "pattern")
        if schema.get("format") in RAW_FORMATS:
            limits.append(regex(RAW_FORMATS[schema["format"]]))
        elif "format" in schema:
            self.skip(schema, "format")
        for options in listed_values(schema):
            strings = [literal(option) for option in options if isinstance(option, str)]
            limits.append(either(strings or [NO_TEXT]))
        return limits


def listed_values(schema: Schema) -> list[list[Any]]:
    """A value must be in each of these lists."""
    lists = [schema["enum"]] if "enum" in schema else []
    return [*lists, [schema["const"]]] if "const" in schema else lists
