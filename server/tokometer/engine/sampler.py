"""One sequence's rules for picking tokens."""

import random
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokometer_kernels.interface import Sampling
from tokometer_kernels.memory import upload

from ..sampling import ReasoningBudget, SamplingParams
from .messages import TokenScore

if TYPE_CHECKING:  # benchmarks/gpu.py runs an engine on machines without llguidance
    from .grammar import GrammarState

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def score(logits: Tensor, token: int, alternatives: int) -> TokenScore:
    logprobs = logits.log_softmax(-1).nan_to_num_(nan=LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)
    values, tokens = logprobs.topk(min(alternatives, len(logprobs)))
    return TokenScore(token, float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))


def to_device(numbers: Iterable[float], device: torch.device) -> Tensor:
    return upload(torch.tensor(list(numbers)), device)


class Sampler:
    """Holds what one sequence's next token depends on, besides the logits. The kernels pick the token.

    For each token the engine calls `next_draws`, then `adjust` if `adjusts_logits`, then `accept`. A draw
    lasts until a token is accepted for it, so the nth token always gets the nth random number.
    """

    def __init__(self, params: SamplingParams, prompt: list[int], grammar: "GrammarState | None") -> None:
        self.params = params
        self._grammar = grammar
        # One draw for each token, from a generator of its own: the batch cannot change a seeded result.
        self._random = random.Random(params.seed)
        self._draws: list[Sampling] = []  # for the coming tokens
        self._seen = set(prompt) if params.repetition_penalty != 1 else None
        self._counts = Counter[int]() if params.presence_penalty or params.frequency_penalty else None
        budget = params.reasoning_budget
        # None outside reasoning. A budget has no opening token if the prompt has opened the reasoning.
        self._reasoning_left = budget.tokens if budget and budget.open is None else None
        self._reasoning_cut = False  # the budget ran out, and the reasoning has been closed

    @property
    def adjusts_logits(self) -> bool:
        return bool(
            self._grammar
            or self.params.logit_bias
            or self._seen
            or self._counts
            or self._reasoning_left == 0
            or self._reasoning_cut
        )

    def adjust(self, logits: Tensor) -> None:
        """Apply penalties, biases, the reasoning budget and the grammar to a row, in place."""
        params = self.params
        device = logits.device
        if self._seen:
            tokens = to_device(self._seen, device)
            seen = logits[tokens]
            penalty = params.repetition_penalty
            logits[tokens] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if self._counts:
            tokens = to_device(self._counts.keys(), device)
            counts = to_device(self._counts.values(), device)
            logits[tokens] -= params.presence_penalty + params.frequency_penalty * counts
        if params.logit_bias:
            tokens = to_device(params.logit_bias.keys(), device)
            logits[tokens] += to_device(params.logit_bias.values(), device)
        if params.reasoning_budget:
            self._enforce_budget(params.reasoning_budget, logits)
        if self._grammar:
            self._grammar.mask(logits)

    def next_draws(self, ahead: int) -> list[Sampling]:
        """The draw for the next token, and for `ahead` more unless their logits would depend on it."""
        params = self.params
        count = 1 + ahead if ahead and not self.adjusts_logits else 1
        while len(self._draws) < count:
            draw = self._random.random()
            self._draws.append(Sampling(params.temperature, params.top_k, params.top_p, params.min_p, draw))
        return self._draws[:count]

    def accept(self, token: int) -> None:
        del self._draws[:1]
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1
        if self.params.reasoning_budget:
            self._spend_budget(self.params.reasoning_budget, token)
        if self._grammar:
            self._grammar.advance(token)

    def _enforce_budget(self, budget: ReasoningBudget, logits: Tensor) -> None:
        if self._reasoning_left == 0:
            logits[budget.close] = torch.finfo(logits.dtype).max
        elif self._reasoning_cut:  # the model would open or close it again, in its answer
            logits[budget.close] = -torch.inf
            if budget.open is not None:
                logits[budget.open] = -torch.inf

    def _spend_budget(self, budget: ReasoningBudget, token: int) -> None:
        if token == budget.close:
            self._reasoning_cut = self._reasoning_left == 0
            self._reasoning_left = None
        elif self._reasoning_left is not None:
            self._reasoning_left = max(0, self._reasoning_left - 1)
        elif token == budget.open:
            self._reasoning_left = budget.tokens
