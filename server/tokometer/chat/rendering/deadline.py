"""Ends a template's run when it takes too long. Some take time quadratic in the number of messages."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template

from ...workers import stop_if_abandoned

MAX_RENDER_SECONDS = 2.0  # of processor time, so that a busy machine refuses no more than an idle one
CHECK_SECONDS = 0.01  # reading the processor time is a system call
SANDBOX_STEPS = ("getattr", "getitem", "call")  # a template reads its input only through these


class Overdue(Exception):
    """A template has used up its time."""


class Deadline:
    def __init__(self) -> None:
        self._end = time.thread_time() + MAX_RENDER_SECONDS
        self.next_check = 0.0

    def check(self) -> None:
        stop_if_abandoned()
        if time.thread_time() > self._end:
            raise Overdue(f"it takes over {MAX_RENDER_SECONDS:g} s of processor time")
        self.next_check = time.monotonic() + CHECK_SECONDS


CURRENT_DEADLINE = ContextVar[Deadline | None]("deadline", default=None)


def watched(step: Callable[..., Any]) -> Callable[..., Any]:
    def watched_step(*arguments: Any, **options: Any) -> Any:
        deadline = CURRENT_DEADLINE.get()
        if deadline and time.monotonic() >= deadline.next_check:
            deadline.check()
        return step(*arguments, **options)

    return watched_step


@contextmanager
def deadline_for(template: str) -> Iterator[None]:
    """Within this, transformers' rendering of the template may raise Overdue or Abandoned."""
    # transformers offers no hook, but it caches each compiled template with a sandbox of its own.
    sandbox = _compile_jinja_template(template).environment
    for name in SANDBOX_STEPS:
        if name not in vars(sandbox):
            setattr(sandbox, name, watched(getattr(sandbox, name)))
    token = CURRENT_DEADLINE.set(Deadline())
    try:
        yield
    finally:
        CURRENT_DEADLINE.reset(token)
