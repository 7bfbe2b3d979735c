"""Asks llguidance about grammars, before the engine is given one.

A long chain of `$ref`s overflows llguidance's stack, and a short pattern can take it minutes. So the server
asks only in a process that may crash or be killed.
"""

import re
from collections.abc import Callable

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

MAX_QUESTION_BYTES = 16 << 20
CAUSE_CHARACTERS = 600
SOURCE_LINE = re.compile(r" *\d+ \| ")
JSON_PREAMBLE = re.compile(r"at \d+\(\d+\): failed to compile JSON schema: ")
EMPTY = "no text matches it"


class GrammarError(Exception):
    """A schema or a grammar cannot be followed. The message says why."""


class ByteTokenizer:
    """One token for each byte, and an end token."""

    bos_token_id = None
    eos_token_id = 256
    special_token_ids = (eos_token_id,)
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def cause_in(error: str) -> str:
    """llguidance's message on one line, without its listing of the grammar."""
    lines = []
    for line in JSON_PREAMBLE.sub("", error).splitlines():
        if SOURCE_LINE.match(line):
            break
        if line.strip(" ^"):
            lines.append(line.strip()[: CAUSE_CHARACTERS // 2])
    return " ".join(lines)[:CAUSE_CHARACTERS]


def compile_error(lark: str) -> str:
    """Why the grammar does not compile, or an empty string if it does."""
    failed, notes = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    return cause_in(notes[0]) if failed else ""


def rule_errors(bodies: list[str]) -> list[str]:
    """Compiles the rules together, and halves only a group that fails."""
    names = [f"rule{number}" for number in range(len(bodies))]
    rules = [f"{name}: {body}" for name, body in zip(names, bodies, strict=True)]
    error = compile_error("\n".join([f"start: {' '.join(names)}", *rules]))
    if not error or len(bodies) == 1:
        return [error] * len(bodies)
    half = len(bodies) // 2
    return rule_errors(bodies[:half]) + rule_errors(bodies[half:])


def emptiness(terminals: list[str]) -> list[str]:
    """EMPTY for each terminal that no text matches. llguidance compiles those without complaint."""
    tokenizer = LLTokenizer(TokenizerWrapper(ByteTokenizer()), slices=[])
    answers = []
    for terminal in terminals:
        matcher = LLMatcher(tokenizer, f'start: TEXT | "?"\nTEXT: "!" ({terminal})', log_level=0)
        compiled = not matcher.is_error()
        can_start = matcher.consume_token(ord("!")) and any(matcher.compute_bitmask())
        gave_up = "TooComplex" in matcher.stop_reason()
        answers.append(EMPTY if compiled and not gave_up and (matcher.is_error() or not can_start) else "")
    return answers


Check = Callable[[list[str]], list[str]]


class Questions:
    """Gathers questions for one check, so that they are put to llguidance together.

    `ask` gives the empty answer to a question that is still open. So write a grammar, call `settle`,
    and write it again if that returns true.
    """

    def __init__(self, check: Check) -> None:
        self._check = check
        self._answers: dict[str, str] = {}
        self._open: dict[str, None] = {}
        self._bytes = 0  # of all that was asked

    def ask(self, question: str) -> str:
        if question not in self._answers:
            self._open[question] = None
        self._bytes += len(question)
        if self._bytes > MAX_QUESTION_BYTES:
            raise GrammarError("it repeats too much of itself to compile")
        return self._answers.get(question, "")

    def is_settled(self, question: str) -> bool:
        return question in self._answers

    def settle(self) -> bool:
        """Answer the open questions, and say whether there were any."""
        questions = list(self._open)
        self._open.clear()
        answers = self._check(questions) if questions else []
        self._answers.update(zip(questions, answers, strict=True))
        return bool(questions)


class Probes:
    """What the writers of one grammar need to know of llguidance."""

    def __init__(self) -> None:
        self.errors = Questions(rule_errors)  # why does this rule not compile?
        self.empty = Questions(emptiness)  # does no text match this terminal?
