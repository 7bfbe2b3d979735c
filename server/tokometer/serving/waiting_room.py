"""Holds one model's waiting requests to --max-queue."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tokometer_exporter.ledger import Ledger

from ..errors import RequestError
from .base_job import BaseJob


class WaitingRoom:
    """Counts the requests that wait for a model's tokenizer or grammars, and its jobs that wait for a step.

    Once it is full, only an API key that holds less than its equal share gets in. So no key can lock the
    others out, and fewer than twice `limit` wait.
    """

    def __init__(self, model: str, limit: int, ledger: Ledger) -> None:
        self.jobs: dict[BaseJob[Any], str | None] = {}  # all that have not ended, each with its key
        self._model = model
        self._limit = limit
        self._ledger = ledger
        self._preparing = Counter[str | None]()  # by key

    @contextmanager
    def place(self, key: str | None, keys: int) -> Iterator[None]:
        """A place for a request that has no job yet, of one of this many keys. Raises a 429."""
        waiting = self._preparing + Counter(owner for job, owner in self.jobs.items() if job.waiting)
        if waiting.total() >= self._limit and waiting[key] >= self._limit / keys:
            message = f"The queue is full at {self._limit} requests (--max-queue)"
            raise RequestError(message, None, "queue_full", 429)
        self._count(key, 1)
        try:
            yield
        finally:
            self._count(key, -1)

    def remove(self, job: BaseJob[Any]) -> None:
        del self.jobs[job]

    def _count(self, key: str | None, change: int) -> None:
        self._preparing[key] += change
        self._ledger.publish_preparing(self._model, self._preparing.total())
