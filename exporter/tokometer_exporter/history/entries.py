"""Lists and finds the requests that a history holds."""

import re
import sqlite3
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from ..clients import id_digest
from ..logline import timed_fields
from ..records import Done, Outcome, Refusal
from .rows import request_of

USUAL_ENTRIES = 100
MOST_ENTRIES = 1000
CURSOR = re.compile(r"(?P<order>[a-z]+)_(?P<value>-?[0-9]+(\.[0-9]+)?(e-?[0-9]+)?)_(?P<number>[0-9]{1,18})")
BASIC_DATE = re.compile(r"[0-9]{8}")  # 20300131 is no Unix time that anybody means


class Order(NamedTuple):
    column: str
    direction: str
    onward: str  # compares a later entry with an earlier one


ORDERS = {
    "newest": Order("ended_at", "DESC", "<"),
    "oldest": Order("ended_at", "ASC", ">"),
    "slowest": Order("seconds", "DESC", "<"),
}


def unix_time(text: str) -> float:
    """From Unix seconds or ISO 8601. A time with no zone is in UTC, as the reports' days are."""
    if not BASIC_DATE.fullmatch(text):
        with suppress(ValueError):
            return float(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            "give Unix seconds, or a time such as 2030-01-31T14:00:00Z, with %2B for a +"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


Moment = Annotated[float, BeforeValidator(unix_time)]


class Query(BaseModel):
    """A misspelt filter is refused, since ignoring it would give a wrong answer."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = None


class EntriesQuery(Query):
    since: Moment | None = None
    until: Moment | None = None
    last: Annotated[float, Field(gt=0)] | None = None  # seconds
    key: str | None = None
    outcome: Outcome | None = None
    order: Literal["newest", "oldest", "slowest"] = "newest"
    limit: Annotated[int, Field(ge=1, le=MOST_ENTRIES)] = USUAL_ENTRIES
    cursor: str | None = None  # the order, and the value and the number of the last entry that was listed

    @field_validator("cursor")
    @classmethod
    def _check_cursor(cls, cursor: str, fields: ValidationInfo) -> str:
        match = CURSOR.fullmatch(cursor)
        if not match or match["order"] != fields.data.get("order"):
            raise ValueError("give a next_cursor of /v1/history, with the order that it came from")
        return cursor


def list_entries(connection: sqlite3.Connection, query: EntriesQuery) -> dict[str, Any]:
    """One page. `next_cursor` is None on the last."""
    order = ORDERS[query.order]
    filters = {
        "ended_at >= ?": query.since,
        "ended_at < ?": query.until,
        "ended_at > ?": time.time() - query.last if query.last else None,
        "model = ?": query.model,
        "key = ?": query.key,
        "outcome = ?": query.outcome,
    }
    conditions = [condition for condition, value in filters.items() if value is not None]
    values: list[Any] = [value for value in filters.values() if value is not None]
    if query.cursor:
        _, value, number = query.cursor.split("_")
        conditions.append(f"({order.column}, number) {order.onward} (?, ?)")
        values += [float(value), int(number)]

    sorting = f"ORDER BY {order.column} {order.direction}, number {order.direction}"
    where = " AND ".join(conditions) or "TRUE"
    chosen = f"SELECT number FROM requests INDEXED BY requests_by_time WHERE {where} {sorting} LIMIT ?"
    statement = f"SELECT * FROM requests WHERE number IN ({chosen}) {sorting}"
    rows = connection.execute(statement, [*values, query.limit + 1]).fetchall()
    page = rows[: query.limit]
    next_cursor = None
    if len(rows) > len(page):
        next_cursor = f"{query.order}_{page[-1][order.column]!r}_{page[-1]['number']}"
    return {"entries": [timed_fields(request_of(row)) for row in page], "next_cursor": next_cursor}


def find_entry(connection: sqlite3.Connection, any_id: str) -> Done | Refusal | None:
    """By our id, or else the newest by the client's own request id or its trace id."""
    for column, value in (
        ("id", any_id),
        ("client_id_digest", id_digest(any_id.encode())),
        ("trace_id", any_id.lower()),
    ):
        statement = f"SELECT * FROM requests WHERE {column} = ? ORDER BY number DESC LIMIT 1"
        if row := connection.execute(statement, [value]).fetchone():
            return request_of(row)
    return None
