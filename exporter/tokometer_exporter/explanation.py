"""Says in a sentence or two where a request's time went."""

from .causes import Cause
from .records import Done, Refusal, ratio

WORDS: dict[Cause, str] = {
    "preparing": "being read and tokenised",
    "model_load": "waiting for its model to load",
    "waiting": "waiting in the queue",
    "own_prefill": "computing its own prompt",
    "own_decode": "generating its reply",
    "others_prefill": "held up by other requests' prompts",
    "others_decode": "held up by other requests' replies",
    "other_models": "waiting while other models had the cores",
    "preempted": "preempted, to make room for other requests",
    "unfinished_step": "waiting for a step of the engine that had not ended",
    "own_images": "encoding its own images",
    "others_images": "held up by other requests' images",
}
OPENINGS = {"completed": "It took", "aborted": "Its client left after", "failed": "It failed after"}
UNTIMED_OPENINGS = {"completed": "It ended", "aborted": "Its client left", "failed": "It failed"}
MOST_CAUSES = 3
LEAST_SHARE = 0.1  # of a cause after the first that is worth naming
LEAST_SHARED_BATCH = 1.05
NOTABLE_GAP_FACTOR = 5  # of the mean gap
NOTABLE_GAP_SECONDS = 0.2


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{1000 * seconds:.0f} ms" if seconds >= 0.01 else f"{1000 * seconds:.1f} ms"


def tokens(count: float) -> str:
    return "1 token" if count == 1 else f"{count:,} tokens"


def explain(request: Done | Refusal, in_flight: bool = False) -> str:
    if isinstance(request, Refusal):
        field = f" in {request.param}" if request.param else ""
        return f"It was refused after {duration(request.seconds)}: {request.status} {request.code}{field}."
    if request.watched and not request.seconds:
        return f"{UNTIMED_OPENINGS[request.outcome]}, and its engine does not tell when.{_work(request)}"
    opening = "It is in flight, and has so far taken" if in_flight else OPENINGS[request.outcome]
    return f"{opening} {duration(request.seconds)}{_causes(request)}.{_work(request)}"


def _causes(done: Done) -> str:
    """The largest first."""
    ranked = sorted(done.causes.items(), key=lambda item: item[1], reverse=True)[:MOST_CAUSES]
    named = ranked[:1] + [item for item in ranked[1:] if item[1] >= LEAST_SHARE * done.seconds]
    clauses = [
        f"{duration(seconds)} ({ratio(seconds, done.seconds):.0%}) {WORDS[cause]}"
        for cause, seconds in named
        if seconds
    ]
    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    return ": " + ", ".join(clauses) if clauses else ""


def _work(done: Done) -> str:
    figures = done.figures
    generated = figures.get("completion_tokens")
    if prompt := figures.get("prompt_tokens"):
        text = f" It read {tokens(prompt)}"
        if cached := figures.get("cached_prompt_tokens"):
            text += f" ({cached:,} cached)"
        if generated is not None and done.expects_output:
            text += f" and generated {generated:,}"
    elif generated:
        text = f" It generated {tokens(generated)}"
    else:
        return ""
    decode_tokens = figures.get("decode_tokens", 0)
    decode_seconds = figures.get("decode_seconds", 0)
    if decode_tokens:
        text += f" at {ratio(decode_tokens, decode_seconds):,.1f} tok/s"
    if done.mean_batch and done.mean_batch >= LEAST_SHARED_BATCH:
        text += f", in a batch of {done.mean_batch:.1f} on average"
    notable = max(NOTABLE_GAP_SECONDS, NOTABLE_GAP_FACTOR * ratio(decode_seconds, decode_tokens))
    if done.longest_gap and done.longest_gap >= notable:
        text += f", with a pause of {duration(done.longest_gap)}"
    return f"{text}."
