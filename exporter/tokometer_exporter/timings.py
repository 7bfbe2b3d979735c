"""The `timings` object of a response, in the form that llama.cpp's clients read."""

from .records import DECIMALS, Work


def timings(work: Work) -> dict[str, float]:
    return {
        "cache_n": work.cached_prompt_tokens,
        "prompt_n": work.computed_prompt_tokens,
        "prompt_ms": round(work.prefill_seconds * 1000, 3),
        "prompt_per_second": round(work.prefill_speed, DECIMALS),
        "predicted_n": work.completion_tokens,
        "predicted_ms": round(work.decode_seconds * 1000, 3),
        "predicted_per_second": round(work.decode_speed, DECIMALS),
        "queue_ms": round(work.queue_seconds * 1000, 3),
        "draft_n": work.drafted_tokens,
        "draft_n_accepted": work.accepted_tokens,
    }
