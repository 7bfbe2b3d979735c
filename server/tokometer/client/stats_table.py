"""The lines that `tokometer stats` prints: speeds from the differences between polls of /v1/stats."""

import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any

HEADER_EVERY = 20  # rows
ROW = "{:<11} {:>9} {:>8} {:>9} {:>8} {:>5} {:>4} {:>5} {:>8} {:>5} {:>6} {:>6}"
GROUPS = f"{'':<11} {'tok/s per user':>18} {'tok/s of machine':>18} {'requests':>16} {'choices':>8}"
COLUMNS = ("prefill", "decode", "prefill", "decode", "busy", "run", "wait", "wait", "kv", "done", "failed")
HEADER = f"{GROUPS}\n{ROW.format('', *COLUMNS)}"


@dataclass(frozen=True)
class Counters:
    computed_prompt_tokens: float
    late_prompt_tokens: float
    decode_tokens: float
    prefill_seconds: float
    decode_seconds: float
    engine_prefill_seconds: float
    engine_decode_seconds: float
    completed: float
    failed: float

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


@dataclass(frozen=True)
class Poll:
    """One reading of /v1/stats. `at` is the client's monotonic time."""

    at: float
    instance_id: str
    model: str
    uptime: int
    running: int
    waiting: int
    waiting_choices: int
    kv_usage: float
    counters: Counters

    @classmethod
    def read(cls, body: Any, at: float) -> "Poll":
        requests = body["requests"]
        engine = body["engine"]
        kv = body["kv"]
        counters = Counters(
            requests["prompt_tokens_total"] - requests["cached_prompt_tokens_total"],
            requests.get("late_prompt_tokens_total", 0),  # an older server has none
            requests["decode_tokens_total"],
            requests["prefill_seconds_total"],
            requests["decode_seconds_total"],
            engine["prefill_seconds_total"],
            engine["decode_seconds_total"],
            requests["completed"],
            requests["failed"],
        )
        return cls(
            at,
            body["instance_id"],
            ", ".join(body.get("models") or [body["model"]["id"]]),
            body["uptime_s"],
            requests["running"],
            requests["waiting"],
            body.get("sequences", requests)["waiting"],
            kv["used_pages"] / max(kv["total_pages"], 1),
            counters,
        )


def speed(tokens: float, seconds: float) -> str:
    return f"{tokens / seconds:.1f}" if seconds > 0 else "-"


def row(label: str, poll: Poll, work: Counters, seconds: float) -> str:
    # A step is booked when it ends, so a long one can outweigh the interval that it ends in.
    busy = min(1, (work.engine_prefill_seconds + work.engine_decode_seconds) / seconds)
    return ROW.format(
        label,
        speed(work.computed_prompt_tokens - work.late_prompt_tokens, work.prefill_seconds),
        speed(work.decode_tokens, work.decode_seconds),
        speed(work.computed_prompt_tokens, work.engine_prefill_seconds),
        speed(work.decode_tokens, work.engine_decode_seconds),
        f"{busy:.0%}",
        poll.running,
        poll.waiting,
        poll.waiting_choices,
        f"{poll.kv_usage:.0%}",
        work.completed,
        work.failed,
    )


class Table:
    """Turns each poll into lines. Counters of two instances are never subtracted."""

    def __init__(self) -> None:
        self._last: Poll | None = None
        self._rows = 0

    def lines(self, poll: Poll) -> Iterator[str]:
        last, self._last = self._last, poll
        if last and last.instance_id == poll.instance_id:
            self._rows += 1
            if self._rows % HEADER_EVERY == 0:
                yield HEADER
            yield row(time.strftime("%H:%M:%S"), poll, poll.counters - last.counters, poll.at - last.at)
            return
        if last:
            yield "The server restarted."
        self._rows = 0
        yield f"{poll.model}, up {poll.uptime} s"
        yield HEADER
        yield row("since start", poll, poll.counters, max(poll.uptime, 1))
