"""A history that is open for writing, and that a user may move or replace at any time."""

import sqlite3
from contextlib import suppress
from pathlib import Path

from .database import open_for_writing, pragma, sidecars_of


def inode_of(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """It changes when the file does. An inode alone would not do, since a new file may get the same."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class OpenFile:
    """SQLite's log stays behind when its file is moved, and would be replayed onto any file of that name.

    So closing a file that has moved first copies the log into it, and then removes the log.
    """

    def __init__(self, path: Path) -> None:
        self.connection = open_for_writing(path)
        pragma(self.connection, "user_version")  # the first read makes the log
        self._path = path
        self._inode = inode_of(path)
        self._sidecars = {sidecar: inode_of(sidecar) for sidecar in sidecars_of(path)}

    def has_moved(self) -> bool:
        return inode_of(self._path) != self._inode

    def close(self) -> None:
        if self.has_moved():
            with suppress(sqlite3.Error):
                self.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            for sidecar, inode in self._sidecars.items():
                if inode_of(sidecar) == inode:  # or another server has made it for the new file
                    with suppress(OSError):
                        sidecar.unlink()
        with suppress(sqlite3.Error):
            self.connection.close()
