"""The pieces of a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never steps back: a lexeme goes on while any lexeme can, and the shorter ones
are lost. So text and the tag that ends it must be one terminal, unless the tag is a token of its own.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any

from llguidance import regex_to_lark

from .grammar_check import GrammarError

MAX_GRAMMAR_BYTES = 4 << 20
ANY_TEXT = "/(?s:.*)/"
# Unbounded white space lets a small model pad for ever. oneOf is taken as anyOf, which llguidance can follow.
JSON_OPTIONS = (("whitespace_pattern", r"[ \n\t]{1,32}"), ("coerce_one_of", True))

AddedToken = Callable[[str], int | None]  # the token that stands for this whole tag, if there is one


def literal(text: str) -> str:
    return json.dumps(text)


def tag_of(text: str, added_token: AddedToken) -> str:
    """The tag's own token if it has one, or else its spelling."""
    token = added_token(text)
    return literal(text) if token is None else f"<[{token}]>"


def regex(pattern: str, ascii_classes: str = "") -> str:
    return f"/{regex_to_lark(pattern, ascii_classes)}/" if pattern else '""'


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def containing(terminal: str) -> str:
    return f"({ANY_TEXT} {terminal} {ANY_TEXT})"


def json_rule(schema: dict[str, Any], **options: bool) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": dict(JSON_OPTIONS) | options})


class Rules:
    """The rules and terminals of one grammar. It names them, and a body that comes again keeps its name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._bytes = 0

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", body)

    def new_name(self, stem: str = "rule") -> str:
        """For a rule that refers to itself. Pass it to `define` later."""
        self._count += 1
        return f"{stem}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._bytes += len(body)
        if self._bytes > MAX_GRAMMAR_BYTES:
            raise GrammarError(f"its grammar has over {MAX_GRAMMAR_BYTES} bytes")
        self._lines.append(f"{name}: {body}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _named(self, stem: str, body: str) -> str:
        if (stem, body) not in self._names:
            self._names[stem, body] = self.new_name(stem)
            self.define(self._names[stem, body], body)
        return self._names[stem, body]
