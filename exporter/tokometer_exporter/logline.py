"""One log line for each generation request."""

import logging
from typing import Any

from .causes import CAUSES
from .records import DECIMALS, Done, Refusal

log = logging.getLogger("tokometer.requests")

DONE = (
    "Request done: prompt {prompt_tokens} tokens (prefill {prefill_seconds:.3f} s, {prefill_tps:.2f} tok/s), "
    "generated {completion_tokens} tokens (decode {decode_seconds:.3f} s, {decode_tps:.2f} tok/s), "
    "kv {kv_tokens}/{ctx}, cached {cached_prompt_tokens}, queue {queue_seconds:.3f} s, "
    "finish {finish}, id {id}, model {model}"
)
REFUSED = "Request refused: {status} {code}, id {id}"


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
            "drafted_tokens": request.work.drafted_tokens,
            "accepted_tokens": request.work.accepted_tokens,
            "setup": request.setup,
        }
    if request.trace:
        fields["trace_id"] = request.trace.trace_id
    return fields


def request_fields(request: Done | Refusal) -> dict[str, Any]:
    """The line's fields, as the JSON log and /v1/requests show them."""
    fields: dict[str, Any] = {"id": request.id, "model": request.model}
    if isinstance(request, Refusal):
        fields |= {"outcome": "refused", "status": request.status, "code": request.code, **fault(request)}
    else:
        work = request.work
        fields |= {
            "outcome": request.outcome,
            "finish": request.finish,
            "prompt_tokens": work.prompt_tokens,
            "cached_prompt_tokens": work.cached_prompt_tokens,
            "completion_tokens": work.completion_tokens,
            "decode_tokens": work.decode_tokens,
            "queue_seconds": round(work.queue_seconds, DECIMALS),
            "prefill_seconds": round(work.prefill_seconds, DECIMALS),
            "decode_seconds": round(work.decode_seconds, DECIMALS),
            "prefill_tps": round(work.prefill_speed, DECIMALS),
            "decode_tps": round(work.decode_speed, DECIMALS),
            "kv_tokens": work.prompt_tokens + work.completion_tokens,
            "ctx": request.ctx,
        }
    return fields | labels(request) | diagnosis(request)


def timed_fields(request: Done | Refusal) -> dict[str, Any]:
    return {"time": round(request.ended_at, 3), **request_fields(request)}


def log_request(request: Done | Refusal) -> None:
    """The sink that writes the line. Control characters are escaped, so that no name can break it in two."""
    fields = request_fields(request)
    line = (REFUSED if isinstance(request, Refusal) else DONE).format_map(fields)
    ending = labels(request)
    if isinstance(request, Refusal):  # after the labels, since a released line may grow only at its end
        ending |= {"model": request.model, **fault(request)}
    line += "".join(f", {name} {value}" for name, value in ending.items())
    printable = line if line.isprintable() else line.encode("unicode_escape").decode()
    log.info("%s", printable, extra={"fields": fields})
