"""Keeps a history within its age and its size. A request's share of the daily totals outlasts its row."""

import math
import sqlite3
from dataclasses import dataclass

from .database import pragma

HOUR = 3600
DAY = 24 * HOUR
# For each width of sample, the seconds for which it is kept, if the age limit allows.
SAMPLE_LIFETIMES = {1: 2 * HOUR, 60: 3 * DAY, HOUR: math.inf}

MOST_REFUSALS = 10_000
REFUSAL_BYTES = 2000  # more than one takes, with its indexes
REFUSAL_SHARE = 0.1  # of the size, at most
KEPT_REQUESTS = 1000  # the newest, for which the charts and then the oldest totals make room
DELETED_AT_ONCE = 200
DELETIONS_IN_A_TRANSACTION = 25  # other servers wait for it

QUEUED = "outcome != 'refused'"
REFUSED = "outcome = 'refused'"


@dataclass(frozen=True)
class Retention:
    """Refusals have a part of the size to themselves, so that no flood of them pushes out anything else."""

    days: float = 90
    nbytes: int = 10**9

    @property
    def refusals(self) -> int:
        return min(MOST_REFUSALS, int(REFUSAL_SHARE * self.nbytes / REFUSAL_BYTES))


def trim_refusals(connection: sqlite3.Connection, retention: Retention) -> None:
    oldest = f"SELECT number FROM requests WHERE {REFUSED} ORDER BY number DESC LIMIT -1 OFFSET ?"
    connection.execute(f"DELETE FROM requests WHERE number IN ({oldest})", [retention.refusals])


def trim_by_age(connection: sqlite3.Connection, retention: Retention, now: float) -> bool:
    """Delete some of what is too old. Says whether there may be more."""
    too_old = now - retention.days * DAY
    for width, lifetime in SAMPLE_LIFETIMES.items():
        before = max(now - lifetime, too_old) - width
        connection.execute("DELETE FROM samples WHERE width = ? AND time < ?", [width, before])
    connection.execute("DELETE FROM servers WHERE seen_at < ?", [too_old])
    for _ in range(DELETIONS_IN_A_TRANSACTION):
        if not _delete_oldest_requests(connection, "ended_at < ?", too_old):
            return False
    return True


def trim_by_size(connection: sqlite3.Connection, retention: Retention) -> bool:
    """Delete some of what does not fit. Says whether there may be more."""
    for _ in range(DELETIONS_IN_A_TRANSACTION):
        if not _too_large(connection, retention):
            return False
        if not _make_room(connection):
            return False
    return True


def shrink(connection: sqlite3.Connection, retention: Retention) -> None:
    """Free pages within the limit stay, since new rows will fill them."""
    excess = pragma(connection, "page_count") - retention.nbytes // pragma(connection, "page_size")
    for _ in range(min(excess, pragma(connection, "freelist_count"))):
        connection.execute("PRAGMA incremental_vacuum(1)")  # Python would run a larger one for one page only


def _delete_oldest_requests(connection: sqlite3.Connection, condition: str, *values: float) -> bool:
    oldest = f"SELECT number FROM requests WHERE {condition} ORDER BY ended_at LIMIT {DELETED_AT_ONCE}"
    return connection.execute(f"DELETE FROM requests WHERE number IN ({oldest})", values).rowcount > 0


def _too_large(connection: sqlite3.Connection, retention: Retention) -> bool:
    used_pages = pragma(connection, "page_count") - pragma(connection, "freelist_count")
    refusals: int = connection.execute(f"SELECT count(*) FROM requests WHERE {REFUSED}").fetchone()[0]
    kept_free = (retention.refusals - refusals) * REFUSAL_BYTES
    return used_pages * pragma(connection, "page_size") + kept_free > retention.nbytes


def _make_room(connection: sqlite3.Connection) -> bool:
    """Says whether there was anything to delete."""
    spare = f"SELECT 1 FROM requests WHERE {QUEUED} LIMIT 1 OFFSET {KEPT_REQUESTS + DELETED_AT_ONCE}"
    if connection.execute(spare).fetchone():
        return _delete_oldest_requests(connection, QUEUED)
    for width in (width for width in SAMPLE_LIFETIMES if width < HOUR):  # the hours hold the same sums
        oldest = f"SELECT time FROM samples WHERE width = :width ORDER BY time LIMIT {DELETED_AT_ONCE}"
        statement = f"DELETE FROM samples WHERE width = :width AND time IN ({oldest})"
        if connection.execute(statement, {"width": width}).rowcount:
            return True
    first_day, last_day = connection.execute("SELECT min(day), max(day) FROM totals").fetchone()
    if first_day == last_day:
        return _delete_oldest_requests(connection, QUEUED)
    connection.execute("DELETE FROM totals WHERE day <= ?", [first_day])
    connection.execute("DELETE FROM cells WHERE day <= ?", [first_day])
    connection.execute("DELETE FROM samples WHERE date(time, 'unixepoch') <= ?", [first_day])
    return True
