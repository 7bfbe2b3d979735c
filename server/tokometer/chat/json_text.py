"""Reads the JSON that models write, and writes it again without changing a value."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

MAX_DEPTH = 100  # well within the stack of whatever reads the value next
MAX_TOKENS = 1 << 17  # json.loads and json.dumps let no other thread run, so their work is bounded
TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    str: "string",
    list: "array",
    dict: "object",
}
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
TOKEN = re.compile(r"""\s*+("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[\w.+-]++|[{}\[\],:])""", re.DOTALL)
PYTHON_ESCAPE = re.compile(r'\\.|"', re.DOTALL)
# A backslash before a slash is an escape in JSON, and is itself in Python.
JSON_ESCAPES = {"\\'": "'", '"': '\\"', "\\x": "\\u00", "\\/": "\\\\/"}


class Numeral(float):
    """A number that keeps its spelling, since a float would round a long one."""

    def __init__(self, text: str) -> None:
        self.text = text


def type_of(value: Any) -> str:
    """JSON Schema's name for it."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return TYPE_NAMES[type(value)]


def finite_numeral(text: str) -> Numeral:
    number = Numeral(text)
    if not math.isfinite(number):
        raise ValueError("the number is too large")
    return number


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key may come again with the same value. With another, one of the two would be lost."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members and write_json(members[key]) != write_json(value):
            raise ValueError("a key has two values")
        members[key] = value
    return members


def tokens_of(text: str, on_token: Callable[[], None] = lambda: None) -> list[str]:
    text = text.rstrip()
    tokens: list[str] = []
    depth = 0
    at = 0
    while at < len(text):
        match = TOKEN.match(text, at)
        if not match:
            raise ValueError("the text is not JSON")
        token = match[1]
        if token in ("{", "["):
            depth += 1
        elif token in ("}", "]"):
            depth -= 1
        if depth > MAX_DEPTH:
            raise ValueError("the value is nested too deeply")
        if len(tokens) == MAX_TOKENS:
            raise ValueError("the value is too large")
        on_token()
        tokens.append(token)
        at = match.end()
    return tokens


def repair(tokens: list[str]) -> list[str]:
    """Turn Python's strings and words into JSON's, and drop trailing commas."""
    repaired: list[str] = []
    for token in tokens:
        if token.startswith("'"):
            inside = PYTHON_ESCAPE.sub(lambda found: JSON_ESCAPES.get(found[0], found[0]), token[1:-1])
            token = f'"{inside}"'
        elif token in ("}", "]") and repaired[-1:] == [","]:
            repaired.pop()
        repaired.append(PYTHON_WORDS.get(token, token))
    return repaired


def read_json(text: str, on_token: Callable[[], None] = lambda: None) -> tuple[Any, bool]:
    """The value, and whether the text needed repair. Raises a ValueError if the value would be a guess."""
    tokens = tokens_of(text, on_token)
    repaired = repair(tokens)
    value = json.loads(
        " ".join(repaired),
        strict=False,  # models write line breaks in strings as they are
        object_pairs_hook=unique_keys,
        parse_float=finite_numeral,
        parse_constant=finite_numeral,
    )
    return value, repaired != tokens


def write_json(value: Any) -> str:
    """JSON spaced as chat templates write it."""
    if isinstance(value, dict):
        members = [f"{write_json(key)}: {write_json(item)}" for key, item in value.items()]
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join([write_json(item) for item in value]) + "]"
    if isinstance(value, str):
        text = json.dumps(value, ensure_ascii=False)
        return text.encode(errors="backslashreplace").decode()  # escapes half a surrogate pair again
    return value.text if isinstance(value, Numeral) else json.dumps(value)
