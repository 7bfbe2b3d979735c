"""The points of the live page's charts."""

import sqlite3
from typing import Annotated, Any

from pydantic import Field

from ..logline import rounded
from .entries import Query
from .retention import DAY, HOUR, SAMPLE_LIFETIMES, Retention

MOST_POINTS = 360
LONGEST_RANGE = 31 * DAY
# Seconds for each point. The samples that a step is made from are kept for MOST_POINTS of it.
STEPS = (1, 2, 5, 10, 60, 120, 300, 600, HOUR, 2 * HOUR, 3 * HOUR)

POINTS = """
    SELECT
        time / :step * :step AS start,
        sum(prefill_tokens) / sum(prefill_seconds) AS prefill_tps,
        sum(decode_tokens) / sum(decode_seconds) AS decode_tps,
        sum(prompt_tokens - cached_prompt_tokens) / sum(engine_prefill_seconds) AS machine_prefill_tps,
        sum(decode_tokens) / sum(engine_decode_seconds) AS machine_decode_tps,
        sum(active_seconds) AS active,
        sum(running_seconds) AS running,
        sum(waiting_seconds) AS waiting,
        sum(waiting_choice_seconds) AS waiting_choices,
        max(peak_kv_usage) AS kv_usage,
        peak_kv_tokens AS kv_tokens  -- SQLite takes it from the row of that maximum
    FROM samples
    WHERE width = :width AND time BETWEEN :first AND :now AND (:model IS NULL OR model = :model)
    GROUP BY start ORDER BY start
"""
SERVERS = """
    SELECT instance_id, started_at, seen_at FROM servers
    WHERE seen_at >= :first AND (:model IS NULL OR model = :model)
    GROUP BY instance_id ORDER BY started_at
"""
MODELS = "SELECT model, min(started_at) FROM servers GROUP BY model ORDER BY model"
SPEEDS = ("prefill_tps", "decode_tps", "machine_prefill_tps", "machine_decode_tps")
MEANS = ("active", "running", "waiting", "waiting_choices")


class SeriesQuery(Query):
    last: Annotated[float, Field(gt=0, le=LONGEST_RANGE)] = 120  # seconds


def series(
    connection: sqlite3.Connection, query: SeriesQuery, retention: Retention, now: float
) -> dict[str, Any]:
    """The samples of one model, or of all together, over the last seconds."""
    step = next(step for step in STEPS if query.last <= step * MOST_POINTS)
    values = {
        "step": step,
        "width": max(width for width in SAMPLE_LIFETIMES if step % width == 0),
        "first": int(now - query.last) // step * step,
        "now": now,
        "model": query.model,
    }
    first_starts = dict(connection.execute(MODELS).fetchall())
    kept_since = max(min(first_starts.values(), default=now), now - retention.days * DAY)
    return {
        "now": round(now, 3),
        "step": step,
        "kept_since": round(kept_since, 3),
        "models": list(first_starts),
        "points": [_point(row, step, now) for row in connection.execute(POINTS, values)],
        "servers": [dict(row) for row in connection.execute(SERVERS, values)],
    }


def _point(row: sqlite3.Row, step: int, now: float) -> dict[str, Any]:
    seconds = min(step, max(1, int(now) - row["start"]))  # the last point is still filling
    return {
        "time": row["start"],
        **{name: rounded(row[name]) for name in SPEEDS},
        **{name: None if row[name] is None else round(row[name] / seconds, 2) for name in MEANS},
        "kv_usage": rounded(row["kv_usage"]),
        "kv_tokens": row["kv_tokens"],
    }
