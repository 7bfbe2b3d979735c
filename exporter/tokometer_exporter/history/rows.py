"""Turns a finished request into its row and its share of the totals, and a row back into the request."""

import math
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

from ..causes import CAUSES
from ..clients import UNKNOWN, Client
from ..depths import DEPTH_BANDS, band_of
from ..figures import Figures, Watched
from ..ledger import Objectives
from ..records import Done, Refusal, Trace, Work

Row = dict[str, Any]

WORK_COLUMNS = (
    "prompt_tokens",
    "cached_prompt_tokens",
    "late_prompt_tokens",
    "completion_tokens",
    "decode_tokens",
    "drafted_tokens",
    "accepted_tokens",
    "queue_seconds",
    "prefill_seconds",
    "decode_seconds",
)
FIGURE_COLUMNS = (*WORK_COLUMNS, "prefill_tokens")
CAUSE_COLUMNS = {cause: f"cause_{cause}" for cause in CAUSES}

# These and DEPTH_BANDS are part of the format: rows sorted by other bounds could not be summed.
BATCH_BANDS = (1, 2, 3, 5, 9, 17, 33, 65, 129)  # each band's lower bound
BATCH_SLACK = 0.1  # a request that shared a tenth of its steps still ran alone
BINS_PER_DOUBLING = 3
DEPTH_OFFSET = 256  # a step costs at least as much apart from its depth as this many tokens of depth do
LEAST_PLAIN_STEPS = {"prefill": 1, "decode": 4}  # fewer tell more of chance than of the setup


def day_of(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).date().isoformat()


def batch_band(mean_batch: float | None) -> int:
    sequences = math.ceil(mean_batch - BATCH_SLACK) if mean_batch else 0
    return max((bound for bound in BATCH_BANDS if bound <= sequences), default=0)


def figures_of(done: Done, figures: Mapping[str, float]) -> Row:
    missing = None if done.watched else 0.0
    causes = {column: done.causes.get(cause, missing) for cause, column in CAUSE_COLUMNS.items()}
    return {"sequences": done.sequences, **{name: figures.get(name) for name in FIGURE_COLUMNS}, **causes}


def request_row(request: Done | Refusal) -> Row:
    row = {
        "id": request.id,
        "ended_at": request.ended_at,
        "seconds": request.seconds,
        "model": request.model,
        "key": request.key,
        "replica": request.replica,
        "client": request.client.program,
        "client_id_digest": request.client.id_digest,
        "trace_id": request.trace.trace_id if request.trace else None,
    }
    if isinstance(request, Refusal):
        return row | {
            "outcome": "refused",
            "status": request.status,
            "code": request.code,
            "param": request.param,
        }
    return row | {
        "outcome": request.outcome,
        "finish": request.finish,
        "setup": request.setup,
        "ctx": request.ctx,
        "depth": request.depth,
        "time_to_first_token": request.time_to_first_token,
        "longest_gap": request.longest_gap,
        "mean_batch": request.mean_batch,
        "engine": request.watched.engine if request.watched else None,
        "timed_by": request.watched.timed_by if request.watched else None,
        "expects_output": request.expects_output,
        **figures_of(request, request.figures),
    }


def request_of(row: sqlite3.Row) -> Done | Refusal:
    common = {name: row[name] for name in ("id", "model", "key", "replica", "seconds", "ended_at")}
    common["client"] = Client(row["client"], row["client_id_digest"])
    common["trace"] = Trace(row["trace_id"]) if row["trace_id"] else None
    if row["outcome"] == "refused":
        return Refusal(**common, status=row["status"], code=row["code"], param=row["param"])
    if row["engine"]:
        figures = Figures(**{each.name: row[each.name] for each in fields(Figures)})
        common |= {"work": Work(), "watched": Watched(row["engine"], row["timed_by"], figures)}
    else:
        common["work"] = Work(**{name: row[name] for name in WORK_COLUMNS})
    return Done(
        **common,
        finish=row["finish"],
        setup=row["setup"],
        ctx=row["ctx"],
        sequences=row["sequences"],
        depth=row["depth"],
        time_to_first_token=row["time_to_first_token"],
        longest_gap=row["longest_gap"],
        mean_batch=row["mean_batch"],
        causes={cause: row[column] for cause, column in CAUSE_COLUMNS.items() if row[column] is not None},
        expects_output=row["expects_output"] != 0,  # NULL in a row from before version 3
    )


def totals_row(done: Done, objectives: Objectives) -> Row:
    verdict = objectives.verdict(done)
    return {
        "day": day_of(done.ended_at),
        "model": done.model,
        "setup": done.setup or "",
        "key": done.key or "",
        "client": done.client.program,
        "outcome": done.outcome,
        "depth": DEPTH_BANDS[band_of(done.depth)],
        "batch": batch_band(done.mean_batch),
        "requests": 1,
        "objectives_met": 1 if verdict is True else 0,
        "objectives_missed": 1 if verdict is False else 0,
        "first_tokens": 0 if done.time_to_first_token is None else 1,
        "first_token_seconds": done.time_to_first_token or 0.0,
        "batch_tokens": (done.mean_batch or 0.0) * done.work.decode_tokens,
        **figures_of(done, done.watched.figures.countable() if done.watched else done.figures),
    }


def ungrouped_key(day: str, model: str, setup: str, client: str, outcome: str) -> Row:
    """Of a row of the totals that has no API key, depth or batch."""
    return {
        "day": day,
        "model": model,
        "setup": setup,
        "key": "",
        "client": client,
        "outcome": outcome,
        "depth": 0,
        "batch": 0,
    }


def polled_row(day: str, model: str, setup: str, outcome: str, amounts: Mapping[str, float]) -> Row:
    """What the counters of an engine that lists no requests have gained."""
    columns = ("requests", "first_tokens", "first_token_seconds", *FIGURE_COLUMNS)
    return ungrouped_key(day, model, setup, UNKNOWN, outcome) | {name: amounts.get(name) for name in columns}


def refusals_row(day: str, model: str, client: str, requests: int) -> Row:
    return ungrouped_key(day, model, "", client, "refused") | {"requests": requests}


def cell_rows(done: Done) -> Iterator[Row]:
    """One for each phase in which the request had enough plain steps."""
    for phase, plain in done.plain_steps.items():
        if not done.setup or plain.steps < LEAST_PLAIN_STEPS[phase] or plain.seconds <= 0:
            continue
        depth = plain.depth / plain.rows + DEPTH_OFFSET
        # A slower setup cuts the same prompt into smaller chunks, so a prefill counts as a whole.
        rows = plain.rows if phase == "prefill" else plain.rows / plain.steps
        log_speed = math.log(plain.rows / plain.seconds)
        yield {
            "setup": done.setup,
            "phase": phase,
            "depth_bin": round(BINS_PER_DOUBLING * math.log2(depth)),
            "rows_bin": round(BINS_PER_DOUBLING * math.log2(rows)),
            "day": day_of(done.ended_at),
            "requests": 1,
            "log_speed": log_speed,
            "log_speed_squared": log_speed**2,
            "log_depth": math.log(depth),
            "log_rows": math.log(rows),
        }
