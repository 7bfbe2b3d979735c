"""Resolves the `$ref`s of a JSON schema, within that schema. Nothing is ever fetched."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urljoin

ROOT = "#"
SEGMENT_CHARACTERS = 64  # the most of a name that a path repeats
MAX_ID_CHARACTERS = 2048
DATA_KEYWORDS = ("const", "default", "enum", "examples")  # their values are no schemas
NAME_MAPS = ("$defs", "definitions", "properties", "patternProperties")  # their keys are no keywords


def child_path(path: str, key: str | int) -> str:
    """A path is a JSON pointer, for people to read."""
    return f"{path}/{str(key)[:SEGMENT_CHARACTERS].replace('~', '~0').replace('/', '~1')}"


@dataclass(frozen=True)
class Target:
    schema: Any
    path: str


class References:
    """Follows pointers, anchors and `$id`s from any part of one schema."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._named = {("", ""): Target(root, ROOT)}  # by URI and anchor
        self._bases: dict[int, str] = {}  # by the id() of a schema that has a $ref
        self._index(root, ROOT, "")

    def resolve(self, holder: dict[str, Any]) -> Target | None:
        """What the `$ref` of this part points to, or None if that is not in the schema."""
        address, _, fragment = holder["$ref"].partition("#")
        uri = join(self._bases.get(id(holder), ""), address)
        fragment = unquote(fragment)
        if not fragment.startswith("/"):
            return self._named.get((uri, fragment))
        target = self._named.get((uri, ""))
        for segment in fragment.split("/")[1:]:
            if target is None:
                break
            target = step(target, segment.replace("~1", "/").replace("~0", "~"))
        return target

    def _index(self, schema: Any, path: str, base: str) -> None:
        if isinstance(schema, list):
            for number, item in enumerate(schema):
                self._index(item, child_path(path, number), base)
        if not isinstance(schema, dict):
            return
        identifier = schema.get("$id", schema.get("id"))
        if isinstance(identifier, str):
            address, _, anchor = identifier.partition("#")
            base = join(base, address)
            self._named.setdefault((base, anchor), Target(schema, path))
        if isinstance(schema.get("$anchor"), str):
            self._named.setdefault((base, schema["$anchor"]), Target(schema, path))
        if "$ref" in schema:
            self._bases[id(schema)] = base
        for keyword, value in schema.items():
            if keyword in NAME_MAPS and isinstance(value, dict):
                for name, member in value.items():
                    self._index(member, child_path(child_path(path, keyword), name), base)
            elif keyword not in DATA_KEYWORDS:
                self._index(value, child_path(path, keyword), base)


def join(base: str, address: str) -> str:
    if not address:
        return base
    try:
        return urljoin(base, address)[:MAX_ID_CHARACTERS]
    except ValueError:  # no URL, but it may still be used as a name
        return address[:MAX_ID_CHARACTERS]


def step(target: Target, key: str) -> Target | None:
    holder = target.schema
    path = child_path(target.path, key)
    if isinstance(holder, dict) and key in holder:
        return Target(holder[key], path)
    is_index = key.isdecimal() and len(key) <= SEGMENT_CHARACTERS
    if isinstance(holder, list) and is_index and int(key) < len(holder):
        return Target(holder[int(key)], path)
    return None
