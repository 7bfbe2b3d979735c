"""Writes a report as a table with its findings, or as CSV."""

import csv
import io
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from ..depths import DEPTH_BANDS
from ..explanation import duration
from ..history.report import HEADLINE_PARTS, columns_of
from ..history.rows import BATCH_BANDS
from ..history.users import LEAST_REQUESTS
from ..printing import printable

Json = dict[str, Any]

FORMULA_STARTS = ("=", "+", "-", "@")  # a spreadsheet would run a cell that begins so
PROSE_WIDTH = 100
LIMITS = {"time_to_first_token": "the first token", "token_gap": "the gap between tokens"}


class Column(NamedTuple):
    field: str
    head: tuple[str, str]
    show: Callable[[Any], str] = "{:,}".format
    align: Callable[[str, int], str] = str.rjust


SPEED = "{:,.1f}".format
FIGURES = (
    Column("requests", ("", "requests")),
    Column("failed", ("", "failed")),
    Column("refused", ("", "refused")),
    Column("completion_tokens", ("tokens", "out")),
    Column("prefill_tps", ("prefill", "tok/s"), SPEED),
    Column("decode_tps", ("decode", "tok/s"), SPEED),
    Column("decode_tps_alone", ("decode", "alone"), SPEED),
    Column("mean_batch", ("mean", "batch"), SPEED),
    Column("mean_ttft_seconds", ("first", "token"), duration),
    Column("objectives_met", ("met", "SLO"), "{:.0%}".format),
    Column("main_cause", ("", "most time"), str, str.ljust),
)


def band_names(bounds: Sequence[int]) -> dict[int, str]:
    names = {low: f"{low:,}-{high - 1:,}" if high > low + 1 else str(low) for low, high in pairwise(bounds)}
    return names | {bounds[-1]: f"{bounds[-1]:,}+"}


def as_csv_text(report: Json) -> str:
    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return f"'{printable(value)}" if value.lstrip().startswith(FORMULA_STARTS) else printable(value)

    columns = columns_of(report["by"])
    with io.StringIO() as text:
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows([cell(row[name]) for name in columns] for row in report["rows"])
        return text.getvalue()


def as_table(report: Json) -> str:
    sections = []
    for model, rows in groupby(report["rows"], key=lambda row: row["model"]):
        parts = [[model, *_table(report["by"], list(rows))]]
        if report["by"] == "setup":
            parts.append([_setup(setup) for setup in report["setups"] if _is_listed(setup, report, model)])
            parts.append(
                list(_comparisons([each for each in report["comparisons"] if each["model"] == model]))
            )
        parts += [
            textwrap.wrap(_capacity(each), PROSE_WIDTH)
            for each in report["capacity"]
            if each["model"] == model and each["completion_tokens"] != 0  # 0 if it only embeds or reranks
        ]
        sections += ["\n".join(map(printable, lines)) for lines in parts if lines]
    return "\n\n".join(sections or ["The history has no such requests."]) + "\n"


def _table(by: str, rows: list[Json]) -> Iterator[str]:
    names = {"depth": band_names(DEPTH_BANDS), "batch": band_names(BATCH_BANDS)}.get(by, {})
    head = "day (UTC)" if by == "day" else by
    columns = [Column(by, ("", head), lambda value: str(names.get(value, value)), str.ljust), *FIGURES]
    padded = []
    for column in columns:
        values = [row[column.field] for row in rows]
        cells = [*column.head, *("-" if value is None else column.show(value) for value in values)]
        width = max(map(len, cells))
        padded.append([column.align(cell, width) for cell in cells])
    for line in zip(*padded, strict=True):
        yield "  ".join(line).rstrip()


def _is_listed(setup: Json, report: Json, model: str) -> bool:
    return setup["model"] == model and any(row["setup"] == setup["id"] for row in report["rows"])


def _setup(setup: Json) -> str:
    parts = setup["parts"]
    return f"{setup['id']}: " + ", ".join(f"{name} {parts[name]}" for name in HEADLINE_PARTS if name in parts)


def _comparisons(comparisons: list[Json]) -> Iterator[str]:
    for (before, after), group in groupby(comparisons, key=lambda each: (each["before"], each["after"])):
        phases = list(group)
        changes = (
            f"{name} {old or '-'} -> {new or '-'}" for name, (old, new) in phases[0]["changed"].items()
        )
        yield f"From {before} to {after} ({', '.join(changes)}), at the same depth and batch size:"
        for each in phases:
            yield f"  {each['phase']}: {_verdict(each)}"


def _verdict(comparison: Json) -> str:
    if comparison["verdict"] == "too_few_requests":
        return "too few requests were alike to tell"
    change = comparison["change"]
    evidence = f"{comparison['noise']:.0%}, over {comparison['requests']:,} requests"
    if comparison["verdict"] == "within_noise":
        return f"{change:+z.0%}, which is within the noise of {evidence}"
    return f"{abs(change):.0%} {comparison['verdict']}; the noise is {evidence}"


def _capacity(capacity: Json) -> str:
    users = capacity["users"]
    if users is None:
        return (
            f"To estimate how many users fit, the latest setup ({capacity['setup']}) needs at least "
            f"{LEAST_REQUESTS} completed requests, with replies of more than a few tokens."
        )
    objectives = f"first token in {capacity['slo_ttft']:g} s, {capacity['slo_token_gap']:g} s between tokens"
    request = f"{capacity['prompt_tokens']:,.0f} tokens in, {capacity['completion_tokens']:,.0f} out"
    limit = LIMITS[capacity["limit"]]
    if not users:
        return (
            f"Even one user misses the objectives ({objectives}) with the mean request ({request}): {limit}."
        )
    who = "1 concurrent user meets" if users == 1 else f"{users:,} concurrent users meet"
    text = (
        f"On setup {capacity['setup']}, about {who} the objectives ({objectives}), "
        f"each sending the mean request ({request}) without a pause. The limit is {limit}."
    )
    if users > capacity["largest_batch"]:
        text += f" This is extrapolated: the largest batch seen is {capacity['largest_batch']}."
    return text
