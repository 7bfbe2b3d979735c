"""The speeds of a setup's plain steps, in cells of nearly the same depth and rows."""

import math
import sqlite3
from typing import NamedTuple

from ..records import Phase

CELLS = """
    SELECT
        depth_bin,
        rows_bin,
        sum(requests) AS requests,
        sum(log_speed) AS log_speed,
        sum(log_speed_squared) AS log_speed_squared,
        sum(log_depth) AS log_depth,
        sum(log_rows) AS log_rows
    FROM cells WHERE setup = ? AND phase = ? AND day >= ?
    GROUP BY depth_bin, rows_bin
"""


class Cell(NamedTuple):
    """Means over its requests. They are of logarithms, since a speed varies by factors."""

    requests: int
    log_speed: float  # of rows a second
    log_depth: float
    log_rows: float
    squared_deviations: float  # of the log speeds from their mean, summed

    @property
    def rows(self) -> float:
        return math.exp(self.log_rows)

    @property
    def step_seconds(self) -> float:
        """Of a decode cell, whose rows are those of one step."""
        return math.exp(self.log_rows - self.log_speed)


Cells = dict[tuple[int, int], Cell]  # by the bins of depth and rows


def read_cells(connection: sqlite3.Connection, setup: str, phase: Phase, first_day: str) -> Cells:
    cells = {}
    for row in connection.execute(CELLS, [setup, phase, first_day]):
        requests = row["requests"]
        cells[row["depth_bin"], row["rows_bin"]] = Cell(
            requests,
            log_speed=row["log_speed"] / requests,
            log_depth=row["log_depth"] / requests,
            log_rows=row["log_rows"] / requests,
            squared_deviations=max(0.0, row["log_speed_squared"] - row["log_speed"] ** 2 / requests),
        )
    return cells
