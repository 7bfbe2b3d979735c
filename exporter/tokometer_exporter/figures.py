"""What a watched engine tells of one request. It tells less than our own, so any figure may be None."""

from dataclasses import asdict, dataclass, replace
from typing import Literal, Self

TimedBy = Literal["engine", "watcher"]

# Each speed's numerator and denominator.
PAIRS = (("prefill_tokens", "prefill_seconds"), ("decode_tokens", "decode_seconds"))


@dataclass(frozen=True, slots=True)
class Figures:
    """Tokens and seconds in the meanings of docs/accounting.md, whatever the engine calls them."""

    prompt_tokens: int | None = None
    cached_prompt_tokens: int | None = None
    prefill_tokens: int | None = None
    completion_tokens: int | None = None
    decode_tokens: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    queue_seconds: float | None = None
    prefill_seconds: float | None = None
    decode_seconds: float | None = None

    def told(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def countable(self) -> dict[str, float]:
        """What a sum may gain. Tokens without their seconds, or the reverse, would falsify its speed."""
        told = self.told()
        unpaired = {name for pair in PAIRS for name in pair if not told.keys() >= set(pair)}
        return {name: value for name, value in told.items() if name not in unpaired}

    def derived(self, choices: int = 1) -> Self:
        """With the tokens of the two speeds, where the others give them: no cached token, no first token."""
        prefill = self.prefill_tokens
        if prefill is None and self.prompt_tokens is not None and self.cached_prompt_tokens is not None:
            prefill = max(0, self.prompt_tokens - self.cached_prompt_tokens)
        decode = self.decode_tokens
        if decode is None and self.completion_tokens is not None and self.decode_seconds is not None:
            decode = max(0, self.completion_tokens - choices)
        return replace(self, prefill_tokens=prefill, decode_tokens=decode)


@dataclass(frozen=True, slots=True)
class Watched:
    """Marks a request that another engine served."""

    engine: str
    timed_by: TimedBy  # whose clock gave its prefill and decode seconds
    figures: Figures
