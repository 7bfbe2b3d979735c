"""Owns a history's file on the writing thread, through whatever happens to it."""

import logging
import math
import time
from pathlib import Path

from ..ledger import Objectives
from .backlog import Backlog
from .database import Locked, Unfit, explained, writing
from .open_file import OpenFile, stamp_of
from .retention import Retention, shrink, trim_by_age, trim_by_size, trim_refusals
from .writer import write

log = logging.getLogger("tokometer.history")

LOCKS_BEFORE_A_FAULT = 3  # in a row; servers that share the file lock it for a moment all the time
QUIET_SECONDS = 600  # in which a fault that comes and goes is not logged again
WILL_RETRY = "It is tried again until it works"
LEFT_ALONE = "The file is left as it is; move it away, or give another --history"


class Faults:
    """Knows why the file cannot be written, and logs each outage once."""

    def __init__(self, path: Path) -> None:
        self.reason: str | None = None
        self._path = path
        self._warned_at: dict[str, float] = {}  # by reason
        self._warned = False  # of this outage

    def begin(self, error: Exception) -> None:
        reason = str(error)
        known = self._warned and reason == self.reason
        self.reason = reason
        if not known and time.monotonic() - self._warned_at.get(reason, -math.inf) >= QUIET_SECONDS:
            self._warned_at[reason] = time.monotonic()
            self._warned = True
            advice = LEFT_ALONE if isinstance(error, Unfit) else WILL_RETRY
            log.warning("Cannot keep the history in %s: %s. %s", self._path, reason, advice)

    def end(self) -> None:
        if self._warned:
            log.info("The history in %s is being kept again", self._path)
        self.reason = None
        self._warned = False


class Keeper:
    """Writes backlogs, each whole or not at all. It raises nothing: `fault` says why the last one failed.

    A file that is damaged, newer or not ours is left alone until somebody changes it. If the file is moved,
    deleted or replaced, the old one is completed, and whatever is at the path is opened afresh.
    """

    def __init__(self, path: Path, retention: Retention, objectives: Objectives) -> None:
        self.trimming = True  # something may be past the limits
        self._path = path
        self._retention = retention
        self._objectives = objectives
        self._faults = Faults(path)
        self._file: OpenFile | None = None
        self._unfit: tuple[int, ...] | None = None  # the stamp of a file that must not be written
        self._locks = 0
        self._unix_offset = time.time() - time.monotonic()

    @property
    def fault(self) -> str | None:
        return self._faults.reason

    def save(self, backlog: Backlog) -> bool:
        self.let_go_if_moved()
        if self._unfit and self._unfit == stamp_of(self._path):
            return False
        self._unfit = None
        try:
            with explained():
                self._save(backlog)
        except Locked as error:
            self._locks += 1
            if self._locks >= LOCKS_BEFORE_A_FAULT:
                self._faults.begin(error)
        except Unfit as error:
            self.give_up(error)
        except Exception as error:  # the thread must outlive even a fault of ours
            self._faults.begin(error)
        else:
            self._locks = 0
            self._faults.end()
            return True
        return False

    def let_go_if_moved(self) -> bool:
        """Says whether the open file was no longer at the path."""
        if not (self._file and self._file.has_moved()):
            return False
        self.close()
        return True

    def give_up(self, error: Unfit) -> None:
        self.close()
        self._unfit = stamp_of(self._path)
        self._faults.begin(error)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _save(self, backlog: Backlog) -> None:
        self._file = self._file or OpenFile(self._path)
        connection = self._file.connection
        # A clock that jumps ahead must not make everything too old.
        now = min(time.time(), time.monotonic() + self._unix_offset)
        with writing(connection):
            write(connection, backlog, self._objectives)
            trim_refusals(connection, self._retention)
            more = trim_by_age(connection, self._retention, now)
            if backlog.done or backlog.polled or self.trimming:  # never for refusals, whose room is set aside
                more |= trim_by_size(connection, self._retention)
            shrink(connection, self._retention)
        self.trimming = more
