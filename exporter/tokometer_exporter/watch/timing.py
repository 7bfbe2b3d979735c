"""Times a proxied request: by the engine's own figures where it has them, and else by our clock."""

from dataclasses import replace

from ..engines.engine import Engine, Observation
from ..figures import Figures
from .replies import Reply

# With more, the engine has held output back, as for a tool call, and its first event is not its first token.
MOST_TOKENS_IN_AN_EVENT = 4


def timed(reply: Reply, engine: Engine, arrival: float, end: float, streamed: bool) -> Observation:
    """`arrival` and `end` are on the clock of the reply's events. `streamed` is whether its tokens were."""
    figures = engine.figures(reply.usage, reply.last_word, reply.choices) if reply.ended else Figures()
    streamed &= not reply.hid_reasoning
    first_output = min((first - arrival for first, _ in reply.spans.values() if streamed), default=None)
    request = Observation(figures, reply.model, reply.finish, reply.id, end - arrival, first_output)
    if figures.decode_seconds is not None:
        request = _by_the_engine(request, end - arrival - figures.decode_seconds / reply.choices)
    else:
        request = replace(request, figures=_by_our_clock(figures, reply, first_output), timed_by="watcher")
    return replace(request, figures=request.figures.derived(reply.choices))


def _by_the_engine(request: Observation, before_decode: float) -> Observation:
    """Whatever came before the engine's prefill is queue time, as it is in our own server."""
    figures = request.figures
    if figures.prefill_seconds is None:
        return request
    queue = figures.queue_seconds
    if queue is None:
        first_token = min(before_decode, request.time_to_first_token or before_decode)
        queue = max(0.0, first_token - figures.prefill_seconds)
    return replace(
        request,
        figures=replace(figures, queue_seconds=queue),
        time_to_first_token=queue + figures.prefill_seconds,
    )


def _by_our_clock(figures: Figures, reply: Reply, first_output: float | None) -> Figures:
    """From outside, the engine's queue looks like prefill. A whole reply shows neither phase."""
    generated = figures.completion_tokens
    if first_output is None or not generated or generated > MOST_TOKENS_IN_AN_EVENT * reply.outputs:
        return figures
    decode_seconds = sum(last - first for first, last in reply.spans.values())
    if not decode_seconds and generated > reply.choices:  # it all came at once
        return figures
    return replace(figures, prefill_seconds=first_output, decode_seconds=decode_seconds)
