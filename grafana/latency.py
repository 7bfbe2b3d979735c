"""The dashboard of where a request's time goes."""

from .panels import COUNT, MODEL, SECONDS, SHARE, Panel, Rows, bars, distribution, lines, stacked
from .promql import in_range, mean, over_all, per_second, quantile, rate, ratio_of_told, series, total

PHASES = ("queue", "prefill", "decode")
DOTS = "Each dot is a request, and links to its figures."


def rows() -> Rows:
    return {
        "Where the time goes": [*by_cause(), *breakdown()],
        "What a user feels": [
            *spread("Time to first token", "Arrival to first output.", "time_to_first_token_seconds"),
            *spread("Gap between tokens", "Time from one token to the next.", "token_gap_seconds"),
            *spread("Whole request", "Arrival to end.", "request_duration_seconds"),
        ],
        "Phases": [
            distribution("Queue", f"Arrival to admission. {DOTS}", SECONDS, "request_queue_seconds", 8),
            distribution(
                "Prefill", f"Admission to first output. {DOTS}", SECONDS, "request_prefill_seconds", 8
            ),
            distribution(
                "Decode", f"Each choice's first to last output. {DOTS}", SECONDS, "request_decode_seconds", 8
            ),
        ],
        "Why it is slow": causes(),
    }


def by_cause() -> list[Panel]:
    counter = "request_cause_seconds_total"
    # A watched engine's requests have no causes.
    ended = total(
        f"{per_second('request_duration_seconds_count')} and ignoring (cause) {series(counter)}", ""
    )
    return [
        stacked(
            "Seconds by cause",
            "Of the mean request that ended in the interval. The stack's height is its whole time. "
            "`tokometer explain ID` gives the same for one request.",
            SECONDS,
            {"{{cause}}": over_all(rate(counter, "cause"), ended)},
            16,
        ),
        bars(
            "Share by cause",
            "Of the seconds of all requests that ended in the time range.",
            SHARE,
            "{{cause}}",
            f"sort_desc({over_all(in_range(counter, 'cause'), in_range(counter, ''))})",
        ).max(1),
    ]


def breakdown() -> list[Panel]:
    return [
        stacked(
            "Mean time in each phase",
            "The mean of the requests that went through each phase in the interval. Decode is by choice.",
            SECONDS,
            {phase: mean(f"request_{phase}_seconds", "") for phase in PHASES},
        ),
        stacked(
            "Requests in each phase",
            "Seconds booked to each phase per second. Queue time is booked when it ends.",
            COUNT,
            {phase: rate(f"{phase}_seconds_total", "") for phase in PHASES},
        ),
    ]


def spread(title: str, description: str, histogram: str) -> list[Panel]:
    percentiles = {f"p{percent} {MODEL}": quantile(percent / 100, histogram) for percent in (99, 95, 50)}
    return [
        lines(
            f"{title}, percentiles",
            f"{description} Percentiles are estimated from buckets; the mean is exact.",
            SECONDS,
            percentiles | {f"mean {MODEL}": mean(histogram)},
            exemplars=True,
        ),
        distribution(title, f"{description} {DOTS}", SECONDS, histogram),
    ]


def causes() -> list[Panel]:
    active = f"{series('requests_running')} + {series('requests_waiting')} > 0"
    return [
        lines(
            "Decode time lost to prefill",
            "The share of decode time spent on others' prompts. A smaller --prefill-chunk evens it out.",
            SHARE,
            {MODEL: ratio_of_told("decode_stall_seconds_total", "decode_seconds_total")},
            8,
        ),
        lines(
            "Oldest waiting request",
            "How long the request that has waited longest has waited.",
            SECONDS,
            {MODEL: f"max by (model) ({series('oldest_waiting_age_seconds')})"},
            8,
        ),
        lines(
            "Time since the last step",
            "Shown while there is work. A steady climb is a stuck engine; one spike is the end of idle time.",
            SECONDS,
            {MODEL: f"max by (model) ({series('engine_last_step_age_seconds')} and {active})"},
            8,
        ),
        distribution(
            "Prompt length",
            f"In tokens. Long prompts lengthen prefill and slow each decode step. {DOTS}",
            COUNT,
            "request_prompt_tokens",
        ),
        distribution("Output length", f"In tokens. {DOTS}", COUNT, "request_output_tokens"),
    ]
