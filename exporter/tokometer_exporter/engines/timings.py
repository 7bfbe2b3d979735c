"""Reads the `timings` object, which llama.cpp brought in and other engines have taken up."""

from dataclasses import replace
from typing import Any

from ..figures import Figures
from .values import MILLISECONDS, count_at, seconds_at


def with_timings(usual: Figures, body: Any) -> Figures:
    """Its own rates are not used, since some builds count the first token as decode and some do not."""
    prefilled = count_at(body, "timings", "prompt_n")
    if prefilled is None:
        return usual
    cached = count_at(body, "timings", "cache_n")
    prompt = usual.prompt_tokens
    if prompt is None and cached is not None:
        prompt = cached + prefilled
    elif prompt is not None and prompt >= prefilled:
        cached = prompt - prefilled
    return replace(
        with_times(usual, body),
        prompt_tokens=prompt,
        cached_prompt_tokens=cached,
        prefill_tokens=prefilled,
        completion_tokens=count_at(body, "timings", "predicted_n"),
    )


def with_times(usual: Figures, body: Any) -> Figures:
    """All but the counts of the prompt and the reply."""
    return replace(
        usual,
        prefill_seconds=seconds_at(body, "timings", "prompt_ms", unit=MILLISECONDS),
        decode_seconds=seconds_at(body, "timings", "predicted_ms", unit=MILLISECONDS),
        drafted_tokens=count_at(body, "timings", "draft_n"),
        accepted_tokens=count_at(body, "timings", "draft_n_accepted"),
    )
