"""The home dashboard: health, speed, traffic, latency, errors and users."""

from grafana_foundation_sdk.models.common import BigValueColorMode
from grafana_foundation_sdk.models.dashboard import ValueMap, ValueMappingResult

from tokometer_exporter.refusals import SERVER_REASONS

from . import compare, engines
from .panels import (
    COUNT,
    IDLE_OR_NOT_TOLD,
    MODEL,
    NOT_TOLD,
    REQUESTS,
    SECONDS,
    SHARE,
    SPEED,
    Panel,
    Rows,
    bars,
    by_depth,
    colours,
    lines,
    number,
    speed_lines,
    stacked,
)
from .promql import (
    SERVER,
    in_range,
    machine_decode_speed,
    machine_prefill_speed,
    over,
    per_second,
    quantile,
    rate,
    series,
    total,
    uncached_prompt_tokens,
    user_decode_speed,
    user_prefill_speed,
)

NO_KEYS = "No API keys are in use"
NO_KEYS_OR_NOT_TOLD = "No API keys, or not told"


def rows() -> Rows:
    return {
        "Is it healthy, and how fast?": headline(),
        "Speed": speed(),
        "Traffic": traffic(),
        "Latency and errors": latency_and_errors(),
        "Availability": availability(),
        "Who uses it": users(),
        "Models": compare.models(),
        "Replicas": compare.replicas(),
        "Engines": engines.panels(),
    }


def objectives_met(by: str) -> str:
    return over(rate("slo_requests_total", by, 'result="met"'), rate("slo_requests_total", by))


def failed_share() -> str:
    """Of the servers that count failures. The requests of a watched engine that does not would dilute it."""
    failed = per_second("requests_total", 'outcome="failed"')
    queued = per_second("requests_total", 'outcome!="refused"')
    return over(total(failed, ""), total(f"{queued} and ignoring (outcome) {failed}", ""))


def status() -> Panel:
    states = {
        "0": ("Down", "red"),
        "1": ("Not ready", "orange"),
        "2": ("Serving", "green"),
        "3": ("Log only", "blue"),
    }
    sources = (
        f"{series('engine_ready')} + 1",
        f"{series('engine_up')} * 2",
        f"up{{{SERVER}}} == 0",
        series("engine_info", 'way="log"') + " * 3",
    )
    return (
        number(
            "Status",
            "The worst of the selected servers. Down: the scrape fails, or a watched engine does not answer. "
            "Not ready: the model is loading. Log only: a watcher with no URL cannot tell.",
            "none",
            f"min({' or '.join(sources)})",
        )
        .mappings([ValueMap({value: ValueMappingResult(*state) for value, state in states.items()})])
        .color_mode(BigValueColorMode.BACKGROUND)
        .thresholds(colours("red"))
        .no_value("No target")
    )


def headline() -> list[Panel]:
    return [
        status(),
        number(
            "Decode",
            "How fast one user's answer appears: decode tokens over the requests' decode seconds.",
            SPEED,
            user_decode_speed(""),
        ).decimals(1),
        number(
            "Prefill",
            "How fast one user's prompt is read. Cached tokens and queue time are left out.",
            SPEED,
            user_prefill_speed(""),
        ).decimals(0),
        number(
            "First token, p95",
            "Queue plus prefill time, which 95% of requests stayed under.",
            SECONDS,
            quantile(0.95, "time_to_first_token_seconds", ""),
        ),
        number(
            "Objectives met",
            "Share of requests within --slo-ttft and --slo-token-gap.",
            SHARE,
            objectives_met(""),
        ).thresholds(colours("text", [(0, "red"), (0.94, "orange"), (0.99, "green")])),
        number(
            "Failed",
            "Share of queued requests that ended by the server's fault.",
            SHARE,
            failed_share(),
        ).thresholds(colours("text", [(0, "green"), (0.001, "orange"), (0.05, "red")])),
        number(
            "Waiting", "Requests that are queued or preempted.", COUNT, total(series("requests_waiting"), "")
        ).no_value("-"),
        number(
            "KV cache",
            "Share of the fullest KV cache that requests hold.",
            SHARE,
            f"max({series('kv_cache_usage_ratio')})",
        )
        .thresholds(colours("text", [(0.8, "orange"), (0.9, "red")]))
        .no_value("-"),
    ]


