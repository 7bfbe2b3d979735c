"""Sizes prefill chunks, and prices drafts, from how long steps have taken."""

from tokometer_exporter.records import Step, ratio

SMALLEST_CHUNK = 8
STREAMING_STEP_SECONDS = 0.3  # a step is a token gap for every stream that is running
QUIET_STEP_SECONDS = 2.0  # with no stream, it only delays hang-ups and new arrivals
DRAFT_COST_SMOOTHING = 0.1  # the weight of the newest step in the cost of a draft's row
DRAFT_COST_DECAY = 0.99  # at each step without drafts, so that one slow step does not end drafting for good


class Pacer:
    """Observes every step, and estimates from them what the next one can afford.

    It keeps a step near a target time by limiting its prompt tokens, and it tells drafters what a row costs.
    """

    def __init__(self, largest_chunk: int) -> None:
        self._largest_chunk = largest_chunk
        self._prefill_token_seconds = 0.0
        self._best_token_seconds = float("inf")
        self._plain_step = Step(0.0)  # the last one that only decoded, without drafts
        self._draft_row_seconds = 0.0

    def observe(self, step: Step) -> None:
        if step.prefill_tokens >= SMALLEST_CHUNK:
            # This charges a step's fixed cost to its tokens, so budgets approach the target from below.
            self._prefill_token_seconds = step.seconds / step.prefill_tokens
        elif not step.prefill_tokens:
            self._observe_decode(step)
        token_seconds = step.seconds / (step.prefill_tokens + step.decode_tokens)
        self._best_token_seconds = min(self._best_token_seconds, token_seconds)

    def prefill_budget(self, streaming: bool) -> int:
        """How many prompt tokens the next step may compute. `streaming` says that it also decodes."""
        if not self._prefill_token_seconds:
            return self._largest_chunk
        seconds = STREAMING_STEP_SECONDS if streaming else QUIET_STEP_SECONDS
        return min(self._largest_chunk, max(SMALLEST_CHUNK, int(seconds / self._prefill_token_seconds)))

    def row_cost(self) -> float:
        """What one more row adds to a decode step, as a fraction of the step."""
        return ratio(max(self._best_token_seconds, self._draft_row_seconds), self._plain_step.seconds)

    def _observe_decode(self, step: Step) -> None:
        """A draft's row can cost far more than a prompt's, as when it reads experts of its own."""
        if not step.drafted_tokens:
            self._plain_step = step
            self._draft_row_seconds *= DRAFT_COST_DECAY
        elif step.sequences == self._plain_step.sequences:
            row_seconds = (step.seconds - self._plain_step.seconds) / step.drafted_tokens
            row_seconds = min(row_seconds, self._plain_step.seconds)
            self._draft_row_seconds += DRAFT_COST_SMOOTHING * (row_seconds - self._draft_row_seconds)
