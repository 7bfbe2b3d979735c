"""The overview's row that sets engines side by side: ours, and those that are watched."""

from .panels import IDLE_OR_NOT_TOLD, NOT_TOLD, SECONDS, SPEED, Panel, bars, lines
from .promql import over, per_second, series, total

ENGINE = "{{engine}} {{model}} ({{way}}, {{instance}})"
TIMED_ENGINE = ENGINE + ", timed by {{timed_by}}"
CLOCKS = (
    "The watcher's clock includes the network, and in a prefill also the engine's queue. "
    "Compare like prompts under like loads."
)


def named(expression: str, labels: str) -> str:
    """With these labels of its engine. Just after Prometheus restarts, an instance may seem to have two."""
    info = f"topk by (job, instance) (1, {series('engine_info')})"
    return f"{expression} * on (job, instance) group_left ({labels}) {info}"


def engine_rate(counter: str, labels: str = "engine, way") -> str:
    return total(named(per_second(counter), labels), f"{labels}, instance, model")


def range_ratio(amount: str, whole: str, labels: str = "engine, way") -> str:
    """Step by step, since one watcher may have seen several engines in the time range."""
    amounts, wholes = (
        f"sum_over_time(({engine_rate(counter, labels)})[$__range:$__interval])"
        for counter in (amount, whole)
    )
    return over(amounts, wholes)


def panels() -> list[Panel]:
    timed = "engine, way, timed_by"

    def speed(phase: str) -> Panel:
        return bars(
            f"{phase.capitalize()} speed by engine",
            f"Per user, over the time range. {CLOCKS}",
            SPEED,
            TIMED_ENGINE,
            range_ratio(f"{phase}_tokens_total", f"{phase}_seconds_total", timed),
            12,
        ).no_value(IDLE_OR_NOT_TOLD)

    decode = over(engine_rate("decode_tokens_total", timed), engine_rate("decode_seconds_total", timed))
    is_up = f"({series('engine_up')} or min by (job, instance) ({series('engine_ready')}))"
    return [
        speed("decode").decimals(1),
        speed("prefill").decimals(0),
        bars(
            "First token by engine",
            "The mean over the time range. A proxy times it by its own clock, and a log does not tell it.",
            SECONDS,
            ENGINE,
            range_ratio("time_to_first_token_seconds_sum", "time_to_first_token_seconds_count"),
            12,
        ).no_value(IDLE_OR_NOT_TOLD),
        lines(
            "Decode speed by engine, over time",
            "Per user. Most watched engines tell of a request only when it ends.",
            SPEED,
            {TIMED_ENGINE: decode},
        ).no_value(IDLE_OR_NOT_TOLD),
        lines(
            "Generated tokens by engine",
            "Tokens per second of wall time. This is demand, not speed, so it is 0 while idle.",
            SPEED,
            {ENGINE: engine_rate("completion_tokens_total")},
        ),
        lines(
            "Engines that are up",
            "1 while a watched engine answers, or ours accepts requests. A log alone does not tell.",
            "none",
            {"{{engine}} {{version}} ({{way}}, {{instance}})": named(is_up, "engine, version, way")},
        )
        .max(1)
        .decimals(0)
        .no_value(NOT_TOLD),
    ]
