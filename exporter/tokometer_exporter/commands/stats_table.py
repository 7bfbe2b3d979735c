"""The lines that `tokometer stats` prints: speeds from the differences between polls of /v1/stats."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..printing import printable

HEADER_EVERY = 20  # rows
ROW = "{:<11} {:>9} {:>8} {:>9} {:>8} {:>5} {:>4} {:>5} {:>8} {:>5} {:>6} {:>6}"
GROUPS = f"{'':<11} {'tok/s per user':>18} {'tok/s of machine':>18} {'requests':>16} {'choices':>8}"
COLUMNS = ("prefill", "decode", "prefill", "decode", "busy", "run", "wait", "wait", "kv", "done", "failed")
HEADER = f"{GROUPS}\n{ROW.format('', *COLUMNS)}"
CLOCKS = {"engine": "with its own times", "watcher": "with our times", "both": "with its times and ours"}
UNKNOWN = "-"

Counters = dict[str, float]  # a watcher lacks those that its engine does not tell


def counters_of(body: Any) -> Counters:
    requests = body["requests"]
    counters = {name.removesuffix("_total"): value for name, value in requests.items()}
    counters |= {
        f"engine_{name.removesuffix('_total')}": value for name, value in body.get("engine", {}).items()
    }
    if counters.keys() >= {"prompt_tokens", "cached_prompt_tokens"}:
        counters["computed_tokens"] = counters["prompt_tokens"] - counters["cached_prompt_tokens"]
        if "watch" not in body:  # an older server has neither of these
            late = counters.get("late_prompt_tokens", 0)
            counters.setdefault("prefill_tokens", counters["computed_tokens"] - late)
    return counters


@dataclass(frozen=True)
class Poll:
    """One reading of /v1/stats. `at` is the client's monotonic time."""

    at: float
    instance_id: str
    subject: str
    uptime: int
    running: int | None
    waiting: int | None
    waiting_choices: int | None
    kv_usage: float | None
    fault: str | None  # of a watched engine
    counters: Counters

    @classmethod
    def read(cls, body: Any, at: float) -> "Poll":
        """Raises KeyError, TypeError or AttributeError for any other program's answer."""
        requests = body["requests"]
        kv = body.get("kv", {})
        subject = ", ".join(body["models"] if "models" in body else [body["model"]["id"]])
        if watch := body.get("watch"):
            source = f"{watch['engine']}, by {watch['way']}, {CLOCKS.get(watch['timed_by'], '')}"
            subject = f"{subject or 'No model yet'} on {source}"
            kv_usage = kv.get("usage_ratio")
            waiting_choices = None
        else:
            kv_usage = kv["used_pages"] / max(kv["total_pages"], 1)
            waiting_choices = body.get("sequences", requests)["waiting"]
        return cls(
            at,
            body["instance_id"],
            printable(subject),
            body["uptime_s"],
            requests.get("running"),
            requests.get("waiting"),
            waiting_choices,
            kv_usage,
            watch and watch.get("fault"),
            counters_of(body),
        )


def speed(work: Counters, tokens: str, seconds: str) -> str:
    return f"{work[tokens] / work[seconds]:.1f}" if tokens in work and work.get(seconds, 0) > 0 else UNKNOWN


def row(label: str, poll: Poll, work: Counters, seconds: float) -> str:
    busy = UNKNOWN
    if work.keys() >= {"engine_prefill_seconds", "engine_decode_seconds"}:
        # A step is booked when it ends, so a long one can outweigh the interval that it ends in.
        busy = f"{min(1, (work['engine_prefill_seconds'] + work['engine_decode_seconds']) / seconds):.0%}"
    return ROW.format(
        label,
        speed(work, "prefill_tokens", "prefill_seconds"),
        speed(work, "decode_tokens", "decode_seconds"),
        speed(work, "computed_tokens", "engine_prefill_seconds"),
        speed(work, "decode_tokens", "engine_decode_seconds"),
        busy,
        *(
            UNKNOWN if count is None else count
            for count in (poll.running, poll.waiting, poll.waiting_choices)
        ),
        UNKNOWN if poll.kv_usage is None else f"{poll.kv_usage:.0%}",
        work.get("completed", UNKNOWN),
        work.get("failed", UNKNOWN),
    )


class Table:
    """Turns each poll into lines. Counters of two instances are never subtracted."""

    def __init__(self) -> None:
        self._last: Poll | None = None
        self._rows = 0

    def lines(self, poll: Poll) -> Iterator[str]:
        last, self._last = self._last, poll
        if poll.fault and poll.fault != (last and last.fault):
            yield printable(f"The engine is down: {poll.fault}.")
        if last and last.instance_id == poll.instance_id:
            self._rows += 1
            if self._rows % HEADER_EVERY == 0:
                yield HEADER
            gains = {name: value - last.counters.get(name, 0) for name, value in poll.counters.items()}
            yield row(time.strftime("%H:%M:%S"), poll, gains, poll.at - last.at)
            return
        if last:
            yield "The server restarted."
        self._rows = 0
        yield f"{poll.subject}, up {poll.uptime} s"
        yield HEADER
        yield row("since start", poll, poll.counters, max(poll.uptime, 1))