def speed() -> list[Panel]:
    return [
        speed_lines(
            "Decode speed per user",
            "Decode tokens over the requests' decode seconds. It falls as more users share a step.",
            user_decode_speed(),
        ),
        speed_lines(
            "Prefill speed per user",
            "Prompt tokens computed up to a request's first output, over the requests' prefill seconds.",
            user_prefill_speed(),
        ),
        speed_lines(
            "Decode speed per machine",
            "Decode tokens over the engine's decode seconds. It rises as more users share a step.",
            machine_decode_speed(),
        ),
        speed_lines(
            "Prefill speed per machine",
            "Computed prompt tokens over the engine's prefill seconds, which include the encoding of images.",
            machine_prefill_speed(),
        ),
        speed_by_depth("decode"),
        speed_by_depth("prefill"),
    ]


def speed_by_depth(phase: str) -> Panel:
    tokens, seconds = (
        in_range(f"depth_{amount}_total", "model, depth", f'phase="{phase}"')
        for amount in ("tokens", "seconds")
    )
    return by_depth(
        f"{phase.capitalize()} speed by depth",
        "Per user, over the time range, by the tokens that the context already held. A band is named by its "
        "lower bound. Batch sizes are mixed, so a band that was used at busy times looks slower.",
        over(tokens, seconds),
    ).no_value(IDLE_OR_NOT_TOLD)


def traffic() -> list[Panel]:
    # Some watched engines tell only the tokens that they computed, and some only a prompt's length.
    computed = f"{uncached_prompt_tokens()} or {per_second('prefill_tokens_total')}"
    undivided = f"{per_second('prompt_tokens_total')} unless ({computed})"
    by_state = {
        f"{state} {MODEL}": total(series(f"requests_{state}"))
        for state in ("running", "waiting", "preparing")
    }
    active = total(f"{series('requests_active')} unless {series('requests_running')}")
    return [
        stacked(
            "Requests by outcome",
            "Aborted: the client left. Failed: the server's fault. Refused: never queued.",
            REQUESTS,
            {"{{outcome}}": rate("requests_total", "outcome")},
        ).no_value(NOT_TOLD),
        lines(
            "Token throughput",
            "Tokens per second of wall time. This is demand, not speed, so it is 0 while idle.",
            SPEED,
            {
                "prompt, computed": total(computed, ""),
                "prompt, cached": rate("cached_prompt_tokens_total", ""),
                "generated": rate("completion_tokens_total", ""),
                "prompt, cached or not": total(undivided, ""),
            },
        ),
        lines(
            "Running and waiting",
            "A queue that does not return to 0 means that the server is not keeping up. "
            "Preparing: not yet queued, at a tokenizer thread or the grammar compiler. "
            "Active: running or waiting, where a watcher cannot tell which.",
            COUNT,
            by_state | {f"active {MODEL}": active},
        ).no_value(NOT_TOLD),
        lines(
            "Sequences",
            "One for each choice. A request counts as running while its other choices wait for a slot.",
            COUNT,
            {f"{state} {MODEL}": total(series(f"sequences_{state}")) for state in ("running", "waiting")},
        ).no_value(NOT_TOLD),
    ]


