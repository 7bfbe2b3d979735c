"""Owns a history's file on the writing thread, through whatever happens to it."""

import logging
import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from ..ledger import Objectives
from .backlog import Backlog
from .database import HistoryError, Locked, Unfit, explained, open_for_writing, writing
from .retention import Retention, shrink, trim_by_age, trim_by_size, trim_refusals
from .writer import write

log = logging.getLogger("tokometer.history")

LOCKS_BEFORE_A_FAULT = 3  # in a row; servers that share the file lock it for a moment all the time

Identity = tuple[int, int]  # a file's device and inode


class Keeper:
    """Writes backlogs, each whole or not at all. It raises nothing: a fault is kept in `fault`.

    Each kind of fault is logged once, and the next `save` tries again. A file that is damaged, newer or not
    ours is left alone from then on. If the file is moved or deleted, a new one takes its place.
    """

    def __init__(self, path: Path, retention: Retention, objectives: Objectives) -> None:
        self.fault: str | None = None
        self.trimming = True  # something may be past the limits
        self._path = path
        self._retention = retention
        self._objectives = objectives
        self._connection: sqlite3.Connection | None = None
        self._identity: Identity | None = None  # of the file that was last opened
        self._unfit = False
        self._locks = 0
        self._logged: set[str] = set()
        self._owes_good_news = False

    def save(self, backlog: Backlog) -> bool:
        if self._identity != self._identify():
            self.close()
            self._unfit = False
        if self._unfit:
            return False
        try:
            with explained():
                self._save(backlog)
        except Locked as error:
            self._locks += 1
            if self._locks >= LOCKS_BEFORE_A_FAULT:
                self._fail(error)
            return False
        except Unfit as error:
            self.give_up(error)
            return False
        except Exception as error:  # the thread must outlive even a fault of ours
            self._fail(error)
            return False
        self._recover()
        return True

    def give_up(self, error: HistoryError) -> None:
        self.close()
        self._unfit = True
        self._fail(error, "The file is left as it is; move it away, or give another --history")

    def close(self) -> None:
        if self._connection:
            with suppress(sqlite3.Error):
                self._connection.close()
        self._connection = None

    def _save(self, backlog: Backlog) -> None:
        if not self._connection:
            try:
                self._connection = open_for_writing(self._path)
            finally:
                self._identity = self._identify()
        with writing(self._connection):
            write(self._connection, backlog, self._objectives)
            trim_refusals(self._connection, self._retention)
            more = trim_by_age(self._connection, self._retention, time.time())
            if backlog.done or self.trimming:  # never for refusals, whose room is set aside
                more |= trim_by_size(self._connection, self._retention)
            shrink(self._connection, self._retention)
        self.trimming = more

    def _identify(self) -> Identity | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def _fail(self, error: Exception, advice: str = "It is tried again until it works") -> None:
        self.fault = str(error)
        if self.fault not in self._logged:
            self._logged.add(self.fault)
            self._owes_good_news = True
            log.warning("Cannot keep the history in %s: %s. %s", self._path, self.fault, advice)

    def _recover(self) -> None:
        if self._owes_good_news:
            log.info("The history in %s is being kept again", self._path)
        self.fault = None
        self._locks = 0
        self._owes_good_news = False
