"""A watcher's /metrics, /v1/stats and /health. Each leaves out what the engine has not told."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from ..metrics import METRICS, Metric, Samples, Sources
from ..records import DECIMALS, Done, Outcome
from ..refusals import REASONS
from ..setups import setup_id
from ..stats import REQUEST_COUNTERS, latencies
from .ledger import WatchedBooks, WatchLedger

GAUGES = {  # by metric
    "requests_active": "active",
    "requests_running": "running",
    "requests_waiting": "waiting",
    "kv_cache_usage_ratio": "kv_usage",
    "model_context_tokens": "ctx",
    "model_loaded": "loaded",
}
# These are about the watcher, and read as they do for a server.
OWN_METRICS = (
    "slo_objective_seconds",
    "http_requests_total",
    "build_info",
    "process_cpu_seconds_total",
    "process_resident_memory_bytes",
    "log_lines_dropped_total",
    "history_up",
    "history_dropped_requests_total",
    "key_requests_total",
)


def per_model(ledger: WatchLedger, metric: Metric) -> Samples:
    for model, books in ledger.watched.items():
        value = {
            "counter": books.counters.get(metric.name.removesuffix("_total")),
            "gauge": books.gauges.get(GAUGES.get(metric.name, "")),
            "histogram": books.histograms.get(metric.name),
        }[metric.kind]
        if value is not None:
            yield (model,), value


def by_word(ledger: WatchLedger, words: Iterable[str], prefix: str = "") -> Samples:
    for model, books in ledger.watched.items():
        for word in words:
            if prefix + word in books.counters:
                yield (model, word), books.counters[prefix + word]


def refusals(ledger: WatchLedger) -> Samples:
    if ledger.way != "proxy":
        return []
    return [((model, why), books.refusals[why]) for model, books in ledger.watched.items() for why in REASONS]


def setup_info(ledger: WatchLedger) -> Samples:
    facts = ledger.facts
    return [((model, setup_id(model, facts) or "", facts.version, "", "", ""), 1) for model in ledger.watched]


def watched_metrics(ledger: WatchLedger) -> list[Metric]:
    """A server's metrics, each with the same name and labels, read from this ledger."""
    readers: dict[str, Callable[[], Samples]] = {
        "requests_total": lambda: by_word(ledger, get_args(Outcome)),
        "slo_requests_total": lambda: by_word(ledger, ("met", "missed"), prefix="slo_"),
        "refusals_total": lambda: refusals(ledger),
        "setup_info": lambda: setup_info(ledger),
        "engine_up": lambda: [] if ledger.up is None else [((), ledger.up)],
        "engine_info": lambda: [((ledger.engine, ledger.version, ledger.way, ledger.timed_by), 1)],
    }

    def read(metric: Metric, sources: Sources) -> Samples:
        if metric.name in readers:
            return readers[metric.name]()
        if metric.labels == ("model",):
            return per_model(ledger, metric)
        figure = metric.name.removeprefix("key_").removesuffix("_total")
        is_told = metric.labels == ("key",) and any(figure in b.counters for b in ledger.watched.values())
        return metric.read(sources) if is_told or metric.name in OWN_METRICS else []

    return [replace(metric, read=partial(read, metric)) for metric in METRICS]


def health(ledger: WatchLedger) -> dict[str, Any]:
    return {"status": "unavailable", "reason": ledger.fault} if ledger.up is False else {"status": "ok"}


def stats(ledger: WatchLedger) -> dict[str, Any]:
    """In the layout of a server's, with a `watch` section."""
    models = {}
    for name, books in ledger.watched.items():
        loaded = {"loaded": bool(books.gauges["loaded"])} if "loaded" in books.gauges else {}
        models[name] = loaded | sections({name: books}, books.recent)
    watch = {
        "engine": ledger.engine,
        "version": ledger.version or None,
        "way": ledger.way,
        "timed_by": ledger.timed_by,
        "lists_requests": ledger.lists_requests,
        "up": ledger.up,
        "fault": ledger.fault,
    }
    return {
        "instance_id": ledger.instance_id,
        "uptime_s": int(ledger.clock() - ledger.started),
        "watch": {name: value for name, value in watch.items() if value is not None},
        **sections(ledger.watched, ledger.recent),
        "models": models,
    }


def sections(watched: Mapping[str, WatchedBooks], recent: Collection[Done]) -> dict[str, Any]:
    """The sums of these models, under the name of the first."""
    counters: Counter[str] = Counter()
    gauges: Counter[str] = Counter()
    for books in watched.values():
        counters.update(books.counters)
        gauges.update(books.gauges)
    caches = [books.gauges for books in watched.values() if "kv_usage" in books.gauges]
    found = {
        "model": model_of(watched),
        "kv": {
            **told(gauges, ("used_pages", "total_pages")),
            **(
                {"page_size": max(each.get("page_size", 0) for each in caches)} if gauges["page_size"] else {}
            ),
            **({"usage_ratio": max(each["kv_usage"] for each in caches)} if caches else {}),
        },
        "engine": {
            f"{name.removeprefix('engine_')}_total": seconds
            for name, seconds in told(counters, ("engine_prefill_seconds", "engine_decode_seconds")).items()
        },
    }
    requests = {
        **told(gauges, ("active", "running", "waiting")),
        **told(counters, get_args(Outcome)),
        **latencies(recent),
        **{f"{name}_total": amount for name, amount in told(counters, REQUEST_COUNTERS).items()},
    }
    return {name: section for name, section in found.items() if section} | {"requests": requests}


def model_of(watched: Mapping[str, WatchedBooks]) -> dict[str, Any]:
    return next(({"id": name, **told(books.gauges, ["ctx"])} for name, books in watched.items()), {})


def told(amounts: Mapping[str, float], names: Iterable[str]) -> dict[str, float]:
    """Seconds are floats, and counts integers."""
    return {
        name: round(float(amounts[name]), DECIMALS) if name.endswith("seconds") else round(amounts[name])
        for name in names
        if name in amounts
    }