def latency_and_errors() -> list[Panel]:
    def percentiles(histogram: str) -> dict[str, str]:
        return {f"p{percent} {MODEL}": quantile(percent / 100, histogram) for percent in (95, 50)}

    return [
        lines(
            "Time to first token",
            "Arrival to first output. Each dot is a request, and links to its figures.",
            SECONDS,
            percentiles("time_to_first_token_seconds"),
            8,
            exemplars=True,
        ).no_value(IDLE_OR_NOT_TOLD),
        lines(
            "Gap between tokens",
            "Time from one token to the next. Each dot is a request, and links to its figures.",
            SECONDS,
            percentiles("token_gap_seconds"),
            8,
            exemplars=True,
        ).no_value(IDLE_OR_NOT_TOLD),
        lines(
            "Goodput",
            "Requests that met both latency objectives, and those that missed one or failed.",
            REQUESTS,
            {"{{result}} {{model}}": rate("slo_requests_total", "model, result")},
            8,
        ).no_value(NOT_TOLD),
        lines(
            "HTTP errors",
            "Responses with a 4xx or 5xx status. A series begins with its first error, so the rate misses "
            "that one. A stream that fails midway has already sent its 200. "
            "A watcher sees its engine's responses only as a proxy.",
            REQUESTS,
            {"{{status}} {{route}}": rate("http_requests_total", "route, status", 'status=~"[45].."')},
        ).no_value("No errors seen"),
        lines(
            "Engine restarts",
            "Restarts after a crash or a hang, since the server started.",
            COUNT,
            {MODEL: total(series("engine_restarts_total"))},
        )
        .decimals(0)
        .no_value(NOT_TOLD),
    ]


def unserved_shares() -> dict[str, str]:
    """By legend. Of the whole server, since a refusal can come before its model is known."""

    def rate_of(counter: str, where: str) -> str:
        return total(f"rate(tokometer_{counter}{{{SERVER}, {where}}}[$__rate_interval])", "instance")

    refused = rate_of("refusals_total", f'reason=~"{"|".join(SERVER_REASONS)}"')
    failed = rate_of("requests_total", 'outcome="failed"')
    queued = rate_of("requests_total", 'outcome!="refused"')
    return {
        "{{instance}}": over(f"({refused} + {failed})", f"{refused} + {queued}"),
        "{{instance}}, failures only": f"{over(failed, queued)} unless {refused}",
    }


def availability() -> list[Panel]:
    return [
        lines(
            "Unserved requests",
            "The share that the server failed, or refused as too busy or not ready, for all models together. "
            "The budget is 1%. Clients' mistakes are left out. A poll tells no reasons for refusals.",
            SHARE,
            unserved_shares(),
            8,
        )
        .axis_soft_max(0.01)
        .no_value(IDLE_OR_NOT_TOLD),
        stacked(
            "Refusals by reason",
            f"The server's doing: {', '.join(SERVER_REASONS)}. The others are the clients'. "
            "Refusals that came before their model was known show only with all models selected.",
            REQUESTS,
            {"{{reason}}": f"{rate('refusals_total', 'reason')} > 0"},
            8,
        ).no_value("No refusals seen"),
        lines(
            "Dropped log lines",
            "Lines that were lost because nothing read the log. The counters miss none of those requests.",
            "suffix:/s",
            {"{{instance}}": rate("log_lines_dropped_total", "instance")},
            8,
        ),
    ]


def users() -> list[Panel]:
    def by_key(title: str, description: str, counter: str) -> Panel:
        used = in_range(counter, "key")
        return bars(title, description, COUNT, "{{key}}", used).decimals(0).no_value(NO_KEYS_OR_NOT_TOLD)

    return [
        stacked(
            "Engine time by key",
            "The share of an engine's time that each API key takes, for all models together.",
            SHARE,
            {"{{key}}": rate("key_engine_seconds_total", "key")},
        ).no_value(NO_KEYS_OR_NOT_TOLD),
        stacked(
            "Requests by key",
            "Requests queued with each API key, for all models together.",
            REQUESTS,
            {"{{key}}": rate("key_requests_total", "key")},
        ).no_value(NO_KEYS),
        by_key(
            "Prompt tokens by key", "Over the time range, cached ones included.", "key_prompt_tokens_total"
        ),
        by_key(
            "Cached prompt tokens by key",
            "Prompt tokens that the prefix cache supplied, over the time range.",
            "key_cached_prompt_tokens_total",
        ),
        by_key("Generated tokens by key", "Over the time range.", "key_completion_tokens_total"),
    ]
