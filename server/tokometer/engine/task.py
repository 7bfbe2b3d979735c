"""What the engine holds for a sequence: a task until it ends, and a batch entry for each step."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from torch import Tensor

from .messages import Progress, Submit
from .sampler import Sampler, score
from .sequence import LONGEST_DRAFT, Chunk, Sequence, SequenceError

if TYPE_CHECKING:  # benchmarks/gpu.py runs an engine on machines without llguidance
    from .grammar import Grammars, GrammarState


class Task:
    """All that the engine holds for one sequence.

    Thousands may wait, so until `begin` a task has nothing of its own that grows with its prompt.
    """

    sampler: Sampler  # once it has begun

    def __init__(self, order: Submit, images_see_ahead: bool = False) -> None:
        self.order = order
        self.sequence = Sequence(
            order.sequence,
            order.prompt,
            order.cache_scope,
            order.score_prompt,
            key=order.key,
            request=order.request,
            held=order.sampling.grammar is not None,
            images=order.images,
            unsplit=tuple(range(image.start, image.end) for image in order.images if images_see_ahead),
        )
        self.begun = False
        self.grammar: GrammarState | None = None

    def begin(self, grammars: "Grammars | None") -> None:
        order = self.order
        self.begun = True
        self.sequence.tokens = list(order.prompt)  # it grows, and other choices share the prompt
        if grammars and order.sampling.grammar:
            self.grammar = grammars.start(order.sampling.grammar)
        grammar_ends = grammars.stop_tokens if grammars else frozenset[int]()
        self.sampler = Sampler(order.sampling, order.prompt, self.grammar, order.stop_tokens, grammar_ends)

    def can_sample(self, deadline: float) -> bool:
        """A grammar's mask is made elsewhere. This waits for it, up to a monotonic time."""
        return self.grammar is None or self.grammar.ready(max(0.0, deadline - time.monotonic()))

    def end(self) -> None:
        if self.grammar:
            self.grammar.close()

    @property
    def tokens_left(self) -> int:
        return self.sequence.prompt_length + self.order.max_tokens - len(self.sequence.tokens)

    @property
    def longest_draft(self) -> int:
        return min(self.tokens_left - 1, LONGEST_DRAFT)  # one token needs no draft


@dataclass(slots=True)
class BatchEntry:
    """One sequence's part in one step. It turns its rows of the step's logits into `progress`.

    A row predicts the token after its own. The entry uses its rows in order, and has one of these sets:

    - if its prompt is being scored, a row for each prompt token that is computed for the first time;
    - otherwise, if its chunk reaches the sequence's last token, a row for that and for each draft token;
    - otherwise none.
    """

    task: Task
    chunk: Chunk
    progress: Progress
    logit_rows: int
    next_row: int  # within the step's logits

    @classmethod
    def begin(cls, task: Task, chunk: Chunk, first_row: int) -> Self:
        sequence = task.sequence
        progress = chunk.progress()
        if sequence.score_prompt and progress.prompt_tokens:
            logit_rows = progress.prompt_tokens
        elif chunk.end == len(sequence.tokens):
            logit_rows = 1 + len(chunk.drafts)
        else:
            logit_rows = 0
        return cls(task, chunk, progress, logit_rows, first_row)

    @property
    def wants_token(self) -> bool:
        """Whether its next row is one to sample from."""
        if self.progress.finish:
            return False
        sampled = self.progress.tokens
        if sampled:  # the next row was computed from the draft, so it is valid only while that is right
            return sampled == self.chunk.drafts[: len(sampled)]
        return self.chunk.end == len(self.task.sequence.tokens)

    def read_prompt(self, logits: Tensor) -> None:
        """Use up the rows that predict prompt tokens. A sequence that asked for no output ends with them."""
        sequence = self.task.sequence
        if sequence.score_prompt and self.progress.prompt_tokens:
            alternatives = self.task.sampler.params.logprobs or 0
            for token in sequence.tokens[sequence.reached + 1 : self.chunk.end + 1]:
                self.progress.prompt_scores.append(score(logits[self.next_row], token, alternatives))
                self.next_row += 1
        if not self.task.tokens_left and self.chunk.end == len(sequence.tokens):
            self.progress.finish = "length"

    def adjust(self, row: Tensor) -> None:
        """Apply the sampler's penalties, biases and grammar to a copy of the next row."""
        try:
            self.task.sampler.adjust(row)
        except SequenceError as error:
            self._fail(error)

    def accept(self, tokens: list[int], logits: Tensor) -> None:
        """Take the tokens that were sampled from its next rows, as far as they are valid."""
        if self.progress.finish:  # `adjust` failed
            return
        try:
            self._append(tokens[0], logits)
            for token in tokens[1:]:
                # These rows were sampled as they stood. If one now needs adjusting, it is sampled again.
                if not self.wants_token or self.task.sampler.adjusts_logits:
                    break
                self._append(token, logits)
        except SequenceError as error:
            self._fail(error)

    def _append(self, token: int, logits: Tensor) -> None:
        task = self.task
        progress = self.progress
        if token < 0:  # the kernels found nothing to pick
            raise SequenceError("the model's logits were not finite")
        task.sampler.accept(token)
        task.sequence.tokens.append(token)
        progress.tokens.append(token)
        if task.sampler.params.logprobs is not None:
            progress.scores.append(score(logits[self.next_row], token, task.sampler.params.logprobs))
        self.next_row += 1
        if token in task.order.stop_tokens:
            progress.finish = "stop"
        elif not task.tokens_left:
            progress.finish = "length"

    def _fail(self, error: SequenceError) -> None:
        self.progress.finish = "failed"
        self.progress.error = str(error)
