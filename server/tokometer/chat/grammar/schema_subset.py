"""The part of a JSON schema that llguidance can enforce."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from .recursion import finite_parts

Schema = dict[str, Any]
DEFINITIONS = "#/$defs/"
TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
UNIONS = ("anyOf", "oneOf")
COMBINERS = ("allOf", *UNIONS)


def never() -> Schema:
    return {"enum": []}


def is_never(schema: Schema) -> bool:
    return schema.get("enum") == []


def members(schema: Schema) -> Iterator[Schema]:
    """The schemas directly inside this one."""
    for keyword in (*COMBINERS, "prefixItems"):
        yield from schema.get(keyword, ())
    for keyword in ("properties", "patternProperties"):
        yield from schema.get(keyword, {}).values()
    for keyword in ("items", "additionalProperties"):
        if keyword in schema:
            yield schema[keyword]


def parts(schema: Schema) -> Iterator[Schema]:
    """The schema and all that are inside it. References are not followed."""
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        yield part
        waiting.extend(members(part))


@dataclass(frozen=True)
class Skipped:
    """A keyword that is not enforced."""

    path: str  # ends with the keyword
    cause: str
    # unsupported: by llguidance; malformed: no valid JSON schema; layout: only by this form of call
    kind: Literal["unsupported", "malformed", "layout"] = "unsupported"


@dataclass
class Subset:
    """A schema in a plain form: each part is a dict of well-formed keywords, with `type` as a list.

    It allows all that the client's schema allows. Each `$ref` is a key of `definitions`.
    """

    root: Schema = field(default_factory=dict)
    definitions: dict[str, Schema] = field(default_factory=dict)
    paths: dict[int, str] = field(default_factory=dict)  # in the client's schema, by the id() of a part
    skipped: list[Skipped] = field(default_factory=list)

    def skip(self, part: Schema, keyword: str, cause: str, kind: Literal["unsupported", "layout"]) -> None:
        self.skipped.append(Skipped(f"{self.paths.get(id(part), '#')}/{keyword}", cause, kind))

    def standalone(self, schema: Schema) -> Schema:
        """The schema with the definitions that it needs."""
        needed: dict[str, Schema] = {}
        waiting = [schema]
        while waiting:
            for part in parts(waiting.pop()):
                name = part.get("$ref", "").removeprefix(DEFINITIONS)
                if name and name not in needed:
                    needed[name] = self.definitions[part["$ref"]]
                    waiting.append(needed[name])
        return schema | {"$defs": needed} if needed else schema

    def cut_endless_parts(self) -> None:
        """Forbid each part that no finite value fits. A model that entered one could never leave it."""
        everything = self._all_parts()
        needs = {id(part): [list(map(id, need)) for need in self._needs(part)] for part in everything}
        finite = finite_parts(needs)
        for part in everything:
            if id(part) not in finite:
                part.clear()
                part.update(never())

    def loops_in_place(self) -> bool:
        """Whether a reference leads back to itself with no property or item between."""
        needs = {}
        for part in self._all_parts():
            same_value = [member for keyword in COMBINERS for member in part.get(keyword, ())]
            if "$ref" in part:
                same_value.append(self.definitions[part["$ref"]])
            needs[id(part)] = [[id(member)] for member in same_value]
        return len(finite_parts(needs)) < len(needs)

    def free_recursive_references(self) -> None:
        """Skip what stands beside a recursive reference, since llguidance cannot merge the two."""
        uses = {
            name: [[part["$ref"]] for part in parts(definition) if "$ref" in part]
            for name, definition in self.definitions.items()
        }
        recursive = uses.keys() - finite_parts(uses)
        cause = "it stands beside a recursive $ref"
        for part in self._all_parts():
            holders = [
                keyword
                for keyword in COMBINERS
                if any(member.get("$ref") in recursive for member in part.get(keyword, ()))
            ]
            if part.get("$ref") in recursive:
                holders = ["$ref"]
            if not holders:
                continue
            for keyword in [keyword for keyword in part if keyword != holders[0]]:
                self.skip(part, keyword, cause, "unsupported")
                del part[keyword]
            if len(part.get("allOf", ())) > 1:
                self.skip(part, "allOf", cause, "unsupported")
                part["allOf"] = [member for member in part["allOf"] if member.get("$ref") in recursive][:1]

    def _all_parts(self) -> list[Schema]:
        return [part for schema in (self.root, *self.definitions.values()) for part in parts(schema)]

    def _needs(self, schema: Schema) -> list[list[Schema]]:
        """A value that fits the schema is, or holds, a value that fits one schema from each list."""
        needs = [[member] for member in schema.get("allOf", ())]
        needs += [schema[keyword] for keyword in UNIONS if keyword in schema]
        if is_never(schema):
            needs.append([])
        if "$ref" in schema:
            needs.append([self.definitions[schema["$ref"]]])
        if schema.get("type") == ["object"]:
            listed = schema.get("properties", {})
            required = schema.get("required", ())
            needs += [[listed[name]] for name in required if name in listed]
            if "additionalProperties" in schema:
                unlisted = [schema["additionalProperties"], *schema.get("patternProperties", {}).values()]
                if any(name not in listed for name in required):
                    needs.append(unlisted)
                if schema.get("minProperties"):
                    needs.append([*listed.values(), *unlisted])
        if schema.get("type") == ["array"]:
            prefix = schema.get("prefixItems", [])
            least = schema.get("minItems", 0)
            needs += [[item] for item in prefix[:least]]
            if least > len(prefix) and "items" in schema:
                needs.append([schema["items"]])
        return needs
