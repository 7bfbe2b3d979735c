"""Estimates how many users a setup can serve within the objectives. docs/history.md gives the method."""

from bisect import bisect_left
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from ..ledger import Objectives
from .cells import Cells

MOST_USERS = 100_000
LEAST_BATCH_VARIANCE = 0.2  # of the batches seen, below which they show no slope
BATCH_ITERATIONS = 5

Limit = Literal["time_to_first_token", "token_gap"]


@dataclass(frozen=True)
class MeanRequest:
    preparing_seconds: float
    prefill_seconds: float  # of the engine's time, for its own prompt
    prefill_tokens: float
    decode_tokens: float


class Capacity(NamedTuple):
    users: int
    limit: Limit  # the objective that one more would miss
    largest_batch: int  # that has been seen; for more users, the step's time is extrapolated


class StepTime:
    """The seconds of a decode step, as a line over its batch size that is fitted to the steps seen.

    Beyond the largest batch seen, one more sequence costs at least what one more prompt token does.
    """

    def __init__(self, decode: Cells, prompt_token_seconds: float) -> None:
        weights = [cell.requests for cell in decode.values()]
        batches = [cell.rows for cell in decode.values()]
        seconds = [cell.step_seconds for cell in decode.values()]
        self.largest_batch = max(batches)
        self._batch = fmean(batches, weights)
        self._seconds = fmean(seconds, weights)
        self._fastest = min(seconds)
        variance = fmean([(batch - self._batch) ** 2 for batch in batches], weights)
        products = [(batch - self._batch) * each for batch, each in zip(batches, seconds, strict=True)]
        self._slope = prompt_token_seconds
        if variance >= LEAST_BATCH_VARIANCE:
            self._slope = max(0.0, fmean(products, weights) / variance)
        self._slope_beyond = max(self._slope, prompt_token_seconds)

    def __call__(self, batch: float) -> float:
        seen = min(batch, self.largest_batch)
        fitted = max(self._fastest, self._seconds + self._slope * (seen - self._batch))
        return fitted + self._slope_beyond * (batch - seen)


@dataclass(frozen=True)
class ClosedLoop:
    """Users who each send the mean request, and the next one as soon as it ends."""

    request: MeanRequest
    step_time: StepTime
    slots: int  # requests that can run at once

    def latencies(self, users: int) -> tuple[float, float]:
        """The mean time to the first token, and the mean gap between tokens."""
        running = min(users, self.slots)
        prefill = self.request.prefill_seconds
        decode = self._decode_seconds(running)
        cycle = running * prefill + decode  # prompts are computed in turn, and replies side by side
        prefill_share = prefill / (prefill + decode)  # others' prompts delay both phases alike
        wait_for_slot = cycle * (users - running) / running
        first_token = self.request.preparing_seconds + wait_for_slot + cycle * prefill_share
        return first_token, cycle * (1 - prefill_share) / self.request.decode_tokens

    def _decode_seconds(self, running: int) -> float:
        """A reply's own time. It depends on the batch, which holds those who are past their prefill."""
        batch = float(running)
        for _ in range(BATCH_ITERATIONS):
            decode = self.request.decode_tokens * self.step_time(batch)
            batch = max(1.0, running * decode / (self.request.prefill_seconds + decode))
        return decode


def estimate(request: MeanRequest, decode: Cells, slots: int, objectives: Objectives) -> Capacity:
    step_time = StepTime(decode, request.prefill_seconds / request.prefill_tokens)
    loop = ClosedLoop(request, step_time, slots)

    def missed(users: int) -> Limit | None:
        first_token, gap = loop.latencies(users)
        if gap > objectives.token_gap:
            return "token_gap"
        return "time_to_first_token" if first_token > objectives.time_to_first_token else None

    users = bisect_left(range(1, MOST_USERS + 1), True, key=lambda users: missed(users) is not None)
    return Capacity(users, missed(users + 1) or "time_to_first_token", round(step_time.largest_batch))
