"""Distributions, each bucket with the last request that fell into it."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

# From a GPU's millisecond to a laptop's ten minutes, and closest where token gaps lie.
SECONDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5),
    *(1, 2.5, 5, 10, 20, 40, 80, 160, 300, 600),
)
TOKENS = tuple(2**power for power in range(19))
SEQUENCES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)


class Example(NamedTuple):
    """What becomes a bucket's exemplar."""

    labels: dict[str, str]
    value: float
    at: float  # on the ledger's clock


class Histogram:
    """Counts for each bucket, not cumulative. A bound is inclusive, and the last bucket has none."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.examples: list[Example | None] = [None] * len(self.counts)
        self.sum = 0.0

    def observe(
        self, value: float, labels: dict[str, str] | None = None, at: float = 0, times: int = 1
    ) -> None:
        bucket = bisect_left(self.bounds, value)
        self.counts[bucket] += times
        self.sum += value * times
        if labels:
            self.examples[bucket] = Example(labels, value, at)


@dataclass
class Histograms:
    time_to_first_token: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    queue: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    prefill: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    decode: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    token_gap: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    duration: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    prompt_length: Histogram = field(default_factory=lambda: Histogram(TOKENS))
    output_length: Histogram = field(default_factory=lambda: Histogram(TOKENS))
    batch_size: Histogram = field(default_factory=lambda: Histogram(SEQUENCES))
