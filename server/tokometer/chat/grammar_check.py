"""Checks that a grammar compiles, before the engine is given it.

A long chain of `$ref`s overflows llguidance's stack, and thousands of properties take it minutes. So a
large grammar is compiled in a child process, which runs this module and may crash or be killed.
"""

import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher

HARMLESS_BYTES = 4 << 10  # a grammar this short can neither overflow the stack nor take long
CPU_SECONDS = 1
STACK_BYTES = 2 << 20  # a quarter of the engine's, so that what passes here is safe there


def compile_here(grammar: str) -> str:
    """The first line of llguidance's error, or an empty string."""
    failed, notes = LLMatcher.validate_grammar_with_warnings(grammar)
    return notes[0].splitlines()[0] if failed else ""


def compile_error(grammar: str) -> str:
    """Why the grammar cannot be enforced, or an empty string if it can."""
    if len(grammar) <= HARMLESS_BYTES:
        return compile_here(grammar)
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=grammar.encode(), capture_output=True
    )
    if child.returncode == -signal.SIGPROF:
        return f"it takes over {CPU_SECONDS} s to compile"
    if child.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return "it is too deep to compile"
    child.check_returncode()
    return child.stdout.decode()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # processor time, so a busy machine refuses no more
    with ThreadPoolExecutor(1) as thread:
        reason = thread.submit(compile_here, sys.stdin.buffer.read().decode()).result()
    sys.stdout.buffer.write(reason.encode())
