"""Reads the Lark grammar of a custom tool into trees. The grammar must be known to compile."""

import json
import re
from dataclasses import dataclass, field
from typing import Literal

from .patterns import Untranslatable, unanchored

WORD = re.compile(
    r"""(?P<space>[ \t\r]+|(?:\#|//)[^\n]*)
    |"(?:\\.|[^"\\])*"i?
    |/(?:\\.|[^/\\])+/[imslux]*
    |->|\.\.|\d+
    |%?[A-Za-z_](?:\w|-(?!>))*
    |.""",
    re.VERBOSE | re.DOTALL,
)
NAME = re.compile(r"[A-Za-z_][\w-]*")
HEX_ESCAPE = re.compile(r"\\(?:x(\w\w)|.)")
SYNTAX_CHARACTER = re.compile(r"[\\.+*?()|\[\]{}^$#&~-]")
END_OF_LINE = "\n"

INT = "[0-9]+"
DECIMAL = rf"(?:{INT}\.[0-9]*|\.{INT})"
EXPONENT = f"[eE][+-]?{INT}"
FLOAT = f"(?:{INT}{EXPONENT}|{DECIMAL}(?:{EXPONENT})?)"
# The terminals that `%import common` offers.
COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": INT,
    "SIGNED_INT": f"[+-]?{INT}",
    "DECIMAL": DECIMAL,
    "_EXP": EXPONENT,
    "FLOAT": FLOAT,
    "SIGNED_FLOAT": f"[+-]?{FLOAT}",
    "NUMBER": f"{FLOAT}|{INT}",
    "SIGNED_NUMBER": f"[+-]?(?:{FLOAT}|{INT})",
    "ESCAPED_STRING": r'"(?:\\.|[^"\\])*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[\t ]+",
    "WS": r"[\t\n\f\r ]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}


@dataclass(frozen=True, eq=False)
class Node:
    kind: Literal["literal", "regex", "name", "sequence", "choice", "repeat"]
    text: str = ""  # of a repeat: its quantifier
    children: tuple["Node", ...] = ()


@dataclass
class LarkGrammar:
    definitions: dict[str, Node] = field(default_factory=dict)  # rules and terminals
    ignored: list[Node] = field(default_factory=list)


def escape(text: str) -> str:
    """For the regular expressions of Rust, which llguidance reads."""
    return SYNTAX_CHARACTER.sub(r"\\\g<0>", text)


def string_value(word: str) -> str:
    quoted = HEX_ESCAPE.sub(
        lambda found: rf"\u00{found[1]}" if found[1] else found[0], word.removesuffix("i")
    )
    return str(json.loads(quoted))


class LarkReader:
    """`read` raises Untranslatable at what goes beyond plain Lark, such as %json or a special token."""

    def __init__(self, definition: str) -> None:
        words: list[str] = []
        for found in WORD.finditer(definition):
            while found[0] == "|" and words and words[-1] == END_OF_LINE:  # the rule goes on
                words.pop()
            if not found["space"]:
                words.append(found[0])
        self._words = [END_OF_LINE, *reversed(words)]  # the next word is last
        self._grammar = LarkGrammar()

    def read(self) -> LarkGrammar:
        while self._words:
            if not self._accept(END_OF_LINE):
                self._statement()
        return self._grammar

    def _accept(self, *options: str) -> str:
        return self._words.pop() if self._words[-1] in options else ""

    def _expect(self, word: str) -> None:
        if not self._accept(word):
            raise self._unexpected()

    def _unexpected(self) -> Untranslatable:
        return Untranslatable(f"it uses {self._words[-1]!r}, which is not plain Lark")

    def _name(self) -> str:
        if not NAME.fullmatch(self._words[-1]):
            raise self._unexpected()
        return self._words.pop()

    def _number(self) -> str:
        return self._words.pop() if self._words[-1].isdecimal() else ""

    def _statement(self) -> None:
        if self._accept("%import"):
            self._import()
        elif self._accept("%ignore"):
            self._grammar.ignored.append(self._choice())
        else:
            self._accept("!")  # these two shape only Lark's parse tree
            self._accept("?")
            name = self._name()
            self._expect(":")
            self._grammar.definitions[name] = self._choice()
        self._expect(END_OF_LINE)

    def _import(self) -> None:
        self._expect("common")
        if self._accept("("):
            names = [self._name()]
            while self._accept(","):
                names.append(self._name())
            self._expect(")")
            aliases = {name: name for name in names}
        else:
            self._expect(".")
            name = self._name()
            aliases = {self._name() if self._accept("->") else name: name}
        for alias, name in aliases.items():
            if name not in COMMON:
                raise Untranslatable(f"it imports {name}")
            self._grammar.definitions[alias] = Node("regex", f"(?:{COMMON[name]})")

    def _choice(self) -> Node:
        options = [self._sequence()]
        while self._accept("|"):
            options.append(self._sequence())
        return options[0] if len(options) == 1 else Node("choice", children=tuple(options))

    def _sequence(self) -> Node:
        items = []
        while self._words[-1] not in ("|", ")", "]", "->", END_OF_LINE):
            items.append(self._repeat())
        if self._accept("->"):
            self._name()
        return items[0] if len(items) == 1 else Node("sequence", children=tuple(items))

    def _repeat(self) -> Node:
        item = self._atom()
        if quantifier := self._accept("?", "*", "+"):
            return Node("repeat", quantifier, (item,))
        if self._accept("~"):
            least = self._number()
            most = self._number() if self._accept("..") else least
            if not least:
                raise Untranslatable("it negates a terminal")
        elif self._accept("{"):
            least = self._number()
            most = self._number() if self._accept(",") else least
            self._expect("}")
        else:
            return item
        return Node("repeat", f"{{{int(least or 0)},{most}}}", (item,))

    def _atom(self) -> Node:
        if bracket := self._accept("(", "["):
            inner = self._choice()
            self._expect(")" if bracket == "(" else "]")
            return inner if bracket == "(" else Node("repeat", "?", (inner,))
        if self._words[-1].startswith('"'):
            return self._string()
        if self._words[-1].startswith("/"):
            pattern, _, flags = self._words.pop()[1:].rpartition("/")
            return Node("regex", f"(?{flags}:{unanchored(pattern, search=False)})")
        return Node("name", self._name())

    def _string(self) -> Node:
        word = self._words.pop()
        text = string_value(word)
        if self._accept(".."):
            return Node("regex", f"[{escape(text)}-{escape(string_value(self._words.pop()))}]")
        return Node("regex", f"(?i:{escape(text)})") if word.endswith("i") else Node("literal", text)
