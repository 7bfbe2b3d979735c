"""Holds the parameters of an XML call to the tool's schema.

A value whose schema admits a string is raw text, and any other value is JSON. In a union, text that
reads as one of the other types is of that type.
"""

from collections import defaultdict
from typing import Any

from ..formats import PARAMETER_CLOSE, PARAMETER_OPEN
from ..json_text import type_of
from .grammar_check import GrammarError, Probes
from .lark import ANY_TEXT, Rules, containing, either, json_rule, literal, regex
from .patterns import Untranslatable, unanchored
from .schema_subset import TYPES, UNIONS, Schema, Subset, is_never, never

VALUE_END = f"\n{PARAMETER_CLOSE}\n"
ANY_NAME = r"""/[^<>\s"']+/"""
NO_TEXT = '("a" & "b")'
UNSATISFIABLE = "Unsatisfiable schema"  # llguidance's words
# How a value of each type starts. A scalar takes its whole line.
JSON_STARTS = {
    "boolean": r"(true|false)\s*\n",
    "integer": r"-?(0|[1-9][0-9]*)\s*\n",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*\n",
    "array": r"\[",
    "object": r"\{",
}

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


def raw_value(rules: Rules, text: str) -> str:
    """A terminal for the text and the tag that closes it. An empty text may lack its line."""
    empty = literal(VALUE_END.lstrip())
    closing = either([containing(literal(VALUE_END.rstrip())), f"{literal(PARAMETER_CLOSE)} {ANY_TEXT}"])
    return rules.terminal(f'({text} & ~{closing}) {literal(VALUE_END)} | ({text} & "") {empty}')


def any_parameters(rules: Rules) -> str:
    return f"({opening(rules, ANY_NAME)} {raw_value(rules, ANY_TEXT)})*"


def opening(rules: Rules, name: str) -> str:
    return rules.terminal(rf'"{PARAMETER_OPEN}" ({name}) ">\n"')


def all_of(schemas: list[Schema]) -> Schema:
    return schemas[0] if len(schemas) == 1 else {"allOf": schemas}


