"""Lets the engines of several models take turns, since each uses every core."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

GATE, ROOM = 0, 1  # bytes of the file


@dataclass(frozen=True)
class Turnstile:
    """Two locks on a file that the engines inherit; the kernel frees those of a process that dies.

    The next engine holds the gate while it waits for the room, so the one that leaves cannot come straight
    back in. Without a file there is nobody to wait for.
    """

    descriptors: tuple[int, ...] = ()

    @classmethod
    def create(cls) -> Self:
        with tempfile.TemporaryFile() as file:
            return cls((os.dup(file.fileno()),))

    @contextmanager
    def turn(self, on_wait: Callable[[bool], None] = lambda _: None) -> Iterator[None]:
        """If the turn is not free, `on_wait` gets True before the wait and False after it."""
        if not self.descriptors:
            yield
            return
        entered = self._try_lock(GATE) and self._try_lock(ROOM)
        if not entered:
            on_wait(True)
            self._lock(fcntl.LOCK_EX, GATE)
            self._lock(fcntl.LOCK_EX, ROOM)
            on_wait(False)
        self._lock(fcntl.LOCK_UN, GATE)
        try:
            yield
        finally:
            self._lock(fcntl.LOCK_UN, ROOM)

    def _try_lock(self, byte: int) -> bool:
        try:
            self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _lock(self, operation: int, byte: int) -> None:
        fcntl.lockf(self.descriptors[0], operation, 1, byte)
