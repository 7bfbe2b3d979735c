"""Reads a client's JSON schema, and keeps each keyword that llguidance can enforce."""

import re
from contextlib import suppress
from typing import Any

from ...errors import QUOTED_CHARACTERS
from ..schema_refs import ROOT, References, Target, child_path
from .grammar_check import GrammarError, Probes
from .lark import either, json_rule, literal, regex
from .patterns import Untranslatable, irregular_part, unanchored
from .schema_keywords import (
    COUNTS,
    FORMATS,
    LIMITS,
    UNSUPPORTED,
    allows_all,
    idle_keywords,
    limits_nothing,
    unmet_form,
)
from .schema_subset import COMBINERS, DEFINITIONS, TYPES, Schema, Skipped, Subset, is_never, never

VERSIONED_UUID = re.compile(r"uuid([1-8])")  # pydantic's formats
NOT_SUPPORTED = "a grammar cannot hold this keyword"
CIRCULAR_MERGE = "circular references with sibling keys"  # llguidance's words
ANNOTATIONS = frozenset({"title", "description", "$comment", "default", "examples"})


class SchemaReader:
    """Makes the Subset of one schema. Leaving a keyword out only ever widens what is allowed.

    `read` raises a GrammarError for a reference that leads nowhere, or if no finite value fits.
    """

    def __init__(self, schema: Schema, probes: Probes) -> None:
        self._schema = schema
        self._probes = probes
        self._references = References(schema)
        self._subset = Subset()
        self._names: dict[int, str] = {}  # of the definitions, by the id() of the client's schema
        self._unread: list[tuple[str, Target]] = []

    def read(self) -> Subset:
        subset = self._subset
        subset.root = self._read(self._schema, ROOT)
        while self._unread:  # not by recursion, since a chain of references may be long
            name, target = self._unread.pop()
            subset.definitions[name] = self._read(target.schema, target.path)
        subset.cut_endless_parts()
        if is_never(subset.root):
            raise GrammarError(
                "no value fits it: a required part allows nothing, or holds itself without end"
            )
        if subset.loops_in_place():
            raise GrammarError("a $ref leads back to itself, with no property or item in between")
        if CIRCULAR_MERGE in self._probes.errors.ask(json_rule(subset.standalone(subset.root))):
            subset.free_recursive_references()
        return subset

    def _skip(self, path: str, keyword: str, cause: str) -> None:
        self._subset.skipped.append(Skipped(child_path(path, keyword), cause))

    def _read(self, given: Any, path: str) -> Schema:
        if isinstance(given, bool):
            return {} if given else never()
        if not isinstance(given, dict):
            self._subset.skipped.append(Skipped(path, "it must be a schema", "malformed"))
            return {}
        schema = self._well_formed(given, path)
        if allows_all(schema.get("not")):  # zod's never
            return never()
        kept: Schema = {
            keyword: schema[keyword] for keyword in ("type", "const", "enum") if keyword in schema
        }
        if "$ref" in schema:
            kept["$ref"] = self._definition(self._resolve(given, path))
        for keyword in COMBINERS:
            if keyword in schema:
                kept[keyword] = self._read_list(schema[keyword], child_path(path, keyword))
        kept |= self._items(schema, path)
        kept |= self._properties(schema, path)
        for type_name in LIMITS:
            kept |= self._limits(type_name, schema, kept, path)
        for keywords in UNSUPPORTED.values():
            for keyword in keywords:
                if keyword in schema and not limits_nothing(keyword, schema):
                    self._skip(path, keyword, NOT_SUPPORTED)
        self._close_spent_patterns(kept)
        # llguidance orders an object's properties by the keywords that bring them.
        kept = {keyword: kept[keyword] for keyword in schema if keyword in kept} | kept
        self._subset.paths[id(kept)] = path
        return kept

    def _read_list(self, schemas: list[Any], path: str) -> list[Schema]:
        return [self._read(schema, child_path(path, number)) for number, schema in enumerate(schemas)]

    def _read_map(self, schemas: dict[str, Any], path: str) -> dict[str, Schema]:
        return {name: self._read(schema, child_path(path, name)) for name, schema in schemas.items()}

    def _well_formed(self, given: Schema, path: str) -> Schema:
        schema: Schema = {}
        idle = idle_keywords(given)
        for keyword, value in given.items():
            if keyword in idle or (value is None and keyword != "const"):
                continue
            if form := unmet_form(keyword, value):
                self._subset.skipped.append(
                    Skipped(child_path(path, keyword), f"it must be {form}", "malformed")
                )
            elif keyword == "type" and isinstance(value, str):
                schema[keyword] = [value]
            else:
                schema[keyword] = int(value) if keyword in COUNTS else value
        return schema

    def _resolve(self, holder: Schema, path: str) -> Target:
        if target := self._references.resolve(holder):
            return target
        raise GrammarError(
            f"{path}/$ref points to {holder['$ref'][:QUOTED_CHARACTERS]!r}, which is not in the schema. "
            "Nothing is fetched, so put it under $defs"
        )

    def _definition(self, target: Target) -> str:
        if id(target.schema) not in self._names:
            name = self._names[id(target.schema)] = f"{DEFINITIONS}{len(self._names)}"
            self._unread.append((name, target))
        return self._names[id(target.schema)]

    def _error(self, type_name: str, keywords: Schema) -> str:
        """Why llguidance cannot compile these keywords. That no value fits them is no error here."""
        return self._probes.errors.ask(
            json_rule({"anyOf": [{"type": type_name} | keywords, {"type": "null"}]})
        )

    def _limits(self, type_name: str, schema: Schema, kept: Schema, path: str) -> Schema:
        """The keywords of this type that hold no schema, as far as they compile together."""
        keywords = [word for word in LIMITS[type_name] if word in schema and not limits_nothing(word, schema)]
        context = outline(kept) if type_name == "object" else {}
        if type_name == "number" and "number" not in schema.get("type", TYPES):
            type_name = "integer"
        limits: Schema = {}
        for keyword in keywords:
            value = schema[keyword]
            limit = {keyword: value}
            if keyword == "format" and "pattern" not in schema and (uuid := VERSIONED_UUID.fullmatch(value)):
                limit = {"format": "uuid", "pattern": f"^.{{14}}{uuid[1]}.{{4}}[89abAB]"}
            if keyword == "pattern" and (part := irregular_part(value)):
                self._skip(path, keyword, f"a grammar cannot hold {part}")
            elif keyword == "format" and limit["format"] not in FORMATS:
                self._skip(path, keyword, f"the format {value[:QUOTED_CHARACTERS]!r} is not known")
            elif error := self._error(type_name, context | limits | limit):
                self._skip(path, keyword, error)
            else:
                limits |= limit
        return limits

    def _items(self, schema: Schema, path: str) -> Schema:
        is_draft_7_tuple = isinstance(schema.get("items"), list)
        prefix, rest = ("items", "additionalItems") if is_draft_7_tuple else ("prefixItems", "items")
        kept: Schema = {}
        if prefix in schema:
            kept["prefixItems"] = self._read_list(schema[prefix], child_path(path, prefix))
        if rest in schema:
            kept["items"] = self._read(schema[rest], child_path(path, rest))
        return kept

    def _properties(self, schema: Schema, path: str) -> Schema:
        kept: Schema = {}
        if "properties" in schema:
            kept["properties"] = self._read_map(schema["properties"], child_path(path, "properties"))
        if "required" in schema:
            kept["required"] = schema["required"]
        if "propertyNames" in schema and (named := self._named_properties(schema, path)):
            return kept | named
        if patterns := schema.get("patternProperties"):
            if error := self._error("object", {"patternProperties": {pattern: {} for pattern in patterns}}):
                self._skip(path, "patternProperties", error)
                if not allows_all(schema.get("additionalProperties", True)):
                    self._skip(path, "additionalProperties", "it depends on patternProperties")
                return kept
            kept["patternProperties"] = self._read_map(patterns, child_path(path, "patternProperties"))
        if "additionalProperties" in schema:
            others = schema["additionalProperties"]
            kept["additionalProperties"] = self._read(others, child_path(path, "additionalProperties"))
        return kept

    def _named_properties(self, schema: Schema, path: str) -> Schema | None:
        """A record's `propertyNames` in llguidance's keywords, if its keys are a list or a pattern."""
        names = schema["propertyNames"]
        if isinstance(names, dict) and names.keys() == {"$ref"} and isinstance(names["$ref"], str):
            names = self._resolve(names, child_path(path, "propertyNames")).schema
        if isinstance(names, dict):
            names = {word: value for word, value in names.items() if word not in ANNOTATIONS}
            if names.get("type") == "string":
                del names["type"]
        if allows_all(names):
            return None
        keys: list[str] = []
        holder = "properties"
        match names:
            case {"enum": [*options], **others} if not others:
                keys = [option for option in options if isinstance(option, str)]
            case {"const": str(name), **others} if not others:
                keys = [name]
            case {"pattern": str(pattern), **others} if not others and not self._error("string", names):
                keys = [pattern]
                holder = "patternProperties"
        if not keys or schema.get("properties") or schema.get("patternProperties"):
            self._skip(path, "propertyNames", NOT_SUPPORTED)
            return None
        values = Target(schema.get("additionalProperties", True), child_path(path, "additionalProperties"))
        reference = self._definition(values)
        return {holder: {key: {"$ref": reference} for key in keys}, "additionalProperties": never()}

    def _close_spent_patterns(self, schema: Schema) -> None:
        """A pattern that matches only listed names lets a comma follow them, and then no key.

        A second object, without such patterns, takes them away but leaves their hold on the listed names.
        """
        patterns = schema.get("patternProperties")
        names = [*schema.get("properties", ()), *schema.get("required", ())]
        if not (patterns and names and is_never(schema.get("additionalProperties", {}))):
            return
        listed = either(map(literal, names))
        live: Schema = {pattern: {} for pattern in patterns}
        for pattern in patterns:
            with suppress(Untranslatable):
                if self._probes.empty.ask(f"{regex(unanchored(pattern, search=True), 'dw')} & ~{listed}"):
                    del live[pattern]
        if len(live) < len(patterns):
            closed = {"properties": {name: {} for name in names}, "patternProperties": live}
            schema.setdefault("allOf", []).append(closed | {"additionalProperties": never()})


def outline(schema: Schema) -> Schema:
    """Which keys an object may have, without their values."""
    kept: Schema = {"required": schema.get("required", [])}
    for keyword in ("properties", "patternProperties"):
        kept[keyword] = {key: not is_never(value) for key, value in schema.get(keyword, {}).items()}
    return kept | {"additionalProperties": not is_never(schema.get("additionalProperties", {}))}
