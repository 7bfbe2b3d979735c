"""Runs a long function a slice of time at a time."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from ..workers import Abandoned

T = TypeVar("T")
OVERRUN_SECONDS = 0.2


class Sliced(Generic[T]):
    """Calls `work` on a thread, with a `pause` that it must call often. That blocks between slices.

    So the work goes on only during `advance`, unless it goes without a pause for longer than OVERRUN_SECONDS.
    Then `advance` returns all the same, and the work stops at its next pause. Abandoned work may
    likewise take a while to stop, so give its `thread` to the next as `after`, and they never run together.
    """

    def __init__(
        self, work: Callable[[Callable[[], None]], T], after: threading.Thread | None = None
    ) -> None:
        self.result = Future[T]()
        self._changed = threading.Condition()
        self._deadline = 0.0
        self._resting = False
        self._abandoned = False
        self.thread = threading.Thread(target=self._run, args=[work, after], daemon=True)
        self.thread.start()

    def advance(self, seconds: float) -> None:
        with self._changed:
            self._deadline = time.monotonic() + seconds
            self._resting = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._resting or self.result.done(), seconds + OVERRUN_SECONDS)

    def abandon(self) -> None:
        with self._changed:
            self._abandoned = True
            self._deadline = 0.0
            self._changed.notify_all()

    def _pause(self) -> None:
        if time.monotonic() < self._deadline:
            return
        with self._changed:
            while time.monotonic() >= self._deadline:
                if self._abandoned:
                    raise Abandoned
                self._resting = True
                self._changed.notify_all()
                self._changed.wait()

    def _run(self, work: Callable[[Callable[[], None]], T], after: threading.Thread | None) -> None:
        if after:
            after.join()
        try:
            self._pause()
            self.result.set_result(work(self._pause))
        except Abandoned:
            return
        except Exception as error:
            self.result.set_exception(error)
        with self._changed:
            self._changed.notify_all()
