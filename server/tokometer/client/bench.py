"""Times a server from outside: prefill, decode and concurrency."""

import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any, Literal

import click
import httpx
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.progress import track
from rich.table import Table

from .stream import chunks


@dataclass(frozen=True)
class Case:
    name: str
    streams: int
    prompt_tokens: int
    output_tokens: int
    phase: Literal["prefill", "decode"]


CASES = (
    Case("prefill", 1, 512, 1, "prefill"),
    Case("decode", 1, 16, 64, "decode"),
    Case("decode, 4 streams", 4, 16, 64, "decode"),
    Case("decode, 16 streams", 16, 16, 64, "decode"),
)
WARM_UP = Case("warm-up", 1, 16, 4, "prefill")
PROMPT_TOKEN_IDS = range(10, 250)  # every vocabulary has these


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: round(statistics.median(run[name] for run in runs), 3) for name in runs[0]}


class Benchmark:
    """Times each case by the client's clock, so it works on any OpenAI-compatible server.

    A `local` server has no other clients. Its counters then also tell how near each case came to the
    machine's peak bandwidth and compute.
    """

    def __init__(self, http: httpx.Client, model: str, local: bool) -> None:
        self._http = http
        self._model = model
        self._local = local

    def run(self, rounds: int) -> list[dict[str, Any]]:
        """A row for each case, with the median of each figure over the rounds."""
        self._speed(WARM_UP)
        measured: dict[Case, list[dict[str, float]]] = {case: [] for case in CASES}
        console = Console(stderr=True)
        # It redraws only between runs, so that it takes no core from the server.
        for case in track(CASES * rounds, "Timing", console=console, transient=True, auto_refresh=False):
            measured[case].append(self._measure(case))
        return [asdict(case) | medians(runs) for case, runs in measured.items()]

    def _measure(self, case: Case) -> dict[str, float]:
        if not self._local:
            return {"tokens_per_second": self._speed(case)}
        before = self._counters()
        speed = self._speed(case)
        after = self._counters()

        def gained(name: str) -> float:
            return after[f"tokometer_engine_{name}_total"] - before[f"tokometer_engine_{name}_total"]

        seconds = gained("prefill_seconds") + gained("decode_seconds")
        bandwidth = after["tokometer_ceiling_bytes_per_second"]
        compute = after["tokometer_ceiling_operations_per_second"]
        return {
            "tokens_per_second": speed,
            "bandwidth_share": gained("read_bytes") / seconds / bandwidth,
            "compute_share": gained("operations") / seconds / compute,
        }

    def _counters(self) -> dict[str, float]:
        families = text_string_to_metric_families(self._http.get("/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    def _speed(self, case: Case) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(case.streams) as pool:
            spans = list(pool.map(self._stream, [case] * case.streams))
        first = min(start for start, _ in spans)
        last = max(end for _, end in spans)
        if case.phase == "prefill":
            return case.prompt_tokens / (first - started)
        if last == first:
            raise click.ClickException(
                "the server sent a whole reply in one piece, so its decode cannot be timed"
            )
        # Each stream's first token comes from its prefill.
        return case.streams * (case.output_tokens - 1) / (last - first)

    def _stream(self, case: Case) -> tuple[float, float]:
        """When the first and the last token arrived."""
        body = {
            "model": self._model,
            # A random prompt is in no cache, and a high temperature leaves speculation no repeats to use.
            "prompt": random.choices(PROMPT_TOKEN_IDS, k=case.prompt_tokens),
            "temperature": 2,
            "max_tokens": case.output_tokens,
            "ignore_eos": True,
            "stream_options": {"include_usage": True},
        }
        arrivals: list[float] = []
        usage: dict[str, Any] = {}
        for chunk in chunks(self._http, "/v1/completions", body):
            usage = chunk.get("usage") or usage
            if any(choice.get("text") or choice.get("finish_reason") for choice in chunk["choices"]):
                arrivals.append(time.perf_counter())
        if (made := usage.get("completion_tokens")) != case.output_tokens:
            raise click.ClickException(
                f"the server made {made} tokens, not {case.output_tokens}; it must honour ignore_eos"
            )
        return arrivals[0], arrivals[-1]


def report(model: str, results: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps({"model": model, "results": results}, indent=2))
        return
    shares = [name for name in ("bandwidth_share", "compute_share") if name in results[0]]
    table = Table("case", title=model)
    share_headings = [f"of peak {name.removesuffix('_share')}" for name in shares]
    for heading in ("prompt", "output", "tok/s", "each", *share_headings):
        table.add_column(heading, justify="right")
    for row in results:
        speed = row["tokens_per_second"]
        table.add_row(
            row["name"],
            str(row["prompt_tokens"]),
            str(row["output_tokens"]),
            f"{speed:,.1f}",
            f"{speed / row['streams']:,.1f}",
            *(f"{row[name]:.0%}" for name in shares),
        )
    Console(markup=False).print(table)
