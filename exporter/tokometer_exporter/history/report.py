"""Makes a report from the daily totals, so it takes no longer for a million requests than for a thousand."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import Field

from ..causes import CAUSES
from ..logline import rounded
from ..records import Phase
from .cells import Cells, read_cells
from .comparison import compare
from .entries import Query
from .retention import DAY
from .rows import CAUSE_COLUMNS, Row, day_of
from .users import capacity_of

Grouping = Literal["day", "setup", "depth", "batch", "client"]

MOST_DAYS = 10_000
SETUPS_LOOKED_BACK = 10
HEADLINE_PARTS = ("version", "weights", "device", "threads")  # of a setup, which its row repeats

# Division by zero gives NULL, which is what a figure with nothing under it should be.
COUNTS = {
    "requests": "sum(requests)",
    "failed": "sum(requests * (outcome = 'failed'))",
    "refused": "sum(requests * (outcome = 'refused'))",
    # Refusals have no tokens. Any other NULL is a figure that a watched engine did not tell.
    **{
        name: f"CASE WHEN min(outcome = 'refused') THEN 0 ELSE sum({name}) END"
        for name in ("prompt_tokens", "cached_prompt_tokens", "completion_tokens")
    },
}
RATIOS = {
    "prefill_tps": "sum(prefill_tokens) / sum(prefill_seconds)",
    "decode_tps": "sum(decode_tokens) / sum(decode_seconds)",
    "decode_tps_alone": "sum(decode_tokens * (batch = 1)) / sum(cause_own_decode * (batch = 1))",
    "mean_batch": "sum(batch_tokens) / sum(decode_tokens * (batch > 0))",
    "mean_ttft_seconds": "sum(first_token_seconds) / sum(first_tokens)",
    "objectives_met": "total(objectives_met) / sum(objectives_met + objectives_missed)",
}
FIGURES = (*COUNTS, *RATIOS, "main_cause")
# The requests that have a place in each grouping.
GROUPED = {"setup": "setup != ''", "depth": "prompt_tokens > 0 AND outcome != ''", "batch": "batch > 0"}


class ReportQuery(Query):
    by: Grouping = "day"
    days: Annotated[int, Field(ge=1, le=MOST_DAYS)] | None = None  # today included


class Measured(NamedTuple):
    """A setup, with the speeds of its plain steps."""

    setup: Row
    cells: dict[Phase, Cells]

    @classmethod
    def read(cls, connection: sqlite3.Connection, setup: Row, first_day: str) -> Self:
        cells = {phase: read_cells(connection, setup["id"], phase, first_day) for phase in get_args(Phase)}
        return cls(setup, cells)


def columns_of(by: str) -> tuple[str, ...]:
    """Those of each row, in order."""
    return ("model", by, *(HEADLINE_PARTS if by == "setup" else ()), *FIGURES)


def report(connection: sqlite3.Connection, query: ReportQuery, now: float) -> dict[str, Any]:
    first_day = day_of(now - (query.days - 1) * DAY) if query.days else ""
    setups = _setups(connection, query.model)
    rows = list(_rows(connection, query, first_day))
    if query.by == "setup":
        rows = _with_parts(rows, setups)

    comparisons: list[Row] = []
    capacity = []
    for model in sorted({setup["model"] for setup in setups}):
        measured = [Measured.read(connection, each, first_day) for each in setups if each["model"] == model]
        used = [each for each in measured if any(each.cells.values())]
        for place in range(1, len(used)):
            comparisons += _with_an_earlier_setup(used[:place], used[place])
        if used:
            capacity.append(
                capacity_of(connection, measured[-1].setup, measured[-1].cells["decode"], first_day)
            )
    return {"by": query.by, "rows": rows, "setups": setups, "comparisons": comparisons, "capacity": capacity}


def _setups(connection: sqlite3.Connection, model: str | None) -> list[Row]:
    """In the order in which they last started."""
    statement = "SELECT * FROM setups WHERE model = coalesce(?, model) ORDER BY started_at"
    return [dict(row) | {"parts": json.loads(row["parts"])} for row in connection.execute(statement, [model])]


def _rows(connection: sqlite3.Connection, query: ReportQuery, first_day: str) -> Iterator[Row]:
    causes = {column: f"sum({column})" for column in CAUSE_COLUMNS.values()}
    figures = ", ".join(f"{formula} AS {name}" for name, formula in (COUNTS | RATIOS | causes).items())
    statement = f"""
        SELECT model, {query.by}, {figures} FROM totals
        WHERE day >= ? AND model = coalesce(?, model) AND {GROUPED.get(query.by, "TRUE")}
        GROUP BY model, {query.by} ORDER BY model, {query.by}
    """
    for row in connection.execute(statement, [first_day, query.model]):
        seconds = {cause: row[CAUSE_COLUMNS[cause]] or 0.0 for cause in CAUSES}
        yield {
            **{name: row[name] for name in ("model", query.by, *COUNTS)},
            **{name: rounded(row[name]) for name in RATIOS},
            "main_cause": max(seconds, key=seconds.__getitem__) if any(seconds.values()) else None,
        }


def _with_parts(rows: list[Row], setups: list[Row]) -> list[Row]:
    """Also sorts them as the setups are. A setup that a crash kept out of the file comes first."""
    places = {setup["id"]: place for place, setup in enumerate(setups)}
    parts = {setup["id"]: setup["parts"] for setup in setups}
    return [
        row | {name: parts.get(row["setup"], {}).get(name) for name in HEADLINE_PARTS}
        for row in sorted(rows, key=lambda row: (row["model"], places.get(row["setup"], -1)))
    ]


def _with_an_earlier_setup(earlier: list[Measured], after: Measured) -> list[Row]:
    """The latest that gives a verdict, so that a setup that ran for a moment hides nothing."""
    for before in reversed(earlier[-SETUPS_LOOKED_BACK:]):
        comparisons = list(_comparisons(before, after))
        if any(each["verdict"] != "too_few_requests" for each in comparisons):
            return comparisons
    return list(_comparisons(earlier[-1], after))


def _comparisons(before: Measured, after: Measured) -> Iterator[Row]:
    old = before.setup["parts"]
    new = after.setup["parts"]
    changed = {name: [old.get(name), new.get(name)] for name in old | new if old.get(name) != new.get(name)}
    for phase in get_args(Phase):
        comparison = compare(before.cells[phase], after.cells[phase])
        yield {
            "model": after.setup["model"],
            "before": before.setup["id"],
            "after": after.setup["id"],
            "changed": changed,
            "phase": phase,
            "verdict": comparison.verdict,
            "change": rounded(comparison.change),
            "noise": rounded(comparison.noise),
            "requests": comparison.requests,
        }
