"""How a sequence's tokens are chosen."""

from dataclasses import dataclass, field
from typing import NamedTuple

WHOLE_CONTEXT = -1  # as a penalty window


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
    penalty_window: int | None = None  # how many of the last tokens the penalties look at; see Penalties
    min_tokens: int = 0  # no stop token is picked before the reply has this many
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    grammar: str | None = None  # in llguidance's form
    reasoning_budget: ReasoningBudget | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token
