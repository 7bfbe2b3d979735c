"""Times a model through the engine, on random prompts."""

import gc
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tests.support.engines import Bench, order
from tokometer.engine.sequence import pages_for

Rates = tuple[float, float]  # tokens a second, and bytes or operations a second


@dataclass(frozen=True)
class Workload:
    prefill: int = 4096
    streams: int = 64
    prompt: int = 128
    output: int = 256
    repeats: int = 3
    warm_ups: int = 1
    calls: int = 20  # of attention, timed together


class Timer:
    """Each measure raises RuntimeError if a sequence fails, as it does when its logits are not finite."""

    def __init__(self, work: Workload, vocabulary: int) -> None:
        self._work = work
        self._vocabulary = vocabulary
        self._random = random.Random(0)

    def engine(self, model: Any, **options: Any) -> Bench:
        work = self._work
        pages = work.streams * pages_for(work.prompt + work.output) + pages_for(work.prefill + 1)
        gc.collect()  # the last engine's caches
        return Bench(model, pages, max_batch=work.streams, prefill_chunk=work.prefill, **options)

    def prompts(self, count: int, length: int) -> list[list[int]]:
        """Always new ones, which the prefix cache cannot help with."""
        return [self._random.choices(range(self._vocabulary), k=length) for _ in range(count)]

    def generate(self, bench: Bench, streams: int, prompt: int, output: int) -> None:
        orders = [order(number, each, output) for number, each in enumerate(self.prompts(streams, prompt))]
        for *_, last in bench.run(*orders):
            if last.error:
                raise RuntimeError(last.error)

    def decode(self, bench: Bench) -> Rates:
        """From the first token to the last, with all of the host's time."""
        self.generate(bench, 1, self._work.prompt, self._work.output)
        sampling = [each for each in bench.reports if any(own.tokens for own in each.progress)]
        first, *others = sampling
        seconds = others[-1].at - first.at
        return (self._work.output - 1) / seconds, sum(each.step.bytes_read for each in others) / seconds

    def prefill(self, bench: Bench) -> Rates:
        self.generate(bench, 1, self._work.prefill, 1)
        steps = [report.step for report in bench.reports if report.step]
        seconds = sum(step.seconds for step in steps)
        return self._work.prefill / seconds, sum(step.operations for step in steps) / seconds

    def median(self, measure: Callable[[Any], Rates], engine: Any) -> Rates:
        for _ in range(self._work.warm_ups):
            measure(engine)
        return statistics.median_low(measure(engine) for _ in range(self._work.repeats))
