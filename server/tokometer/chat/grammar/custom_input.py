"""Holds the input of a custom tool to the tool's grammar, as raw text or inside a JSON string.

A grammar without recursion becomes one pattern, which llguidance can escape for JSON. Rewritten lexeme by
lexeme it would fail: the greedy lexer takes the backslash of a line's end as part of the line.
"""

import json
import re
from collections.abc import Iterator

from ...generation import InputGrammar
from .grammar_check import GrammarError, Probes, compile_error
from .lark import ANY_TEXT, Rules, containing, either, json_rule, literal, regex
from .lark_reader import LarkGrammar, LarkReader, Node, escape
from .patterns import Untranslatable, unanchored
from .raw_values import RawStrings
from .recursion import finite_parts

MAX_PATTERN_BYTES = 128 << 10
NEEDS_ESCAPE = r'/["\\\x00-\x1f]/'
START = "start"
ESCAPE = re.compile(r"\\.", re.DOTALL)
# In a grammar these classes are Unicode's, and in a JSON schema they would be ASCII's.
WORD_CHARACTERS = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}"
UNICODE_CLASSES = {
    r"\d": r"\p{Nd}",
    r"\D": r"\P{Nd}",
    r"\w": f"[{WORD_CHARACTERS}]",
    r"\W": f"[^{WORD_CHARACTERS}]",
}


def check_input_grammar(grammar: InputGrammar) -> None:
    """Raises a GrammarError if the grammar does not compile."""
    lark = grammar.definition if grammar.syntax == "lark" else f"{START}: {regex(grammar.definition)}"
    if error := compile_error(lark):
        raise GrammarError(error)


def nodes_in(node: Node) -> Iterator[Node]:
    waiting = [node]
    while waiting:
        node = waiting.pop()
        yield node
        waiting.extend(node.children)


def is_rule(name: str) -> bool:
    return name.lstrip("_")[:1].islower()


class InputWriter:
    """Writes the expression for one tool's input, with its quotes or with the tag that closes it.

    It raises Untranslatable for a grammar that cannot be rewritten, and a GrammarError if no text fits.
    """

    def __init__(self, grammar: InputGrammar, rules: Rules, probes: Probes, raw: RawStrings | None) -> None:
        """Without `raw`, the input is a JSON string."""
        if grammar.syntax == "lark":
            self._grammar = LarkReader(grammar.definition).read()
        else:
            self._grammar = LarkGrammar({START: Node("regex", unanchored(grammar.definition, search=False))})
        self._rules = rules
        self._probes = probes
        self._raw = raw
        self._patterns: dict[str, str] = {}
        self._pattern_bytes = 0
        self._rule_names: dict[str, str] = {}
        self._finite = finite_parts(self._needs(every_option=False))
        ignored = "|".join(self._pattern(node, "") for node in self._grammar.ignored)
        self._gap = f"(?:{ignored})*" if ignored else ""  # what may stand between two lexemes

    def write(self) -> str:
        start = self._grammar.definitions[START]
        if start not in self._finite:
            raise GrammarError("no text matches it, since its rules never end")
        if start in finite_parts(self._needs(every_option=True)):
            return self._as_pattern(self._pattern(start, self._gap))
        expression = self._expression(Node("name", START))
        return self._raw.around_rule(expression) if self._raw else rf'"\"" {expression} "\""'

    def _needs(self, every_option: bool) -> dict[Node, list[list[Node]]]:
        """With `every_option` a node is finite only if it leads to no recursion at all."""
        definitions = self._grammar.definitions
        needs: dict[Node, list[list[Node]]] = {}
        for node in (node for definition in definitions.values() for node in nodes_in(definition)):
            if node.kind == "name":
                needs[node] = [[definitions[node.text]] if node.text in definitions else []]
            elif node.kind == "choice" and not every_option:
                needs[node] = [list(node.children)]
            elif node.kind == "repeat" and not every_option and node.text.startswith(("?", "*", "{0,")):
                needs[node] = []
            else:
                needs[node] = [[child] for child in node.children]
        return needs

    def _as_pattern(self, pattern: str) -> str:
        if self._probes.empty.ask(regex(pattern)):
            raise GrammarError("no text matches it")
        if not self._raw:
            pattern = ESCAPE.sub(lambda found: UNICODE_CLASSES.get(found[0], found[0]), pattern)
            body = json_rule({"type": "string", "pattern": f"^(?:{pattern})$"})
        else:
            body = regex(pattern)
        if error := self._probes.errors.ask(body):
            raise Untranslatable(error)
        return self._raw.around_terminal(body) if self._raw else self._rules.rule(body)

    def _pattern(self, node: Node, gap: str) -> str:
        """`gap` follows each lexeme."""
        match node.kind:
            case "literal":
                pattern = escape(node.text) + gap
            case "regex":
                pattern = node.text + gap
            case "name":
                pattern = self._named_pattern(node.text) + ("" if is_rule(node.text) else gap)
            case "sequence":
                pattern = "".join(self._pattern(child, gap) for child in node.children)
            case "choice":
                pattern = f"(?:{'|'.join(self._pattern(child, gap) for child in node.children)})"
            case "repeat":
                pattern = f"(?:{self._pattern(node.children[0], gap)}){node.text}"
        if not node.children:
            self._pattern_bytes += len(pattern)  # each use of a name repeats its pattern
        if self._pattern_bytes > MAX_PATTERN_BYTES:
            raise Untranslatable("it is too large as one pattern")
        return pattern

    def _named_pattern(self, name: str) -> str:
        if name not in self._patterns:
            gap = self._gap if is_rule(name) else ""
            self._patterns[name] = self._pattern(self._grammar.definitions[name], gap)
        return self._patterns[name]

    def _expression(self, node: Node) -> str:
        match node.kind:
            case "name" if is_rule(node.text):
                return self._rule(node.text)
            case "sequence":
                return " ".join(map(self._expression, node.children)) or '""'
            case "choice":
                return either(self._expression(child) for child in node.children if child in self._finite)
            case "repeat" if node.children[0] not in self._finite:
                return '""'
            case "repeat":
                return f"({self._expression(node.children[0])}){node.text}"
        return self._lexeme(node)

    def _rule(self, name: str) -> str:
        if name not in self._rule_names:
            self._rule_names[name] = self._rules.new_name()
            self._rules.define(self._rule_names[name], self._expression(self._grammar.definitions[name]))
        return self._rule_names[name]

    def _lexeme(self, node: Node) -> str:
        hazard = containing(self._raw.hazard if self._raw else NEEDS_ESCAPE)
        if node.kind == "name":
            node = self._grammar.definitions[node.text]
        if node.kind == "literal":
            lexeme = literal(node.text if self._raw else json.dumps(node.text, ensure_ascii=False)[1:-1])
        else:
            lexeme = regex(self._pattern(node, ""))
            self._check_harmless(lexeme, hazard)
        if not self._gap:
            return lexeme
        gap = self._rules.terminal(f"{regex(self._gap)} & {ANY_TEXT} & ~{hazard}")
        return f"{lexeme} {gap}"

    def _check_harmless(self, lexeme: str, hazard: str) -> None:
        question = f"{lexeme} & {hazard}"
        # An open question is answered with "not empty", so the writing must go on to ask the others.
        if not self._probes.empty.ask(question) and self._probes.empty.is_settled(question):
            raise Untranslatable("it is recursive, and a terminal may hold what ends or escapes the input")
