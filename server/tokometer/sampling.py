"""How a sequence's tokens are chosen."""

from dataclasses import dataclass, field
from typing import NamedTuple


class ReasoningBudget(NamedTuple):
    """Forces `close` once this many tokens have followed `open`, or the prompt if that opened it."""

    tokens: int
    open: int | None
    close: int


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """A request's settings, laid over the checkpoint's. The defaults leave the distribution as it is."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    grammar: str | None = None  # in llguidance's form
    reasoning_budget: ReasoningBudget | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token
