"""Sizes prefill chunks, and prices drafts, from how long steps have taken."""

import math
from collections import deque
from collections.abc import Callable

from tokometer_exporter.records import Step, ratio

from .peaks import Peaks
from .scheduler import Budget

SMALLEST_CHUNK = 8
CHUNK_MULTIPLE = 16
LEAST_ROUNDED_CHUNK = 80
STREAMING_STEP_SECONDS = 0.3  # a step is a token gap for every stream that is running
QUIET_STEP_SECONDS = 0.5  # with no stream, it only delays hang-ups and new arrivals
LONGEST_QUIET_STEP_SECONDS = 2.0
# A slow model's steps are longer, by these multiples of what a step takes without any prefill.
STREAMING_STEP_FACTOR = 2  # prompts get as much time as streams
QUIET_STEP_FACTOR = 20  # reading the weights again costs a prompt little
LEAST_QUIET_STEP_FACTOR = 4

FIRST_SHARE_OF_PEAK = 0.7  # of the compute peak, until a prefill has been timed
SLOWNESS_STEPS = 3  # the best of these counts, so that one interrupted step does not
PLAIN_STEPS = 3  # likewise, of the steps that drafts are priced against
LEAST_PLAIN_STEPS = 2
PLAIN_STEP_LIFE = 48  # after so many steps with drafts, the time of one without is measured again
DRAFT_COST_SMOOTHING = 0.1  # the weight of the newest step in the cost of a draft's row
DRAFT_COST_DECAY = 0.99  # at each step without drafts, so that one slow step does not end drafting for good

# The bytes read and the operations of a step that computes one token, at this position.
TokenCost = Callable[[int], tuple[int, int]]


class Pacer:
    """Observes every step, and estimates from them what the next one can afford.

    It keeps a step near a target time by limiting its prompt tokens, and it tells drafters what a row costs.
    Until it has seen a step, it goes by the model's shapes and the machine's peaks.
    """

    def __init__(self, largest_chunk: int, token_cost: TokenCost, peaks: Peaks) -> None:
        self._largest_chunk = largest_chunk
        self._token_cost = token_cost
        self._peaks = peaks
        self._weight_bytes, self._row_operations = token_cost(0)
        self._operation_seconds = 1 / (FIRST_SHARE_OF_PEAK * peaks.operations_per_second)  # in prefill
        self._slowness = deque([1.0], maxlen=SLOWNESS_STEPS)  # of decode steps, against the peaks
        self._last_step = Step(0.0)
        self._best_token_seconds = math.inf
        # The last steps that only decoded, without drafts. All had the same number of sequences.
        self._plain_seconds: deque[float] = deque(maxlen=PLAIN_STEPS)
        self._plain_sequences = 0
        self._steps_since_plain = 0
        self._draft_row_seconds = 0.0

    def observe(self, step: Step, depth: int = 0) -> None:
        """`depth` is the mean position of its prompt tokens."""
        self._last_step = step
        if step.prefill_tokens >= SMALLEST_CHUNK:
            # This charges a step's fixed cost to its tokens, so budgets approach the target from below.
            _, operations = self._token_cost(depth)
            self._operation_seconds = step.seconds / (step.prefill_tokens * operations)
        if step.prefill_tokens <= SMALLEST_CHUNK:  # while prompts keep coming, no step only decodes
            rows = step.prefill_tokens + step.decode_tokens
            self._slowness.append(step.seconds / self._seconds_at_peak(step.bytes_read, rows))
        if not step.prefill_tokens:
            self._observe_decode(step)
        token_seconds = step.seconds / (step.prefill_tokens + step.decode_tokens)
        self._best_token_seconds = min(self._best_token_seconds, token_seconds)

    def prefill_budget(self, streaming: bool) -> Budget:
        """For the next step. `streaming` says that it also decodes."""
        seconds = self._streaming_seconds() if streaming else self._quiet_seconds()
        affordable = ratio(seconds, self._operation_seconds)

        def tokens_at(position: int) -> int:
            _, operations = self._token_cost(position)
            tokens = int(affordable / operations)
            if tokens >= LEAST_ROUNDED_CHUNK:  # the runner records a forward pass for each new size
                tokens -= tokens % CHUNK_MULTIPLE
            return min(self._largest_chunk, max(SMALLEST_CHUNK, tokens))

        return tokens_at

    def row_cost(self) -> float:
        """What one more row adds to a decode step, as a fraction of the step."""
        row_seconds = max(self._best_token_seconds, self._draft_row_seconds)
        return ratio(row_seconds, min(self._plain_seconds, default=0.0))

    def steps_per_second(self, sequences: int) -> float:
        """Of those that decode this many, without drafts. Infinite unless that has lately been measured."""
        measured = sequences == self._plain_sequences and len(self._plain_seconds) >= LEAST_PLAIN_STEPS
        if not measured or self._steps_since_plain >= PLAIN_STEP_LIFE:
            return math.inf
        return ratio(1, min(self._plain_seconds))

    def _streaming_seconds(self) -> float:
        decoding = min(self._slowness) * self._decode_seconds_at_peak()
        return max(STREAMING_STEP_SECONDS, STREAMING_STEP_FACTOR * decoding)

    def _quiet_seconds(self) -> float:
        reading = min(self._slowness) * self._seconds_at_peak(self._weight_bytes, rows=1)
        longest = max(LONGEST_QUIET_STEP_SECONDS, LEAST_QUIET_STEP_FACTOR * reading)
        return min(longest, max(QUIET_STEP_SECONDS, QUIET_STEP_FACTOR * reading))

    def _decode_seconds_at_peak(self) -> float:
        return self._seconds_at_peak(self._last_step.bytes_read, self._last_step.decode_tokens)

    def _seconds_at_peak(self, bytes_read: int, rows: int) -> float:
        return self._peaks.seconds_for(bytes_read, rows * self._row_operations)

    def _observe_decode(self, step: Step) -> None:
        """A draft's row can cost far more than a prompt's, as when it reads experts of its own."""
        if not step.drafted_tokens:
            self._observe_plain(step)
        elif step.sequences == self._plain_sequences:
            self._steps_since_plain += 1
            plain = min(self._plain_seconds)
            row_seconds = min((step.seconds - plain) / step.drafted_tokens, plain)
            self._draft_row_seconds += DRAFT_COST_SMOOTHING * (row_seconds - self._draft_row_seconds)

    def _observe_plain(self, step: Step) -> None:
        if step.sequences != self._plain_sequences:
            self._plain_seconds.clear()
        self._plain_seconds.append(step.seconds)
        self._plain_sequences = step.sequences
        self._steps_since_plain = 0
        self._draft_row_seconds *= DRAFT_COST_DECAY
