"""The overview's rows that set models, and replicas, side by side."""

from .panels import COUNT, MODEL, REQUESTS, SHARE, SPEED, Panel, bars, lines, stacked
from .promql import decode_speed, in_range, over, rate, ratio, series, total

INSTANCE = "{{instance}}"


def models() -> list[Panel]:
    untimed = f"{in_range('cached_prompt_tokens_total')} - {in_range('late_prompt_tokens_total')}"
    prefilled = f"({in_range('prompt_tokens_total')} - {untimed})"
    return [
        bars(
            "Decode speed by model",
            "Per user, over the time range.",
            SPEED,
            MODEL,
            over(in_range("decode_tokens_total"), in_range("decode_seconds_total")),
            12,
        ).decimals(1),
        bars(
            "Prefill speed by model",
            "Per user, over the time range.",
            SPEED,
            MODEL,
            over(prefilled, in_range("prefill_seconds_total")),
            12,
        ).decimals(0),
        stacked(
            "Requests by model",
            "Requests that ended. Refusals that named no served model are under (none).",
            REQUESTS,
            {MODEL: rate("requests_total")},
            8,
        ),
        stacked(
            "Memory by model",
            "What each loaded model has set aside. It falls to 0 when the model is unloaded.",
            "bytes",
            {MODEL: total(series("model_reserved_bytes"))},
            8,
        ),
        lines(
            "Loads",
            "Loads since the server started. A steady rise means that models keep displacing each other.",
            COUNT,
            {MODEL: total(series("model_loads_total"))},
            8,
        ).decimals(0),
    ]


def replicas() -> list[Panel]:
    active = f"{series('requests_running')} + {series('requests_waiting')}"
    return [
        stacked(
            "Generated tokens by replica",
            "Tokens per second of wall time. The stack's height is what all replicas deliver.",
            SPEED,
            {INSTANCE: rate("completion_tokens_total", "instance")},
            6,
        ),
        lines(
            "Decode speed by replica",
            "Per user. A replica that is slower under the same load shares its cores, or has worse ones.",
            SPEED,
            {INSTANCE: decode_speed("decode_seconds_total", "instance")},
            6,
        ),
        lines(
            "Requests by replica",
            "Running and waiting. The lines lie close together when the load is balanced.",
            COUNT,
            {INSTANCE: total(active, "instance")},
            6,
        ),
        lines(
            "Prefix cache hits by replica",
            "The share of prompt tokens that were cached. It is high if conversations keep to one replica.",
            SHARE,
            {INSTANCE: ratio("cached_prompt_tokens_total", "prompt_tokens_total", "instance")},
            6,
        ).axis_soft_max(1),
    ]
