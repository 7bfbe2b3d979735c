"""The sink that keeps a server's history."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ..ledger import Ledger, Objectives
from ..records import Done, Refusal
from .backlog import Backlog
from .database import Unfit, reading
from .keeper import Keeper
from .retention import Retention
from .sampler import ReadSummaries, Sampler

log = logging.getLogger("tokometer.history")

T = TypeVar("T")

WRITE_SECONDS = 0.5  # between writes, so that a crash loses less than a second
LONGEST_RETRY_SECONDS = 15.0  # each try prepares all that waits, which takes CPU from the engine
CLOSE_SECONDS = 2.0  # for the last write; a disk that hangs must not hold up the exit
READERS = 2  # so that a long report does not hold up a lookup


class History:
    """A ledger's sink, which keeps its requests, counters and setups in a SQLite file.

    Give it to the `Ledger`, run `follow` beside that, and `close` it at the end. The file is touched only by
    threads of its own, so no state of the disk delays or fails the caller. While the file cannot be written,
    `up` is false and a bounded backlog waits. Several servers on one machine may share a file.
    """

    def __init__(
        self, path: Path, retention: Retention | None = None, objectives: Objectives | None = None
    ) -> None:
        self.path = path
        self.retention = retention or Retention()
        self.dropped_requests = 0
        self._keeper = Keeper(path, self.retention, objectives or Objectives())
        self._backlog = Backlog()
        self._lock = threading.Lock()  # for the backlog; nobody holds it over a system call
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._damage: Unfit | None = None  # that a reader has met
        self._sampler: Sampler | None = None
        self._readers = ThreadPoolExecutor(READERS, "history-read")
        self._writer = threading.Thread(target=self._keep_writing, name="history-write", daemon=True)
        self._writer.start()

    @property
    def up(self) -> bool:
        return self._keeper.fault is None

    @property
    def fault(self) -> str | None:
        """Why the file cannot be written."""
        return self._keeper.fault

    def __call__(self, request: Done | Refusal, /) -> None:
        with self._lock:
            self.dropped_requests += self._backlog.add(request)

    async def follow(self, ledger: Ledger, read_summaries: ReadSummaries | None = None) -> None:
        """Sample the ledger at each full second, until cancelled. With replicas, give their summaries."""
        await self.sample(Sampler(ledger, read_summaries or ledger.summaries))

    async def sample(self, sampler: Sampler) -> None:
        """The same, with a sampler of the caller's."""
        self._sampler = sampler
        while not self._closing.is_set():
            self._hand_over(self._sampler.take(time.time()))
            await asyncio.sleep(1 - time.time() % 1)

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        """What `query` finds in one snapshot of the file. Raises HistoryError."""
        return await asyncio.get_running_loop().run_in_executor(self._readers, self._read, query)

    def close(self) -> None:
        """Write what is left. Call it on the ledger's thread."""
        if self._sampler:
            self._hand_over(self._sampler.take(time.time(), last=True))
        self._closing.set()
        self._wake.set()
        self._writer.join(CLOSE_SECONDS)
        self._readers.shutdown(wait=False)

    def _read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with reading(self.path) as connection:
                return query(connection)
        except Unfit as error:
            self._damage = error
            raise

    def _hand_over(self, backlog: Backlog) -> None:
        if backlog:
            with self._lock:
                self.dropped_requests += self._backlog.extend(backlog)
            self._wake.set()

    def _keep_writing(self) -> None:
        retry_seconds = WRITE_SECONDS
        while not self._closing.is_set():
            self._write()
            if self.up:
                retry_seconds = WRITE_SECONDS
                self._wake.wait(WRITE_SECONDS)
                self._wake.clear()
            else:
                self._closing.wait(retry_seconds)
                retry_seconds = min(2 * retry_seconds, LONGEST_RETRY_SECONDS)
        self._write()
        self._keeper.close()
        if lost := len(self._backlog.done) + self.dropped_requests:
            log.info("%d of this server's requests are missing from the history", lost)

    def _write(self) -> None:
        damage = self._damage
        self._damage = None
        moved = self._keeper.let_go_if_moved()  # the reader may then have met the old file's log
        if damage and not moved:
            self._keeper.give_up(damage)
        with self._lock:
            backlog = self._backlog
            self._backlog = Backlog()
        if (backlog or self._keeper.trimming) and not self._keeper.save(backlog):
            with self._lock:
                self.dropped_requests += backlog.extend(self._backlog)
                self._backlog = backlog
