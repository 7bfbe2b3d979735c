"""Spells schemas out for the templates that write their own notation, and know no references or null."""

import json
from typing import Any

from ..schema_refs import References

Json = dict[str, Any]
MAX_INLINED_CHARACTERS = 256 << 10  # in all of a request's tools, since references can multiply a schema
MAX_INLINED_DEPTH = 32
COMBINERS = ("anyOf", "oneOf", "allOf")
TYPES = ("object", "array", "string", "number", "integer", "boolean")


def is_null(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "null"


def without(schema: Json, keyword: str) -> Json:
    return {key: value for key, value in schema.items() if key != keyword}


def merged(inner: Json, outer: Json) -> Json:
    """What stands beside a reference or a union wins, but the properties of both are kept."""
    schema = inner | outer
    if all(isinstance(each.get("properties"), dict) for each in (inner, outer)):
        schema["properties"] = inner["properties"] | outer["properties"]
    if all(isinstance(each.get("required"), list) for each in (inner, outer)):
        schema["required"] = inner["required"] + outer["required"]
    return schema


def folded(schema: Json) -> Json:
    """A choice of X or null becomes X with `nullable`, and a combination of X alone becomes X."""
    for keyword in COMBINERS:
        if isinstance(branches := schema.get(keyword), list):
            others = [branch for branch in branches if not is_null(branch)]
            if len(others) == 1 and isinstance(others[0], dict):
                nullable = {"nullable": True} if len(branches) > 1 else {}
                schema = merged(others[0], without(schema, keyword)) | nullable
    if isinstance(kinds := schema.get("type"), list):
        others = [kind for kind in kinds if kind != "null"]
        if len(others) == 1:
            schema = schema | {"type": others[0]} | ({"nullable": True} if len(kinds) > 1 else {})
    if schema.get("nullable") and isinstance(schema.get("enum"), list):
        schema = schema | {"enum": [value for value in schema["enum"] if value is not None]}
    return schema


class SchemaInliner:
    """Inlines the references of one request's tools, and folds their nullable forms.

    A reference that leads back into itself, or passes a limit, shows only its target's type.
    """

    def __init__(self) -> None:
        self._characters_left = MAX_INLINED_CHARACTERS

    def spelled_out(self, root: Json) -> Any:
        return self._schema(root, References(root), ())

    def _schema(self, schema: Any, references: References, around: tuple[int, ...]) -> Any:
        """`around` holds the id() of each schema that this one is shown in."""
        if not isinstance(schema, dict):
            return schema
        around = (*around, id(schema))
        shown = dict(schema)
        if isinstance(properties := schema.get("properties"), dict):
            shown["properties"] = {
                name: self._schema(each, references, around) for name, each in properties.items()
            }
        if "items" in schema:
            shown["items"] = self._schema(schema["items"], references, around)
        for keyword in COMBINERS:
            if isinstance(schema.get(keyword), list):
                shown[keyword] = [self._schema(each, references, around) for each in schema[keyword]]
        target = references.resolve(schema) if isinstance(schema.get("$ref"), str) else None
        if target and isinstance(target.schema, dict):
            shown = merged(self._target(target.schema, references, around), without(shown, "$ref"))
        return folded(shown)

    def _target(self, schema: Json, references: References, around: tuple[int, ...]) -> Any:
        if id(schema) not in around and len(around) < MAX_INLINED_DEPTH and self._characters_left > 0:
            self._characters_left -= len(json.dumps(schema))
            if self._characters_left >= 0:
                return self._schema(schema, references, around)
        kind = schema.get("type")
        return {"type": kind} if kind in TYPES else {}
