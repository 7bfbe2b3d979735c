"""Reads a tool's JSON schema for what the parser needs: its parameters, and the types that each admits."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any, Self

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
MAX_BRANCHES = 256  # a call is read on the event loop, and each of its parameters visits every branch


@dataclass(frozen=True)
class Admitted:
    """The values that a schema admits, as far as that decides how their text is read."""

    types: frozenset[str]
    strings: frozenset[str] | None  # None: any string

    def __and__(self, other: "Admitted") -> "Admitted":
        listed = [strings for strings in (self.strings, other.strings) if strings is not None]
        return Admitted(self.types & other.types, reduce(and_, listed) if listed else None)


ANYTHING = Admitted(JSON_TYPES, None)
NOTHING = Admitted(frozenset(), frozenset())


def any_of(options: Iterable[Admitted]) -> Admitted:
    """In one pass, since a union may have hundreds of branches."""
    distinct = set(options)
    if len(distinct) == 1:
        return distinct.pop()
    types = NOTHING.types.union(*(option.types for option in distinct))
    listed = [option.strings for option in distinct if option.strings is not None]
    return Admitted(types, frozenset[str]().union(*listed) if len(listed) == len(distinct) else None)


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
        self._certain = self._reachable("allOf")
        self._seen: dict[int, Admitted] = {}  # by the id() of a schema, for all the calls of this tool
        self.names = {name for schema in self._objects for name in object_at(schema, "properties")}
        self.required = {
            name for schema in self._certain for name in list_at(schema, "required") if isinstance(name, str)
        }
        if len(self._certain) > MAX_BRANCHES:
            self._certain = [self._root]
        if len(self._objects) > MAX_BRANCHES:
            self._objects = self._certain

    def narrowed(self, texts: list[tuple[str, str]]) -> Self:
        """Without each branch of a union that one of these values rules out, as a discriminator does."""
        certain = {id(schema) for schema in self._certain}

        def fits(branch: dict[str, Any], key: str, text: str) -> bool:
            admitted = self._admitted_by(object_at(branch, "properties").get(key))
            return admitted.types != {"string"} or admitted.strings is None or text in admitted.strings

        branches = [schema for schema in self._objects if id(schema) not in certain]
        ruled_out = {id(each) for each in branches if not all(fits(each, key, text) for key, text in texts)}
        left = [schema for schema in self._objects if id(schema) not in ruled_out]
        narrowed = copy.copy(self)
        if any(object_at(schema, "properties") for schema in left):
            narrowed._objects = left
        return narrowed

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
                if len(schemas) > 2 * MAX_BRANCHES:  # room for a pattern in each branch
                    return ANYTHING
        each = [self._admitted_by(schema) for schema in schemas]
        admitted = any_of(one for one in each if one != ANYTHING)
        return admitted if admitted.types else ANYTHING

    def _admitted_by(self, schema: Any) -> Admitted:
        if not isinstance(schema, dict):
            return ANYTHING
        if id(schema) not in self._seen:
            self._seen[id(schema)] = NOTHING  # a cycle adds no value of its own
            try:
                self._seen[id(schema)] = self._read(schema)
            except RecursionError:
                del self._seen[id(schema)]
                raise
        return self._seen[id(schema)]

    def _read(self, schema: dict[str, Any]) -> Admitted:
        limits = [self._admitted_by(part) for part in (self._target(schema), *list_at(schema, "allOf"))]
        for keyword in ("anyOf", "oneOf"):
            options = list_at(schema, keyword)
            if 0 < len(options) <= MAX_BRANCHES:
                limits.append(any_of([self._admitted_by(option) for option in options]))
        if schema.get("type"):
            limits.append(any_of(map(of_type, list_at(schema, "type") or [schema["type"]])))
        if values := list_at(schema, "enum"):
            limits.append(of_values(values))
        if "const" in schema:
            limits.append(of_values([schema["const"]]))
        admitted: Admitted = reduce(and_, limits)
        if schema.get("nullable") is True:  # OpenAPI's way to say it
            return any_of([admitted, of_type("null")])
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


class ToolParameters:
    """The `Parameters` of a request's tools. Its choices share them, so each schema is read only once."""

    def __init__(self, tools: list[Tool]) -> None:
        self._by_name = {tool.name: Parameters(tool) for tool in reversed(tools)}  # the first of a name wins

    def of(self, name: str) -> Parameters:
        return self._by_name.get(name) or Parameters(None)
