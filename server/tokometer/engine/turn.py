"""An engine's side of the turns that it takes with other models' engines. The front hands them out."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .messages import Yielded


class Turn:
    """The time that the engine may still step for. Each `grant` is answered with exactly one `Yielded`."""

    def __init__(self, send: Callable[[Yielded], None]) -> None:
        self._send = send
        self._seconds: float | None = None

    @property
    def held(self) -> bool:
        return self._seconds is not None

    def grant(self, seconds: float) -> None:
        self._seconds = seconds

    def give_back(self) -> None:
        """Does nothing if the turn is already over, since a recall may cross a `Yielded`."""
        if self.held:
            self._seconds = None
            self._send(Yielded())

    def rest(self) -> None:
        """The engine has no work. It keeps only a turn that nobody waits for, which has no end."""
        if self._seconds != math.inf:
            self.give_back()

    @contextmanager
    def spending(self) -> Iterator[None]:
        assert self._seconds is not None
        started = time.monotonic()
        yield
        self._seconds -= time.monotonic() - started
        if self._seconds <= 0:
            self.give_back()
