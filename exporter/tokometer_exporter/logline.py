"""One log line for each generation request."""

import logging
from collections import defaultdict
from typing import Any

from .causes import CAUSES
from .records import DECIMALS, Done, Refusal, ratio

log = logging.getLogger("tokometer.requests")

DONE = (
    "Request done: prompt {prompt_tokens} tokens (prefill {prefill_seconds:.3f} s, {prefill_tps:.2f} tok/s), "
    "generated {completion_tokens} tokens (decode {decode_seconds:.3f} s, {decode_tps:.2f} tok/s), "
    "kv {kv_tokens}/{ctx}, cached {cached_prompt_tokens}, queue {queue_seconds:.3f} s, "
    "finish {finish}, id {id}, model {model}"
)
REFUSED = "Request refused: {status} {code}, id {id}"
FIGURES = (
    "prompt_tokens",
    "cached_prompt_tokens",
    "completion_tokens",
    "prefill_tokens",
    "decode_tokens",
    "queue_seconds",
    "prefill_seconds",
    "decode_seconds",
)
DRAFTS = ("drafted_tokens", "accepted_tokens")


class Untold:
    """Stands in the line for a figure that a watched engine does not tell."""

    def __format__(self, specification: str) -> str:
        return "-"


def labels(request: Done | Refusal) -> dict[str, str]:
    """The fields that only some servers have."""
    return {name: value for name, value in (("key", request.key), ("replica", request.replica)) if value}


def fault(refusal: Refusal) -> dict[str, str]:
    """The field at fault, which only some refusals have."""
    return {"param": refusal.param} if refusal.param else {}


def rounded(value: float | None) -> float | None:
    return None if value is None else round(value, DECIMALS)


def diagnosis(request: Done | Refusal) -> dict[str, Any]:
    """The fields that say where the time went. The text line leaves them out."""
    fields: dict[str, Any] = {
        "seconds": rounded(request.seconds),
        "causes": {cause: rounded(request.causes.get(cause, 0.0)) for cause in CAUSES},
        "client": request.client.program,
    }
    if isinstance(request, Done):
        fields |= {
            "time_to_first_token_seconds": rounded(request.time_to_first_token),
            "longest_gap_seconds": rounded(request.longest_gap),
            "mean_batch": rounded(request.mean_batch),
            **{name: value for name, value in request.figures.items() if name in DRAFTS},
            "setup": request.setup,
        }
        if not request.expects_output:
            fields["expects_output"] = False
    if request.trace:
        fields["trace_id"] = request.trace.trace_id
    return fields


def work_fields(done: Done) -> dict[str, Any]:
    figures = done.figures
    fields = {name: round(figures[name], DECIMALS) for name in FIGURES if name in figures}
    for phase in ("prefill", "decode"):
        tokens = figures.get(f"{phase}_tokens")
        seconds = figures.get(f"{phase}_seconds")
        if tokens is not None and seconds is not None:
            fields[f"{phase}_tps"] = round(ratio(tokens, seconds), DECIMALS)
    if "prompt_tokens" in figures and "completion_tokens" in figures:
        fields["kv_tokens"] = figures["prompt_tokens"] + figures["completion_tokens"]
    return fields | {"ctx": done.ctx}


def only_told(done: Done, fields: dict[str, Any]) -> dict[str, Any]:
    """A watched request's fields lose what is unknown, and say where the rest comes from."""
    if not done.watched:
        return fields
    changed = {
        "ctx": done.ctx or None,
        "seconds": fields["seconds"] or None,
        "causes": {cause: rounded(seconds) for cause, seconds in done.causes.items()},
        "engine": done.watched.engine,
        "timed_by": done.watched.timed_by,
    }
    return {name: value for name, value in (fields | changed).items() if value is not None}


def request_fields(request: Done | Refusal) -> dict[str, Any]:
    """The line's fields, as the JSON log and /v1/requests show them."""
    fields: dict[str, Any] = {"id": request.id, "model": request.model}
    if isinstance(request, Refusal):
        fields |= {"outcome": "refused", "status": request.status, "code": request.code, **fault(request)}
    else:
        fields |= {"outcome": request.outcome, "finish": request.finish, **work_fields(request)}
    fields |= labels(request) | diagnosis(request)
    return only_told(request, fields) if isinstance(request, Done) else fields


def timed_fields(request: Done | Refusal) -> dict[str, Any]:
    return {"time": round(request.ended_at, 3), **request_fields(request)}


def log_request(request: Done | Refusal) -> None:
    """The sink that writes the line. Control characters are escaped, so that no name can break it in two."""
    fields = request_fields(request)
    line = (REFUSED if isinstance(request, Refusal) else DONE).format_map(defaultdict(Untold, fields))
    ending = labels(request)
    if isinstance(request, Refusal):  # after the labels, since a released line may grow only at its end
        ending |= {"model": request.model, **fault(request)}
    line += "".join(f", {name} {value}" for name, value in ending.items())
    printable = line if line.isprintable() else line.encode("unicode_escape").decode()
    log.info("%s", printable, extra={"fields": fields})
