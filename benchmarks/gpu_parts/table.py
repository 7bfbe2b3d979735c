"""The table that the benchmark prints."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

VERDICTS = {True: "yes", False: "NO", None: ""}


class Row(NamedTuple):
    name: str
    measured: str
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        return f"| {self.name} | {self.measured} | {self.target} | {VERDICTS[self.met]} |"


class Table:
    """Shows each row on stderr as it is measured, so that a run that is killed still gives figures."""

    def __init__(self) -> None:
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        self.rows.append(row)
        print(row, file=sys.stderr, flush=True)

    def extend(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.add(row)

    def __str__(self) -> str:
        return "\n".join(["| | measured | target | met |", "| --- | --- | --- | --- |", *map(str, self.rows)])
