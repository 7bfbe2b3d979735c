"""What the spans of a finished request say. docs/traces.md lists the attributes."""

from collections.abc import Mapping
from typing import NamedTuple

from .ledger import NO_MODEL
from .records import Done, Refusal
from .refusals import SERVER_REASONS, reason_of

Value = str | int | float | tuple[str, ...]

COMPLETION_ID_PREFIXES = ("cmpl-", "infill-")  # the other APIs that generate apply the chat template
EMBEDDING_ID_PREFIX = "embd-"
RERANK_ID_PREFIX = "rerank-"
SHORTEST_PHASE = 1e-6  # in seconds: anything less is rounding


class PhaseTime(NamedTuple):
    """In seconds since the request's arrival."""

    start: float
    end: float


def operation_of(request: Done | Refusal) -> str:
    if request.id.startswith(RERANK_ID_PREFIX):
        return "rerank"
    if request.id.startswith(EMBEDDING_ID_PREFIX):
        return "embeddings"
    return "text_completion" if request.id.startswith(COMPLETION_ID_PREFIXES) else "chat"


def name_of(request: Done | Refusal) -> str:
    operation = operation_of(request)
    return operation if request.model == NO_MODEL else f"{operation} {request.model}"


def error_of(request: Done | Refusal) -> str | None:
    """Only what was the server's doing is an error: the same requests spend the availability budget."""
    if isinstance(request, Done):
        return "failed" if request.outcome == "failed" else None
    reason = reason_of(request.code)
    return reason if reason in SERVER_REASONS else None


def phases_of(done: Done) -> dict[str, PhaseTime]:
    """The phases that the request reached. The one in which it was cut off lasts to its end."""
    admission = min(done.work.queue_seconds or done.seconds, done.seconds)
    first_output = done.time_to_first_token
    if first_output is None:
        phases = {"queue": PhaseTime(0.0, admission)}
        if done.seconds - admission >= SHORTEST_PHASE:
            phases["prefill"] = PhaseTime(admission, done.seconds)
        return phases

    admission = done.work.queue_seconds
    phases = {"queue": PhaseTime(0.0, admission), "prefill": PhaseTime(admission, first_output)}
    if done.work.decode_tokens:
        # The decode seconds of several choices are summed, and may be more than the time that passed.
        last_output = min(first_output + done.work.decode_seconds, done.seconds)
        phases["decode"] = PhaseTime(first_output, last_output)
    return phases


def attributes_of(request: Done | Refusal) -> dict[str, Value]:
    """No value is a client's text."""
    attributes = {
        "gen_ai.operation.name": operation_of(request),
        "gen_ai.request.model": None if request.model == NO_MODEL else request.model,
        "gen_ai.response.id": request.id,
        "gen_ai.latency.e2e": request.seconds,
        "error.type": error_of(request),
        "tokometer.key": request.key,
        "tokometer.replica": request.replica,
        "tokometer.client": request.client.program,
        **{f"tokometer.cause.{cause}": seconds for cause, seconds in request.causes.items()},
        **(done_attributes(request) if isinstance(request, Done) else refusal_attributes(request)),
    }
    return {name: value for name, value in attributes.items() if value is not None}


def done_attributes(done: Done) -> Mapping[str, Value | None]:
    seconds = {name: phase.end - phase.start for name, phase in phases_of(done).items()}
    return {
        "gen_ai.response.finish_reasons": (done.finish,) if done.finish else None,
        "gen_ai.usage.input_tokens": done.work.prompt_tokens,
        "gen_ai.usage.output_tokens": done.work.completion_tokens if done.expects_output else None,
        "gen_ai.usage.cache_read.input_tokens": done.work.cached_prompt_tokens,
        "gen_ai.latency.time_in_queue": seconds["queue"],
        "gen_ai.latency.time_to_first_token": done.time_to_first_token,
        "gen_ai.latency.time_in_model_prefill": seconds.get("prefill"),
        "gen_ai.latency.time_in_model_decode": seconds.get("decode"),
        "tokometer.outcome": done.outcome,
        "tokometer.setup": done.setup,
        "tokometer.mean_batch": done.mean_batch,
        "tokometer.longest_gap": done.longest_gap,
        "tokometer.drafted_tokens": done.work.drafted_tokens,
        "tokometer.accepted_tokens": done.work.accepted_tokens,
    }


def refusal_attributes(refusal: Refusal) -> Mapping[str, Value | None]:
    return {
        "http.response.status_code": refusal.status,
        "tokometer.outcome": "refused",
        "tokometer.refusal.reason": reason_of(refusal.code),
    }
