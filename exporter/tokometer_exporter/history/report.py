"""Makes a report from the daily totals, so it takes no longer for a million requests than for a thousand."""

import json
import sqlite3
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from ..causes import CAUSES
from ..ledger import Objectives
from ..logline import rounded
from ..records import Phase
from .capacity import ClosedLoop, MeanRequest, StepTime, estimate
from .cells import Cells, read_cells
from .comparison import compare
from .entries import Query
from .retention import DAY
from .rows import CAUSE_COLUMNS, Row, day_of

Grouping = Literal["day", "setup", "depth", "batch", "client"]

MOST_DAYS = 10_000
LEAST_REQUESTS_FOR_CAPACITY = 5
NEEDED_MEANS = ("prefill_seconds", "prefill_tokens", "decode_tokens")
NEEDED_PARTS = ("max_batch", "prefill_chunk")
HEADLINE_PARTS = ("version", "weights", "device", "threads")  # of a setup, which its row repeats

# Division by zero gives NULL, which is what a figure with nothing under it should be.
COUNTS = {
    "requests": "sum(requests)",
    "failed": "sum(requests * (outcome = 'failed'))",
    "refused": "sum(requests * (outcome = 'refused'))",
    "prompt_tokens": "sum(prompt_tokens)",
    "cached_prompt_tokens": "sum(cached_prompt_tokens)",
    "completion_tokens": "sum(completion_tokens)",
}
RATIOS = {
    "prefill_tps": "sum(prompt_tokens - cached_prompt_tokens - late_prompt_tokens) / sum(prefill_seconds)",
    "decode_tps": "sum(decode_tokens) / sum(decode_seconds)",
    "decode_tps_alone": "sum(decode_tokens * (batch = 1)) / sum(cause_own_decode * (batch = 1))",
    "mean_batch": "sum(batch_tokens) / sum(decode_tokens * (batch > 0))",
    "mean_ttft_seconds": "sum(first_token_seconds) / sum(first_tokens)",
    "objectives_met": "total(objectives_met) / sum(objectives_met + objectives_missed)",
}
FIGURES = (*COUNTS, *RATIOS, "main_cause")
# The requests that have a place in each grouping.
GROUPED = {"setup": "setup != ''", "depth": "prompt_tokens > 0", "batch": "batch > 0"}

MEAN_REQUEST = """
    SELECT
        sum(requests) AS requests,
        total(cause_preparing) / sum(requests) AS preparing_seconds,
        total(cause_own_prefill) / sum(requests) AS prefill_seconds,
        total(prompt_tokens) / sum(requests) AS prompt_tokens,
        total(prompt_tokens - cached_prompt_tokens) / sum(requests) AS prefill_tokens,
        total(completion_tokens) / sum(requests) AS completion_tokens,
        total(decode_tokens) / sum(requests) AS decode_tokens
    FROM totals WHERE day >= ? AND setup = ? AND outcome = 'completed'
"""


class ReportQuery(Query):
    by: Grouping = "day"
    days: Annotated[int, Field(ge=1, le=MOST_DAYS)] | None = None  # today included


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
        measured = []
        for setup in (setup for setup in setups if setup["model"] == model):
            cells = {
                phase: read_cells(connection, setup["id"], phase, first_day) for phase in get_args(Phase)
            }
            if any(cells.values()):
                measured.append((setup, cells))
        for before, after in pairwise(measured):
            comparisons += _comparisons(*before, *after)
        if measured:
            setup, cells = measured[-1]
            capacity.append(_capacity(connection, setup, cells["decode"], first_day))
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
        seconds = {cause: row[CAUSE_COLUMNS[cause]] for cause in CAUSES}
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


def _comparisons(
    before: Row, earlier: dict[Phase, Cells], after: Row, later: dict[Phase, Cells]
) -> Iterator[Row]:
    old = before["parts"]
    new = after["parts"]
    changed = {name: [old.get(name), new.get(name)] for name in old | new if old.get(name) != new.get(name)}
    for phase in get_args(Phase):
        comparison = compare(earlier[phase], later[phase])
        yield {
            "model": after["model"],
            "before": before["id"],
            "after": after["id"],
            "changed": changed,
            "phase": phase,
            "verdict": comparison.verdict,
            "change": rounded(comparison.change),
            "noise": rounded(comparison.noise),
            "requests": comparison.requests,
        }


def _capacity(connection: sqlite3.Connection, setup: Row, decode: Cells, first_day: str) -> Row:
    """Its `users` is None if too few requests have completed to tell."""
    mean = connection.execute(MEAN_REQUEST, [first_day, setup["id"]]).fetchone()
    row = {
        "model": setup["model"],
        "setup": setup["id"],
        "slo_ttft": setup["slo_ttft"],
        "slo_token_gap": setup["slo_token_gap"],
        **{name: rounded(mean[name]) for name in ("prompt_tokens", "completion_tokens")},
        **dict.fromkeys(("users", "limit", "largest_batch")),
    }
    enough = (mean["requests"] or 0) >= LEAST_REQUESTS_FOR_CAPACITY
    if not (enough and decode and all(mean[name] for name in NEEDED_MEANS)):
        return row
    parts = setup["parts"]
    if not all(name in parts for name in NEEDED_PARTS):  # an engine that does not tell them
        return row
    request = MeanRequest(
        preparing_seconds=mean["preparing_seconds"],
        prefill_seconds=mean["prefill_seconds"],
        prefill_tokens=mean["prefill_tokens"],
        decode_tokens=mean["decode_tokens"],
    )
    fit_the_cache = int(setup["kv_tokens"] / (mean["prompt_tokens"] + mean["completion_tokens"]))
    loop = ClosedLoop(
        request,
        StepTime(decode, request.token_seconds),
        slots=max(1, min(parts["max_batch"], fit_the_cache)),
        prefill_chunk=parts["prefill_chunk"],
    )
    objectives = Objectives(setup["slo_ttft"], setup["slo_token_gap"])
    return row | estimate(loop, objectives)._asdict()
