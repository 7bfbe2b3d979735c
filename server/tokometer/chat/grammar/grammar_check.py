"""Asks llguidance about grammars, before the engine is given one.

A long chain of `$ref`s overflows llguidance's stack, and thousands of properties take it minutes. So large
questions are answered in a child process, which runs this module and may crash or be killed.
"""

import json
import re
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

HARMLESS_BYTES = 4 << 10  # a grammar this short can neither overflow the stack nor take long
CPU_SECONDS = 1
STACK_BYTES = 2 << 20  # a quarter of the engine's, so that what passes here is safe there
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


def compile_here(lark: str) -> str:
    failed, notes = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    return cause_in(notes[0]) if failed else ""


def grammar_errors(grammars: list[str]) -> list[str]:
    return [compile_here(lark) for lark in grammars]


def rule_errors(bodies: list[str]) -> list[str]:
    """Compiles the rules together, and halves only a group that fails."""
    names = [f"rule{number}" for number in range(len(bodies))]
    rules = [f"{name}: {body}" for name, body in zip(names, bodies, strict=True)]
    error = compile_here("\n".join([f"start: {' '.join(names)}", *rules]))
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
CHECKS: tuple[Check, ...] = (grammar_errors, rule_errors, emptiness)


def run_check(check: Check, questions: list[str]) -> list[str]:
    """An answer for each question. Raises a GrammarError if they are too much for llguidance."""
    if sum(map(len, questions)) <= HARMLESS_BYTES:
        return check(questions)
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(CHECKS.index(check))],
        input=json.dumps(questions).encode(),
        capture_output=True,
    )
    if child.returncode == -signal.SIGPROF:
        raise GrammarError(f"it takes over {CPU_SECONDS} s to compile")
    if child.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        raise GrammarError("it is too deep to compile")
    child.check_returncode()
    answers: list[str] = json.loads(child.stdout)
    return answers


def compile_error(lark: str) -> str:
    """Why the grammar does not compile, or an empty string if it does."""
    return run_check(grammar_errors, [lark])[0]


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
        answers = run_check(self._check, questions) if questions else []
        self._answers.update(zip(questions, answers, strict=True))
        return bool(questions)


class Probes:
    """What the writers of one grammar need to know of llguidance."""

    def __init__(self) -> None:
        self.errors = Questions(rule_errors)  # why does this rule not compile?
        self.empty = Questions(emptiness)  # does no text match this terminal?


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # processor time, so a busy machine refuses no more
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(CHECKS[int(sys.argv[1])], json.load(sys.stdin)).result()
    json.dump(result, sys.stdout)
