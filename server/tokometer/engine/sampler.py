"""One sequence's rules for picking tokens."""

import random
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokometer_kernels.interface import Sampling

from ..sampling import SamplingParams
from .messages import TokenScore
from .penalties import Penalties
from .reasoning_limits import reasoning_limit
from .tensors import places, to_device

if TYPE_CHECKING:  # benchmarks/gpu.py runs an engine on machines without llguidance
    from .grammar import GrammarState

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def score(logits: Tensor, token: int, alternatives: int) -> TokenScore:
    logprobs = logits.log_softmax(-1).nan_to_num_(nan=LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)
    values, tokens = logprobs.topk(min(alternatives, len(logprobs)))
    return TokenScore(token, float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))


class Sampler:
    """Holds what one sequence's next token depends on, besides the logits. The kernels pick the token.

    For each token the engine calls `next_draws`, then `adjust` if `adjusts_logits`, then `accept`. A draw
    lasts until a token is accepted for it, so the nth token always gets the nth random number.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: list[int],
        grammar: "GrammarState | None",
        stop_tokens: frozenset[int] = frozenset(),
        grammar_ends: frozenset[int] = frozenset(),
    ) -> None:
        """`stop_tokens` end this sequence, and `grammar_ends` are those that its grammar knows as an end."""
        self.params = params
        self._grammar = grammar
        self._stop_tokens = stop_tokens
        self._grammar_ends = grammar_ends
        self._tokens_owed = params.min_tokens if stop_tokens else 0  # before a stop token may come
        # One draw for each token, from a generator of its own: the batch cannot change a seeded result.
        self._random = random.Random(params.seed)
        self._draws: list[Sampling] = []  # for the coming tokens
        self._penalties = Penalties(params, prompt)
        self._reasoning = reasoning_limit(params.reasoning_budget)

    @property
    def adjusts_logits(self) -> bool:
        return bool(
            self._grammar
            or self.params.logit_bias
            or self.params.suppressed
            or self._penalties.active
            or self._tokens_owed
            or (self._reasoning and self._reasoning.active)
        )

    def adjust(self, logits: Tensor) -> None:
        """Apply penalties, biases, the reasoning budget, the grammar and min_tokens to a row, in place."""
        params = self.params
        device = logits.device
        if self._penalties.active:
            self._penalties.apply(logits)
        if params.logit_bias:
            tokens = to_device(params.logit_bias.keys(), device)
            logits[tokens] += to_device(params.logit_bias.values(), device)
        if params.suppressed:
            logits[places(params.suppressed, logits)] = -torch.inf
        if self._reasoning:
            self._reasoning.enforce(logits)
        if self._grammar:
            self._enforce_grammar(self._grammar, logits)
        if self._tokens_owed:
            self._hold_back_stop_tokens(logits)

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
        self._penalties.add(token)
        self._tokens_owed = max(0, self._tokens_owed - 1)
        if self._reasoning:
            self._reasoning.spend(token)
        if self._grammar and token not in self._stop_tokens:
            self._grammar.advance(token)

    def _enforce_grammar(self, grammar: "GrammarState", logits: Tensor) -> None:
        """Wherever the grammar lets the reply end, any of the sequence's stop tokens may end it."""
        unknown_stops = self._stop_tokens - self._grammar_ends
        if not unknown_stops:
            grammar.mask(logits)
            return
        stops = places(unknown_stops, logits)
        unmasked = logits[stops]
        grammar.mask(logits)
        may_end = logits[places(self._grammar_ends, logits)].isfinite().any()
        logits[stops] = torch.where(may_end, unmasked, logits[stops])

    def _hold_back_stop_tokens(self, logits: Tensor) -> None:
        """They stay if nothing else may come, as when a grammar is complete."""
        stops = places(self._stop_tokens, logits)
        held = logits[stops]
        logits[stops] = -torch.inf
        logits[stops] = torch.where(logits.isneginf().all(), held, -torch.inf)
