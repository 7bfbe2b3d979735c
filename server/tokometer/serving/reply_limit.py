"""Holds a request's whole reply, over all its choices, to --max-reply-tokens."""

from dataclasses import replace

from ..errors import RequestError
from ..generation import Generation
from ..sampling import SamplingParams


def within_reply_limit(
    generation: Generation, prompts: list[list[int]], sampling: SamplingParams, ctx: int, limit: int
) -> Generation:
    """The same request, with a `max_tokens` that fits if it had none. Raises a RequestError if it cannot fit.

    Each generated or echoed token counts once, and once more for each log-probability that comes with it.
    """
    per_token = 1 if sampling.logprobs is None else 2 + sampling.logprobs
    echoed = sum(map(len, prompts)) if generation.echo else 0

    def size(max_tokens: int) -> int:
        generated = sum(min(max_tokens, ctx - len(prompt)) for prompt in prompts)
        return generation.n * (echoed + generated) * per_token

    asked = ctx if generation.max_tokens is None else generation.max_tokens
    if size(asked) <= limit:
        return generation
    if generation.max_tokens is None:
        fitting = (limit // (generation.n * per_token) - echoed) // len(prompts)
        asked = max(1, sampling.min_tokens)
        if fitting >= asked:
            return replace(generation, max_tokens=fitting)
    raise RequestError(
        f"The reply could hold {size(asked)} tokens and log-probabilities over all its choices, and the "
        f"limit is {limit} (--max-reply-tokens); ask for fewer tokens, choices or log-probabilities",
        None,
        "reply_too_large",
    )
