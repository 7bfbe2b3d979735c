"""Estimates how many users a setup can serve within the objectives. docs/history.md gives the method."""

from bisect import bisect_left
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from ..ledger import Objectives
from .cells import Cells

MOST_USERS = 100_000
LEAST_BATCH_VARIANCE = 0.2  # of the batches seen, below which they show no slope
FIRST_BATCHES = 3  # kernels change their form among these, so their slope says nothing of larger ones
# As the engine paces prompts: beside streams, a chunk takes the longer of this time and this many steps.
STREAMING_STEP_SECONDS = 0.3
STREAMING_STEP_FACTOR = 2

Limit = Literal["time_to_first_token", "token_gap"]


@dataclass(frozen=True)
class MeanRequest:
    preparing_seconds: float
    prefill_seconds: float  # of the engine's time, for its own prompt
    prefill_tokens: float
    decode_tokens: float
    image_seconds: float = 0.0  # a part of `prefill_seconds`

    @property
    def token_seconds(self) -> float:
        """For one token of its prompt."""
        return (self.prefill_seconds - self.image_seconds) / self.prefill_tokens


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
        self._slope_beyond = prompt_token_seconds
        if self.largest_batch > FIRST_BATCHES:
            self._slope_beyond = max(self._slope, prompt_token_seconds)

    def __call__(self, batch: float) -> float:
        seen = min(batch, self.largest_batch)
        fitted = max(self._fastest, self._seconds + self._slope * (seen - self._batch))
        return fitted + self._slope_beyond * (batch - seen)


@dataclass(frozen=True)
class ClosedLoop:
    """Users who each send the mean request, and the next one as soon as it ends.

    Each step gives every stream a token, and computes one chunk of the prompts that wait. So, counted in
    steps, the prompts form one queue, and each user comes back to it after a reply's length.
    """

    request: MeanRequest
    step_time: StepTime
    slots: int  # requests that can run at once
    prefill_chunk: int  # in tokens

    def latencies(self, users: int) -> tuple[float, float]:
        """The mean time to the first token, and the mean gap between tokens."""
        request = self.request
        running = min(users, self.slots)
        first_token, gap = (
            self._among(running) if running > 1 else (request.prefill_seconds, self.step_time(1))
        )
        cycle = first_token + gap * request.decode_tokens
        wait_for_slot = cycle * (users - running) / running
        return request.preparing_seconds + wait_for_slot + first_token, gap

    def _among(self, running: int) -> tuple[float, float]:
        """The same, for requests that all have a slot."""
        request = self.request
        # How many steps a prompt needs, and how many it takes with those ahead of it.
        paced = max(STREAMING_STEP_SECONDS, STREAMING_STEP_FACTOR * self.step_time(running))
        chunk_seconds = min(paced, self.prefill_chunk * request.token_seconds)
        chunks = request.prefill_seconds / chunk_seconds
        steps_to_first_token = queue_response(running, service=chunks, away=request.decode_tokens)

        # The batch holds those who are past their prefill.
        streaming_share = request.decode_tokens / (request.decode_tokens + steps_to_first_token)
        batch = 1 + (running - 1) * streaming_share
        plain_seconds = self.step_time(batch)
        # A chunk reads the weights anyway, so beside it a stream costs what a prompt token does.
        mixed_seconds = chunk_seconds + min(plain_seconds, batch * request.token_seconds)

        # Each user's prompt is computed once in a cycle: before this first token, or during the reply.
        mixed_share = (running * chunks - steps_to_first_token) / request.decode_tokens
        gap = mixed_share * mixed_seconds + (1 - mixed_share) * plain_seconds
        return steps_to_first_token * mixed_seconds + plain_seconds, gap


def queue_response(customers: int, service: float, away: float) -> float:
    """The mean time in a queue whose customers each come back after `away`, by mean value analysis."""
    present = 0.0
    utilisation = 0.0
    for count in range(1, customers + 1):
        ahead = present - utilisation / 2  # the one in service is half done
        response = max(service * (1 + ahead), count * service - away)
        throughput = count / (response + away)
        present = throughput * response
        utilisation = throughput * service
    return response


def estimate(loop: ClosedLoop, objectives: Objectives) -> Capacity:
    def missed(users: int) -> Limit | None:
        first_token, gap = loop.latencies(users)
        if gap > objectives.token_gap:
            return "token_gap"
        return "time_to_first_token" if first_token > objectives.time_to_first_token else None

    users = bisect_left(range(1, MOST_USERS + 1), True, key=lambda users: missed(users) is not None)
    return Capacity(users, missed(users + 1) or "time_to_first_token", round(loop.step_time.largest_batch))