class XmlArguments:
    """Writes the parameters of one tool, in the schema's order. The subset is told what is skipped."""

    def __init__(self, subset: Subset, rules: Rules, probes: Probes) -> None:
        self._subset = subset
        self._probes = probes
        self._rules = rules
        self._types_of: dict[str, frozenset[str]] = {}  # of each definition
        self._strings_of: dict[str, str] = {}

    def write(self) -> str:
        objects = self._conjuncts(self._subset.root, set())
        listed = self._listed(objects)
        required = {name: None for schema in objects for name in schema.get("required", ())}
        others = self._others(objects, bool(listed))
        parameters = []
        for name in listed | required:
            value = self._value(listed.get(name, {} if is_never(others) else others))
            if value:
                parameter = f"{opening(self._rules, literal(name))} {value}"
                parameters.append(parameter if name in required else f"({parameter})?")
            elif name in required:
                raise GrammarError(f"no value fits the required property {name!r}")
        if value := self._value(others):
            name = f"{ANY_NAME} & ~{either(map(literal, listed | required))}" if parameters else ANY_NAME
            parameters.append(f"({opening(self._rules, name)} {value})*")
        return " ".join(parameters)

    def _skip(self, schema: Schema, keyword: str) -> None:
        self._subset.skip(schema, keyword, "an XML call cannot be held to it", "layout")

    def _conjuncts(self, schema: Schema, seen: set[str]) -> list[Schema]:
        """The schema, and all others that its value must fit as well."""
        found = [schema]
        if "$ref" in schema and schema["$ref"] not in seen:
            seen.add(schema["$ref"])
            found += self._conjuncts(self._subset.definitions[schema["$ref"]], seen)
        for member in schema.get("allOf", ()):
            found += self._conjuncts(member, seen)
        return found

    def _listed(self, objects: list[Schema]) -> dict[str, Any]:
        """Each parameter that has a name. Those of a union's branches are all optional."""
        certain = defaultdict(list)
        possible = defaultdict(list)
        seen: set[str] = set()
        for schema in objects:
            for name, value in schema.get("properties", {}).items():
                certain[name].append(value)
            for keyword in ("patternProperties", "minProperties", "maxProperties", "const", "enum", *UNIONS):
                if keyword in schema:
                    self._skip(schema, keyword)
            for branch in (branch for keyword in UNIONS for branch in schema.get(keyword, ())):
                for part in self._conjuncts(branch, seen):
                    for name, value in part.get("properties", {}).items():
                        possible[name].append(value)
        listed = {name: all_of(values) for name, values in certain.items()}
        return listed | {name: {"anyOf": values} for name, values in possible.items() if name not in listed}

    def _others(self, objects: list[Schema], lists_any: bool) -> Schema:
        """The schema of a parameter that is not listed."""
        if any("patternProperties" in schema for schema in objects):
            return {}
        if given := [
            schema["additionalProperties"] for schema in objects if "additionalProperties" in schema
        ]:
            return all_of(given)
        return never() if lists_any else {}

    def _value(self, schema: Schema) -> str | None:
        """The value with its closing tag, or None if no value fits."""
        types = self._types(schema)
        if not types or self._is_unsatisfiable(schema):
            return None
        if "string" not in types or self._is_unsatisfiable({"allOf": [schema, {"type": ["string"]}]}):
            return self._json(schema)
        if not schema:
            return raw_value(self._rules, ANY_TEXT)
        text = self._strings(schema)
        value = raw_value(self._rules, either([text, '"null"']) if "null" in types else text)
        others = sorted(types & JSON_STARTS.keys())
        other_values = {"allOf": [schema, {"type": others}]}
        if not others or self._is_unsatisfiable(other_values):
            return value
        starts = regex(rf"\s*({'|'.join(JSON_STARTS[name] for name in others)})(?s:.*)")
        return either([self._rules.terminal(f"{value} & ~{starts}"), self._json(other_values)])

    def _is_unsatisfiable(self, schema: Schema) -> bool:
        return UNSATISFIABLE in self._probes.errors.ask(json_rule(self._subset.standalone(schema)))

    def _json(self, schema: Schema) -> str:
        return f"{self._rules.rule(json_rule(self._subset.standalone(schema)))} {literal(VALUE_END)}"

    def _types(self, schema: Schema) -> frozenset[str]:
        types = frozenset(schema.get("type", TYPES))
        if "number" in types:
            types |= {"integer"}
        for options in listed_values(schema):
            types &= {type_of(option) for option in options}
        if name := schema.get("$ref"):
            if name not in self._types_of:
                self._types_of[name] = self._types(self._subset.definitions[name])
            types &= self._types_of[name]
        for member in schema.get("allOf", ()):
            types &= self._types(member)
        for keyword in UNIONS:
            if keyword in schema:
                types &= {name for member in schema[keyword] for name in self._types(member)}
        return types

    def _strings(self, schema: Schema) -> str:
        """A terminal for the strings that fit the schema."""
        if "string" not in schema.get("type", TYPES):
            return NO_TEXT
        conditions = self._string_limits(schema)
        for options in listed_values(schema):
            strings = [literal(option) for option in options if isinstance(option, str)]
            conditions.append(either(strings or [NO_TEXT]))
        if name := schema.get("$ref"):
            if name not in self._strings_of:
                self._strings_of[name] = self._strings(self._subset.definitions[name])
            conditions.append(self._strings_of[name])
        conditions += map(self._strings, schema.get("allOf", ()))
        conditions += [either(map(self._strings, schema[keyword])) for keyword in UNIONS if keyword in schema]
        return self._rules.terminal(" & ".join(conditions) or ANY_TEXT)

    def _string_limits(self, schema: Schema) -> list[str]:
        limits = []
        if "minLength" in schema:
            limits.append(f"/(?s:.{{{schema['minLength']},}})/")
        if "maxLength" in schema:
            limits.append(f"/(?s:.{{0,{schema['maxLength']}}})/")
        if "pattern" in schema:
            try:
                limits.append(regex(unanchored(schema["pattern"], search=True), "dw"))
            except Untranslatable:
                self._skip(schema, "pattern")
        if schema.get("format") in RAW_FORMATS:
            limits.append(regex(RAW_FORMATS[schema["format"]]))
        elif "format" in schema:
            self._skip(schema, "format")
        return limits


def listed_values(schema: Schema) -> list[list[Any]]:
    """A value must be in each of these lists."""
    lists = [schema["enum"]] if "enum" in schema else []
    return [*lists, [schema["const"]]] if "const" in schema else lists
