"""One sequence's rules for picking tokens."""

import random
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from tokometer_kernels.interface import Sampling
from tokometer_kernels.memory import upload

from ..sampling import SamplingParams
from .grammar import GrammarState
from .messages import TokenScore

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def score(logits: Tensor, token: int, alternatives: int) -> TokenScore:
    logprobs = logits.log_softmax(-1).nan_to_num_(nan=LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)
    values, tokens = logprobs.topk(min(alternatives, len(logprobs)))
    return TokenScore(token, float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))


def beside(logits: Tensor, numbers: Iterable[float]) -> Tensor:
    return upload(torch.tensor(list(numbers)), logits.device)


class Sampler:
    def __init__(self, params: SamplingParams, prompt: list[int], grammar: GrammarState | None) -> None:
        self.params = params
        self._grammar = grammar
        # One draw for each token, from a generator of its own: the batch cannot change a seeded result.
        self._random = random.Random(params.seed)
        self._draws: list[Sampling] = []  # for the coming tokens
        self._seen = set(prompt) if params.repetition_penalty != 1 else None
        self._counts = Counter[int]() if params.presence_penalty or params.frequency_penalty else None
        budget = params.reasoning_budget
        self._reasoning_left = budget.tokens if budget and budget.open is None else None
        self._reasoning_cut = False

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
        """Apply penalties, biases and the grammar to a row, in place."""
        params = self.params
        if self._seen:
            tokens = beside(logits, self._seen)
            seen, penalty = logits[tokens], params.repetition_penalty
            logits[tokens] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if self._counts:
            counts = beside(logits, self._counts.values())
            logits[beside(logits, self._counts)] -= (
                params.presence_penalty + params.frequency_penalty * counts
            )
        if params.logit_bias:
            logits[beside(logits, params.logit_bias)] += beside(logits, params.logit_bias.values())
        if (budget := params.reasoning_budget) and self._reasoning_left == 0:
            logits[budget.close] = torch.finfo(logits.dtype).max
        elif budget and self._reasoning_cut:  # the model would open or close it again, in its answer
            logits[budget.close] = -torch.inf
            if budget.open is not None:
                logits[budget.open] = -torch.inf
        if self._grammar:
            self._grammar.mask(logits)

    def next_draws(self, ahead: int) -> list[Sampling]:
        """For the next token, and for `ahead` more unless their logits would depend on it."""
        params, count = self.params, 1 + ahead if ahead and not self.adjusts_logits else 1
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
        if budget := self.params.reasoning_budget:
            if token == budget.close:
                self._reasoning_cut, self._reasoning_left = self._reasoning_left == 0, None
            elif self._reasoning_left is not None:
                self._reasoning_left = max(0, self._reasoning_left - 1)
            elif token == budget.open:
                self._reasoning_left = budget.tokens
        if self._grammar:
            self._grammar.advance(token)
