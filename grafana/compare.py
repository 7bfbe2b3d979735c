"""The overview's rows that set models, and replicas, side by side."""

from .panels import (
    COUNT,
    IDLE_OR_NOT_TOLD,
    MODEL,
    NOT_TOLD,
    REQUESTS,
    SHARE,
    SPEED,
    Panel,
    bars,
    lines,
    stacked,
)
from .promql import in_range, over, rate, ratio_of_told, series, total, user_decode_speed

INSTANCE = "{{instance}}"


def models() -> list[Panel]:
    return [
        bars(
            "Decode speed by model",
            "Per user, over the time range.",
            SPEED,
            MODEL,
            over(in_range("decode_tokens_total"), in_range("decode_seconds_total")),
            12,
        )
        .decimals(1)
        .no_value(IDLE_OR_NOT_TOLD),
        bars(
            "Prefill speed by model",
            "Per user, over the time range.",
            SPEED,
            MODEL,
            over(in_range("prefill_tokens_total"), in_range("prefill_seconds_total")),
            12,
        )
        .decimals(0)
        .no_value(IDLE_OR_NOT_TOLD),
        stacked(
            "Requests by model",
            "Requests that ended. Refusals that named no served model are under (none).",
            REQUESTS,
            {MODEL: rate("requests_total")},
            8,
        ).no_value(NOT_TOLD),
        stacked(
            "Memory by model",
            "What each loaded model has set aside. It falls to 0 when the model is unloaded.",
            "bytes",
            {MODEL: total(series("model_reserved_bytes"))},
            8,
        ).no_value(NOT_TOLD),
        lines(
            "Loads",
            "Loads since the server started. A steady rise means that models keep displacing each other.",
            COUNT,
            {MODEL: total(series("model_loads_total"))},
            8,
        )
        .decimals(0)
        .no_value(NOT_TOLD),
    ]


def replicas() -> list[Panel]:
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
            {INSTANCE: user_decode_speed("instance")},
            6,
        ),
        lines(
            "Requests by replica",
            "Running and waiting. The lines lie close together when the load is balanced.",
            COUNT,
            {INSTANCE: total(series("requests_active"), "instance")},
            6,
        ).no_value(NOT_TOLD),
        lines(
            "Prefix cache hits by replica",
            "The share of prompt tokens that were cached. It is high if conversations keep to one replica.",
            SHARE,
            {INSTANCE: ratio_of_told("cached_prompt_tokens_total", "prompt_tokens_total", "instance")},
            6,
        )
        .axis_soft_max(1)
        .no_value(IDLE_OR_NOT_TOLD),
    ]
