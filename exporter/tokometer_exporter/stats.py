"""The JSON views: /v1/stats and /v1/requests."""

import math
from collections.abc import Collection, Sequence
from typing import Any, get_args

from .ledger import Entry, Ledger
from .logline import request_fields
from .records import DECIMALS, Done, Outcome
from .summary import Summary

# The fields of Work that /v1/stats shows.
REQUEST_COUNTERS = (
    "prompt_tokens",
    "cached_prompt_tokens",
    "completion_tokens",
    "decode_tokens",
    "queue_seconds",
    "prefill_seconds",
    "decode_seconds",
    "late_prompt_tokens",
    "prefill_tokens",
)


def stats(ledger: Ledger, elsewhere: Sequence[Summary] = ()) -> dict[str, Any]:
    """The totals, then the same for each model. `elsewhere` adds other servers' figures to the ledger's."""
    now = ledger.clock()
    summaries = [*ledger.summaries(), *elsewhere]
    totals = figures(summaries, ledger.recent)
    totals["requests"]["refused"] += ledger.refused_without_model
    models = {}
    for name, books in ledger.books.items():
        own = [summary for summary in summaries if summary.model == name]
        models[name] = {"loaded": any(summary.loaded for summary in own), **figures(own, books.recent)}
    return {
        "instance_id": ledger.instance_id,
        "uptime_s": int(now - ledger.started),
        **totals,
        "models": models,
    }


def figures(summaries: Sequence[Summary], recent: Collection[Done]) -> dict[str, Any]:
    """The sums of the summaries, under the name of the first one's model."""
    name = summaries[0].model
    # With replicas, some summaries are of servers that have not loaded the model, and their ctx is 0.
    facts = max((s.facts for s in summaries if s.model == name), key=lambda facts: facts.ctx)
    return {
        "model": {"id": name, "ctx": facts.ctx, "attn": facts.attn, "moe": facts.moe},
        **memory(summaries),
        "throughput": {
            "prefill_tps": sum(summary.throughput[0] for summary in summaries),
            "decode_tps": sum(summary.throughput[1] for summary in summaries),
        },
        "requests": requests(summaries, recent),
        "sequences": {
            "running": sum(summary.sequences.running for summary in summaries),
            "waiting": sum(summary.sequences.waiting for summary in summaries),
        },
        "engine": engine(summaries),
    }


def engine(summaries: Sequence[Summary]) -> dict[str, float]:
    return {
        "prefill_seconds_total": round(sum(s.engine_prefill_seconds for s in summaries), DECIMALS),
        "decode_seconds_total": round(sum(s.engine_decode_seconds for s in summaries), DECIMALS),
        "image_seconds_total": round(sum(s.engine_image_seconds for s in summaries), DECIMALS),
        "encoded_images_total": sum(summary.encoded_images for summary in summaries),
    }


def memory(summaries: Sequence[Summary]) -> dict[str, Any]:
    loaded = [summary for summary in summaries if summary.loaded]
    pools: dict[str, Any] = {
        "kv": {
            "used_pages": sum(summary.used_pages for summary in loaded),
            "total_pages": sum(summary.facts.total_pages for summary in loaded),
            "page_size": max(summary.facts.page_size for summary in summaries),
        }
    }
    if any(summary.facts.attn == "hybrid_linear" for summary in summaries):
        pools["mamba"] = {
            "used_slots": sum(summary.used_state_slots for summary in loaded),
            "total_slots": sum(summary.facts.total_state_slots for summary in loaded),
        }
    if any(summary.facts.total_window_pages for summary in summaries):
        pools["swa"] = {
            "used_pages": sum(summary.used_window_pages for summary in loaded),
            "total_pages": sum(summary.facts.total_window_pages for summary in loaded),
            "page_size": pools["kv"]["page_size"],
        }
    gpus = {
        facts.gpu_uuid: {
            "index": facts.gpu_index,
            "name": facts.gpu_name,
            "uuid": facts.gpu_uuid,
            "total_bytes": facts.gpu_total_bytes,
        }
        for summary in summaries
        if (facts := summary.facts).gpu_uuid
    }
    return pools | {"vram_bytes": sum(s.facts.vram_bytes for s in loaded), "gpus": list(gpus.values())}


def requests(summaries: Sequence[Summary], recent: Collection[Done]) -> dict[str, Any]:
    running = sum(summary.running for summary in summaries)
    waiting = sum(summary.waiting for summary in summaries)
    return {
        "active": running + waiting,
        "running": running,
        "waiting": waiting,
        "preparing": sum(summary.preparing for summary in summaries),
        **{outcome: sum(s.outcomes[outcome] for s in summaries) for outcome in get_args(Outcome)},
        **{"p95_ms": 0, "ttft_mean_ms": 0} | latencies(recent),
        **{
            f"{name}_total": round(sum(getattr(s.work, name) for s in summaries), DECIMALS)
            for name in REQUEST_COUNTERS
        },
    }


def latencies(recent: Collection[Done]) -> dict[str, int]:
    """Each is left out if no request has it. The quantile is by the nearest rank."""
    fields = {}
    if durations := sorted(done.seconds for done in recent if done.seconds or not done.watched):
        fields["p95_ms"] = round(1000 * durations[math.ceil(0.95 * len(durations)) - 1])
    if firsts := [done.time_to_first_token for done in recent if done.time_to_first_token is not None]:
        fields["ttft_mean_ms"] = round(1000 * sum(firsts) / len(firsts))
    return fields


def entry_fields(ledger: Ledger, entry: Entry) -> dict[str, Any]:
    return {
        "cursor": entry.cursor,
        "time": round(entry.at + ledger.unix_offset, 3),
        **request_fields(entry.request),
    }


def recent_requests(ledger: Ledger, since: int | None, limit: int) -> dict[str, Any]:
    """Oldest first: the first `limit` entries after a cursor, or the last `limit` without one."""
    if since is None:
        entries = list(ledger.entries)[-limit:]
    else:
        after = since if since <= ledger.cursor else 0  # a cursor from before a restart
        entries = [entry for entry in ledger.entries if entry.cursor > after][:limit]
    return {
        "entries": [entry_fields(ledger, entry) for entry in entries],
        "next_cursor": entries[-1].cursor if entries else ledger.cursor,
    }


def find_request(ledger: Ledger, request_id: str) -> dict[str, Any] | None:
    """Among the recent ones only. A released name; the route uses `lookup.look_up`."""
    return next((entry_fields(ledger, e) for e in ledger.entries if e.request.id == request_id), None)
