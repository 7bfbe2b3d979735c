"""Compares two setups' speeds like for like. docs/history.md gives the method."""

import math
from statistics import fmean
from typing import Literal, NamedTuple

from .cells import Cells

LEAST_REQUESTS = 5  # of each setup, in the cells that both have
LEAST_REPEATS = 4  # requests beyond the first in their cells, without which there is no scatter to see
LEAST_DRIFT = 0.05  # a machine drifts by this much between two runs, however steady each is
STANDARD_ERRORS = 2
RUN_REQUESTS = 100  # so many in a row may share a busy or a quiet spell of the machine's

Verdict = Literal["slower", "faster", "within_noise", "too_few_requests"]


class Comparison(NamedTuple):
    verdict: Verdict
    requests: int  # that were compared, of both setups
    change: float | None = None  # -0.25 is a quarter slower
    noise: float | None = None  # a change in the same direction must be larger than this


def compare(before: Cells, after: Cells) -> Comparison:
    """Only cells that both setups have count, so a change in the traffic is no change in speed."""
    pairs = [(before[place], after[place]) for place in before.keys() & after.keys()]
    earlier = sum(old.requests for old, _ in pairs)
    later = sum(new.requests for _, new in pairs)
    repeats = earlier + later - 2 * len(pairs)
    if min(earlier, later) < LEAST_REQUESTS or repeats < LEAST_REPEATS:
        return Comparison("too_few_requests", earlier + later)

    weights = [1 / (1 / old.requests + 1 / new.requests) for old, new in pairs]  # each pair's precision
    difference = fmean([new.log_speed - old.log_speed for old, new in pairs], weights)
    scatter = math.sqrt(sum(old.squared_deviations + new.squared_deviations for old, new in pairs) / repeats)
    standard_error = scatter / math.sqrt(sum(weights))
    # Traffic may still differ within a cell. A speed changes at most in proportion to the depth or the rows.
    deeper = fmean([new.log_depth - old.log_depth for old, new in pairs], weights)
    wider = fmean([new.log_rows - old.log_rows for old, new in pairs], weights)
    runs = max(1.0, min(earlier, later) / RUN_REQUESTS)
    drift = max(scatter / math.sqrt(runs), LEAST_DRIFT)
    margin = drift + STANDARD_ERRORS * standard_error + abs(deeper) + abs(wider)

    verdict: Verdict = "within_noise"
    if abs(difference) > margin:
        verdict = "faster" if difference > 0 else "slower"
    noise = abs(math.expm1(math.copysign(margin, difference)))
    return Comparison(verdict, earlier + later, change=math.expm1(difference), noise=noise)
