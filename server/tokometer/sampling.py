"""How a sequence's tokens are chosen."""

from dataclasses import dataclass, field
from typing import NamedTuple

WHOLE_CONTEXT = -1  # as a penalty window


class ReasoningBudget(NamedTuple):
    """Forces `close` once this many tokens have followed `open`, or the prompt if that opened it."""

    tokens: int
    open: int | None
    close: int
    label: tuple[int, ...] = ()  # these follow `open`, even before no reasoning, and do not count


class ChannelBudget(NamedTuple):
    """Forces `close` once the messages that start with `header` hold this many tokens, and allows no more."""

    tokens: int
    header: tuple[int, ...]  # the tag before every channel's name, this channel's name, and the tag after it
    close: int  # it ends the other messages too
    started: bool  # the prompt ends inside such a message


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
    suppressed: tuple[int, ...] = ()  # the checkpoint forbids these tokens, whatever a request asks
    grammar: str | None = None  # in llguidance's form
    reasoning_budget: ReasoningBudget | ChannelBudget | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token
