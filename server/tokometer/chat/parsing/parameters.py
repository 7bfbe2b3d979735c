"""Reads a tool's JSON schema for what the parser needs: its parameters, and the types that each admits."""

from dataclasses import dataclass
from functools import reduce
from operator import and_, or_
from typing import Any

from ...generation import Tool
from ..json_text import type_of
from ..schema_refs import References

JSON_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
# Schemas that were written by hand, or made from a signature, may have Python's names.
PYTHON_TYPES = {
    "bool": "boolean",
    "int": "integer",
    "float": "number",
    "str": "string",
    "list": "array",
    "dict": "object",
}


@dataclass(frozen=True)
class Admitted:
    """The values that a schema admits, as far as that decides how their text is read."""

    types: frozenset[str]
    strings: frozenset[str] | None  # None: any string

    def __or__(self, other: "Admitted") -> "Admitted":
        if self.strings is None or other.strings is None:
            return Admitted(self.types | other.types, None)
        return Admitted(self.types | other.types, self.strings | other.strings)

    def __and__(self, other: "Admitted") -> "Admitted":
        listed = [strings for strings in (self.strings, other.strings) if strings is not None]
        return Admitted(self.types & other.types, reduce(and_, listed) if listed else None)


ANYTHING = Admitted(JSON_TYPES, None)
NOTHING = Admitted(frozenset(), frozenset())


def of_type(name: Any) -> Admitted:
    name = "null" if name is None else str(name).lower()
    name = PYTHON_TYPES.get(name, name)
    if name not in JSON_TYPES:
        return ANYTHING
    types = {"number", "integer"} if name == "number" else {name}
    return Admitted(frozenset(types), None if name == "string" else frozenset())


def of_values(values: list[Any]) -> Admitted:
    strings = frozenset(value for value in values if isinstance(value, str))
    return Admitted(frozenset(map(type_of, values)), strings)


def list_at(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def object_at(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


class Parameters:
    """One tool's parameters. The schema is the client's, unchecked: what is malformed in it says nothing."""

    def __init__(self, tool: Tool | None) -> None:
        self._root = (tool.parameters if tool else None) or {}
        self._references = References(self._root)
        self._objects = self._reachable("allOf", "anyOf", "oneOf")
        self.names = {name for schema in self._objects for name in object_at(schema, "properties")}
        self.required = {
            name
            for schema in self._reachable("allOf")
            for name in list_at(schema, "required")
            if isinstance(name, str)
        }

    def narrow(self, texts: list[tuple[str, str]]) -> None:
        """Forget each branch of a union that one of these values rules out, as a discriminator does."""
        certain = {id(schema) for schema in self._reachable("allOf")}

        def fits(branch: dict[str, Any], key: str, text: str) -> bool:
            admitted = self._admitted_by(object_at(branch, "properties").get(key), {})
            return admitted.types != {"string"} or admitted.strings is None or text in admitted.strings

        branches = [schema for schema in self._objects if id(schema) not in certain]
        ruled_out = {id(each) for each in branches if not all(fits(each, key, text) for key, text in texts)}
        left = [schema for schema in self._objects if id(schema) not in ruled_out]
        if any(object_at(schema, "properties") for schema in left):
            self._objects = left

    def admitted(self, name: str) -> Admitted:
        """What this parameter may hold. Raises a RecursionError if references form too long a chain."""
        schemas = []
        for schema in self._objects:
            if name in self.names:
                schemas.append(object_at(schema, "properties").get(name))
            else:
                # A client's pattern could take exponential time, so each is taken to match.
                patterned = object_at(schema, "patternProperties").values()
                schemas += [schema.get("additionalProperties"), *patterned]
        seen: dict[int, Admitted] = {}
        each = [self._admitted_by(schema, seen) for schema in schemas]
        admitted = reduce(or_, (one for one in each if one != ANYTHING), NOTHING)
        return admitted if admitted.types else ANYTHING

    def _admitted_by(self, schema: Any, seen: dict[int, Admitted]) -> Admitted:
        if not isinstance(schema, dict):
            return ANYTHING
        if id(schema) in seen:
            return seen[id(schema)]
        seen[id(schema)] = NOTHING  # a cycle adds no value of its own
        limits = [self._admitted_by(part, seen) for part in (self._target(schema), *list_at(schema, "allOf"))]
        for keyword in ("anyOf", "oneOf"):
            if options := list_at(schema, keyword):
                limits.append(reduce(or_, [self._admitted_by(option, seen) for option in options]))
        if schema.get("type"):
            limits.append(reduce(or_, map(of_type, list_at(schema, "type") or [schema["type"]])))
        if values := list_at(schema, "enum"):
            limits.append(of_values(values))
        if "const" in schema:
            limits.append(of_values([schema["const"]]))
        admitted: Admitted = reduce(and_, limits)
        if schema.get("nullable") is True:  # OpenAPI's way to say it
            admitted |= of_type("null")
        seen[id(schema)] = admitted
        return admitted

    def _reachable(self, *keywords: str) -> list[dict[str, Any]]:
        """The root, and the schemas that it leads to through references and these keywords."""
        found: dict[int, dict[str, Any]] = {}
        pending: list[Any] = [self._root]
        while pending:
            schema = pending.pop()
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                pending.append(self._target(schema))
                pending += [part for keyword in keywords for part in list_at(schema, keyword)]
        return list(found.values())

    def _target(self, schema: dict[str, Any]) -> Any:
        """What the schema's `$ref` points at, or None if that is not in the tool's own schema."""
        target = self._references.resolve(schema) if isinstance(schema.get("$ref"), str) else None
        return target.schema if target else None
