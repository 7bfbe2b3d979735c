"""Writes a backlog to the file."""

import sqlite3
from collections.abc import Collection, Iterable

from ..ledger import Objectives
from .backlog import Backlog
from .retention import SAMPLE_LIFETIMES
from .rows import Row, cell_rows, refusals_row, request_row, totals_row

TOTALS_KEY = ("day", "model", "setup", "key", "client", "outcome", "depth", "batch")
CELLS_KEY = ("setup", "phase", "depth_bin", "rows_bin", "day")
SAMPLES_KEY = ("width", "time", "model")
PEAK_PREFIX = "peak_"


def write(connection: sqlite3.Connection, backlog: Backlog, objectives: Objectives) -> None:
    """Call it within one transaction, so that the rows and their totals always agree."""
    _insert(connection, "INSERT INTO requests", map(request_row, backlog.done))
    _insert(connection, "INSERT INTO requests", map(request_row, backlog.refusals))
    _insert(connection, "REPLACE INTO setups", backlog.setups.values())
    _insert(connection, "REPLACE INTO servers", backlog.servers.values())

    refusals = (refusals_row(*group, requests) for group, requests in backlog.refusal_counts.items())
    _add(connection, "totals", TOTALS_KEY, refusals)
    _add(connection, "totals", TOTALS_KEY, (totals_row(done, objectives) for done in backlog.done))
    _add(connection, "totals", TOTALS_KEY, backlog.polled)
    _add(connection, "cells", CELLS_KEY, (row for done in backlog.done for row in cell_rows(done)))
    for width in SAMPLE_LIFETIMES:
        widened = (row | {"width": width, "time": row["time"] // width * width} for row in backlog.samples)
        _add(connection, "samples", SAMPLES_KEY, widened)


def _insert(connection: sqlite3.Connection, verb: str, rows: Iterable[Row], ending: str = "") -> None:
    """The rows all have the same columns, in the same order."""
    if listed := list(rows):
        columns = ", ".join(listed[0])
        places = ", ".join("?" * len(listed[0]))
        values = [tuple(row.values()) for row in listed]
        connection.executemany(f"{verb} ({columns}) VALUES ({places}) {ending}", values)


def _add(connection: sqlite3.Connection, table: str, key: Collection[str], rows: Iterable[Row]) -> None:
    """Add each row to the one that has its key. Servers that share the file thus never undo each other."""
    if listed := list(rows):
        updates = ", ".join(_update(column) for column in listed[0] if column not in key)
        ending = f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {updates}"
        _insert(connection, f"INSERT INTO {table}", listed, ending)


def _update(column: str) -> str:
    """A NULL is a figure that was not told, and leaves the other as it is."""
    new = f"excluded.{column}"
    both = f"max({column}, {new})" if column.startswith(PEAK_PREFIX) else f"{column} + {new}"
    return f"{column} = coalesce({both}, {column}, {new})"
