"""The parts that queries are made of. They read raw metrics, so no recording rule is needed."""

from tokometer_exporter.metrics import METRICS

SERVER = 'job=~"$job", instance=~"$instance"'
LABELS = {metric.name: metric.labels for metric in METRICS}


def series(name: str, where: str = "") -> str:
    """A selector under the dashboard's variables. Raises KeyError for a metric that is not declared."""
    family = name.removesuffix("_bucket").removesuffix("_sum").removesuffix("_count")
    matchers = (SERVER, 'model=~"$model"' if "model" in LABELS[family] else "", where)
    return f"tokometer_{name}{{{', '.join(filter(None, matchers))}}}"


def per_second(name: str, where: str = "") -> str:
    return f"rate({series(name, where)}[$__rate_interval])"


def total(expression: str, by: str = "model") -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def rate(name: str, by: str = "model", where: str = "") -> str:
    return total(per_second(name, where), by)


def in_range(name: str, by: str = "model", where: str = "") -> str:
    return total(f"increase({series(name, where)}[$__range])", by)


def yesterday(expression: str) -> str:
    """An expression of rates, a day earlier."""
    return expression.replace("[$__rate_interval]", "[$__rate_interval] offset 1d")


def over(amount: str, whole: str) -> str:
    """Without the filter, idle time would be NaN or infinity instead of a gap."""
    return f"{amount} / ({whole} > 0)"


def over_all(amounts: str, whole: str) -> str:
    """Several amounts over the one whole."""
    return f"{amounts} / on () group_left () ({whole} > 0)"


def ratio(amount: str, whole: str, by: str = "model") -> str:
    return over(rate(amount, by), rate(whole, by))


def ratio_of_told(amount: str, whole: str, by: str = "model") -> str:
    """Over the servers that have both. A watched engine with only one of them would falsify the ratio."""
    amounts = per_second(amount)
    wholes = per_second(whole)
    return over(total(f"{amounts} and {wholes}", by), total(f"{wholes} and {amounts}", by))


def mean(histogram: str, by: str = "model") -> str:
    return ratio(f"{histogram}_sum", f"{histogram}_count", by)


def quantile(share: float, histogram: str, by: str = "model") -> str:
    """The comparison drops the NaN of an interval without observations."""
    buckets = rate(f"{histogram}_bucket", f"le, {by}" if by else "le")
    return f"histogram_quantile({share}, {buckets}) >= 0"


def uncached_prompt_tokens() -> str:
    return f"{per_second('prompt_tokens_total')} - {per_second('cached_prompt_tokens_total')}"


def user_prefill_speed(by: str = "model") -> str:
    return ratio("prefill_tokens_total", "prefill_seconds_total", by)


def machine_prefill_speed() -> str:
    """Most watched engines have the tokens without the seconds."""
    seconds = per_second("engine_prefill_seconds_total")
    return over(total(f"{uncached_prompt_tokens()} and {seconds}"), total(seconds))


def user_decode_speed(by: str = "model") -> str:
    return ratio("decode_tokens_total", "decode_seconds_total", by)


def machine_decode_speed() -> str:
    return ratio_of_told("decode_tokens_total", "engine_decode_seconds_total")


def engine_busy() -> str:
    return f"({per_second('engine_prefill_seconds_total')} + {per_second('engine_decode_seconds_total')})"
