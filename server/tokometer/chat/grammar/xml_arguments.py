"""Holds the parameters of an XML call to the tool's schema.

A value whose schema admits a string is raw text, and any other value is JSON. In a union, text that
reads as one of the other types is of that type.
"""

from collections import defaultdict
from typing import Any

from ..formats import PARAMETER_CLOSE, PARAMETER_OPEN
from .grammar_check import GrammarError, Probes
from .lark import ANY_TEXT, Rules, containing, either, json_rule, literal, regex
from .raw_values import RawValues, all_of
from .schema_subset import UNIONS, Schema, Subset, is_never, never

VALUE_END = f"\n{PARAMETER_CLOSE}\n"
ANY_NAME = r"""/[^<>\s"']+/"""
# How a value of each type starts. A scalar takes its whole line.
JSON_STARTS = {
    "boolean": r"(true|false)\s*\n",
    "integer": r"-?(0|[1-9][0-9]*)\s*\n",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*\n",
    "array": r"\[",
    "object": r"\{",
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


class XmlStrings:
    """Puts the tag that closes a parameter after a text."""

    hazard = literal("\n<")  # a lexeme that may hold this could run on into that tag

    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def around_terminal(self, text: str) -> str:
        return raw_value(self._rules, text)

    def around_rule(self, expression: str) -> str:
        return f"{expression} {literal(VALUE_END)}"


class XmlArguments:
    """Writes the parameters of one tool, in the schema's order. The subset is told what is skipped."""

    def __init__(self, subset: Subset, rules: Rules, probes: Probes) -> None:
        self._subset = subset
        self._rules = rules
        self._raw = RawValues(subset, rules, probes)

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
                    self._raw.skip(schema, keyword)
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
        types = self._raw.types(schema)
        if not types or self._raw.is_unsatisfiable(schema):
            return None
        if "string" not in types or self._raw.is_unsatisfiable({"allOf": [schema, {"type": ["string"]}]}):
            return self._json(schema)
        if not schema:
            return raw_value(self._rules, ANY_TEXT)
        text = self._raw.strings(schema)
        value = raw_value(self._rules, either([text, '"null"']) if "null" in types else text)
        others = sorted(types & JSON_STARTS.keys())
        other_values = {"allOf": [schema, {"type": others}]}
        if not others or self._raw.is_unsatisfiable(other_values):
            return value
        starts = regex(rf"\s*({'|'.join(JSON_STARTS[name] for name in others)})(?s:.*)")
        return either([self._rules.terminal(f"{value} & ~{starts}"), self._json(other_values)])

    def _json(self, schema: Schema) -> str:
        return f"{self._rules.rule(json_rule(self._subset.standalone(schema)))} {literal(VALUE_END)}"
