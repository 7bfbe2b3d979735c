"""Opens a history's file. One that is not ours, is damaged or is newer is refused before any write."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from . import schema

LOCK_SECONDS = 1.0  # that a statement waits for another server's write
JOURNAL_BYTES = 1 << 20  # the write-ahead log is cut back to this
JOURNAL_PAGES = 200  # and is copied into the file when it has this many
PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600
PRIMARY_CODE = 0xFF  # of an extended result code
READ_ONLY = "it or its folder is read-only or closed to this user"


class HistoryError(Exception):
    """The file cannot be used. The message is a clause that says why."""


class Locked(HistoryError):
    """Another program is writing it."""


class Unfit(HistoryError):
    """This release must never write it."""


@contextmanager
def explained() -> Iterator[None]:
    """Turns the errors of SQLite and of the system into a HistoryError."""
    try:
        yield
    except OSError as error:
        raise HistoryError(error.strerror or str(error)) from error
    except sqlite3.Error as error:
        match getattr(error, "sqlite_errorcode", 0) & PRIMARY_CODE:
            case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_PROTOCOL:
                raise Locked("another program has locked it") from error
            case sqlite3.SQLITE_CORRUPT:
                raise Unfit("it is damaged") from error
            case sqlite3.SQLITE_NOTADB:
                raise Unfit("it is damaged, or is no history") from error
            case sqlite3.SQLITE_FULL:
                raise HistoryError("the disk is full") from error
            case sqlite3.SQLITE_READONLY | sqlite3.SQLITE_CANTOPEN:
                raise HistoryError(READ_ONLY) from error
            case sqlite3.SQLITE_IOERR:
                raise HistoryError("the disk is full or failing") from error
        raise HistoryError(str(error)) from error


def pragma(connection: sqlite3.Connection, name: str) -> int:
    value: int = connection.execute(f"PRAGMA {name}").fetchone()[0]
    return value


def version_of(connection: sqlite3.Connection) -> int:
    """0 for an empty file. Call it within a transaction. Raises Unfit."""
    version = pragma(connection, "user_version")
    if pragma(connection, "application_id") != schema.APPLICATION_ID:
        if version or connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise Unfit("it is another program's database")
        return 0
    if version > len(schema.MIGRATIONS):
        raise Unfit(f"its format is version {version}, and this release reads up to {len(schema.MIGRATIONS)}")
    return version


@contextmanager
def writing(connection: sqlite3.Connection) -> Iterator[None]:
    """One transaction, on today's format. A newer server that shares the file may migrate it at any time."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        migrate(connection)
        yield


def migrate(connection: sqlite3.Connection) -> None:
    version = version_of(connection)
    for number, statements in enumerate(schema.MIGRATIONS[version:], start=version + 1):
        for statement in statements:
            connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {number}")


def connect(address: str) -> sqlite3.Connection:
    connection = sqlite3.connect(address, LOCK_SECONDS, isolation_level=None, uri=True)
    connection.row_factory = sqlite3.Row
    return connection


def connect_to_file(path: Path, options: str) -> sqlite3.Connection:
    if not path.is_file():
        raise HistoryError("it is not a file" if path.exists() else "there is no such file")
    return connect(f"{path.absolute().as_uri()}?{options}")


def sidecars_of(path: Path) -> tuple[Path, Path]:
    """SQLite's log and its index."""
    return Path(f"{path.resolve()}-wal"), Path(f"{path.resolve()}-shm")


def examine(path: Path) -> int:
    """Returns its version. This reads all of the file, on a connection that cannot change it."""
    with closing(connect_to_file(path, "mode=ro")) as connection:
        connection.execute("BEGIN")
        version = version_of(connection)
        if connection.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
            raise Unfit("it is damaged")
    return version


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Makes the file if there is none."""
    if not path.exists():
        path.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        path.touch(PRIVATE_FILE)
    if not os.access(path, os.W_OK):
        raise HistoryError(READ_ONLY)  # SQLite would open it for reading, and never try again
    version = examine(path)
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(closing(connect_to_file(path, "mode=rw")))
        if not version:
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")  # so that a lower limit shrinks the file
        connection.execute("PRAGMA journal_mode = WAL")  # readers and the writer do not wait for each other
        connection.execute("PRAGMA synchronous = NORMAL")  # a power cut loses the last writes, not the file
        connection.execute(f"PRAGMA journal_size_limit = {JOURNAL_BYTES}")
        connection.execute(f"PRAGMA wal_autocheckpoint = {JOURNAL_PAGES}")
        on_failure.pop_all()
    return connection


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One snapshot in today's format, of a file that stays as it is. Raises HistoryError."""
    with explained():
        # SQLite keeps a reader's locks beside the file. Where it cannot, no server has the file open either.
        log, _ = sidecars_of(path)
        archived = not os.access(log.parent, os.W_OK) and not log.exists()
        with closing(connect_to_file(path, "immutable=1" if archived else "mode=ro")) as connection:
            connection.execute("BEGIN")
            if version_of(connection) == len(schema.MIGRATIONS):
                yield connection
                return
            with closing(connect("")) as copy:  # a temporary file
                connection.backup(copy)
                migrate(copy)
                yield copy
