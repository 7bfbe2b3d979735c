"""Every metric, declared once. /metrics and docs/metrics.md are both made from this list."""

import platform
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal, Protocol, get_args

from .books import Books
from .depths import DEPTH_BANDS
from .gpus import GpuMeter
from .histogram import Histogram
from .host import EnergyMeter, ProcessMeter
from .ledger import NO_MODEL, Ledger
from .records import Fallback, Outcome, ratio
from .refusals import REASONS
from .starvation import EngineMeter, ThrottleMeter, stolen_seconds


class HistoryHealth(Protocol):
    @property
    def up(self) -> bool: ...

    @property
    def dropped_requests(self) -> int: ...


@dataclass
class Sources:
    """All that a scrape reads. `processes` has a meter for each `process` label, `engines` for each model."""

    ledger: Ledger
    version: str
    processes: dict[str, ProcessMeter] = field(default_factory=dict)
    energy: EnergyMeter = field(default_factory=EnergyMeter)
    gpus: GpuMeter = field(default_factory=GpuMeter)
    engines: dict[str, EngineMeter] = field(default_factory=dict)
    throttling: ThrottleMeter = field(default_factory=ThrottleMeter)
    dropped_log_lines: Callable[[], int] | None = None
    history: HistoryHealth | None = None

    @property
    def gpu_uuids(self) -> list[str]:
        """Of the GPUs that any model has loaded on."""
        return sorted({books.facts.gpu_uuid for books in self.ledger.books.values()} - {""})


Value = float | Histogram
Samples = Iterable[tuple[tuple[str, ...], Value]]
Kind = Literal["counter", "gauge", "histogram"]


@dataclass(frozen=True)
class Metric:
    """One family. `read` gives its samples, each with the values of `labels`; with none it is left out."""

    kind: Kind
    name: str
    help: str
    labels: tuple[str, ...]
    read: Callable[[Sources], Samples]

    @property
    def full_name(self) -> str:
        return f"tokometer_{self.name}"


def per_model(kind: Kind, name: str, source: str | Callable[[Books, float], Value], help: str) -> Metric:
    """`source` is an attribute of a model's books, or a function of them and the time."""

    def read(sources: Sources) -> Samples:
        for books in sources.ledger.books.values():
            if isinstance(source, str):
                yield (books.model,), attrgetter(source)(books)
            else:
                yield (books.model,), source(books, sources.ledger.clock())

    return Metric(kind, name, help, ("model",), read)


def counter(source: str, help: str, name: str | None = None) -> Metric:
    return per_model("counter", f"{name or source.rpartition('.')[2]}_total", source, help)


def gauge(name: str, source: str | Callable[[Books, float], Value], help: str) -> Metric:
    return per_model("gauge", name, source, help)


def histogram(name: str, source: str, help: str) -> Metric:
    return per_model("histogram", name, f"histograms.{source}", help)


def per_key(source: str, help: str) -> Metric:
    def read(sources: Sources) -> Samples:
        return [((key,), attrgetter(source)(totals)) for key, totals in sources.ledger.keys.items()]

    return Metric("counter", f"key_{source.rpartition('.')[2]}_total", help, ("key",), read)


def per_process(kind: Kind, name: str, source: str, help: str) -> Metric:
    def read(sources: Sources) -> Samples:
        return [((role,), getattr(meter, source)) for role, meter in sources.processes.items()]

    return Metric(kind, name, help, ("process",), read)


def per_engine(name: str, source: str, help: str) -> Metric:
    def read(sources: Sources) -> Samples:
        for model, meter in sources.engines.items():
            if (value := getattr(meter, source)) is not None:
                yield (model,), value

    return Metric("counter", name, help, ("model",), read)


def per_server(name: str, sensor: Callable[[Sources], float | None], help: str) -> Metric:
    """A counter with no label, which is absent while its sensor gives None."""

    def read(sources: Sources) -> Samples:
        value = sensor(sources)
        return [] if value is None else [((), value)]

    return Metric("counter", name, help, (), read)


def per_depth(amount: str, help: str) -> Metric:
    """`amount` is a field of DepthTotals."""

    def read(sources: Sources) -> Samples:
        for books in sources.ledger.books.values():
            for phase, totals in (("prefill", books.prefill_depths), ("decode", books.decode_depths)):
                for depth, value in zip(DEPTH_BANDS, getattr(totals, amount), strict=True):
                    yield (books.model, phase, str(depth)), value

    return Metric("counter", f"depth_{amount}_total", help, ("model", "phase", "depth"), read)


def of_history(kind: Kind, name: str, source: str, help: str) -> Metric:
    def read(sources: Sources) -> Samples:
        return [((), getattr(sources.history, source))] if sources.history else []

    return Metric(kind, name, f"{help} Absent without a history.", (), read)


def per_gpu(kind: Kind, name: str, sensor: Callable[[GpuMeter, str], float | None], help: str) -> Metric:
    def read(sources: Sources) -> Samples:
        for uuid in sources.gpu_uuids:
            if (value := sensor(sources.gpus, uuid)) is not None:
                yield (uuid,), value

    return Metric(kind, f"gpu_{name}", f"{help} Absent without a GPU.", ("gpu",), read)


def outcomes(sources: Sources) -> Samples:
    for books in sources.ledger.books.values():
        for outcome in get_args(Outcome):
            yield (books.model, outcome), books.outcomes[outcome]
    if len(sources.ledger.books) > 1:
        yield (NO_MODEL, "refused"), sources.ledger.refused_without_model


def refusals(sources: Sources) -> Samples:
    ledger = sources.ledger
    by_model = {books.model: books.refusals for books in ledger.books.values()}
    if len(ledger.books) > 1:
        by_model[NO_MODEL] = ledger.refusals_without_model
    return [((model, reason), counts[reason]) for model, counts in by_model.items() for reason in REASONS]


def verdicts(sources: Sources) -> Samples:
    for books in sources.ledger.books.values():
        yield (books.model, "met"), books.slo_met
        yield (books.model, "missed"), books.slo_missed


def causes(sources: Sources) -> Samples:
    for books in sources.ledger.books.values():
        for cause, seconds in books.causes.items():
            yield (books.model, cause), seconds


def objectives(sources: Sources) -> Samples:
    wanted = sources.ledger.objectives
    return [(("time_to_first_token",), wanted.time_to_first_token), (("token_gap",), wanted.token_gap)]


def http_requests(sources: Sources) -> Samples:
    return [((route, str(status)), count) for (route, status), count in sources.ledger.http_requests.items()]


def model_info(sources: Sources) -> Samples:
    for books in sources.ledger.books.values():
        facts = books.facts
        if facts.ctx:  # known from the first load on
            yield (books.model, facts.architecture, facts.weights, facts.device, facts.instruction_set), 1


def setup_info(sources: Sources) -> Samples:
    for books in sources.ledger.books.values():
        facts = books.facts
        if books.setup:
            yield (
                (books.model, books.setup, facts.version, facts.weights, facts.device, str(facts.threads)),
                1,
            )


def fallbacks(sources: Sources) -> Samples:
    for books in sources.ledger.books.values():
        for fallback in get_args(Fallback):
            yield (books.model, fallback), int(books.facts.fallback == fallback)


def joules(sources: Sources) -> Samples:
    used = sources.energy.joules()
    return [] if used is None else [((), used)]


REQUESTS = (
    counter("work.prompt_tokens", "Prompt tokens, cached ones included."),
    counter(
        "work.cached_prompt_tokens", "Prompt tokens that the prefix cache supplied, counted at admission."
    ),
    counter(
        "work.late_prompt_tokens",
        "Prompt tokens computed after their request's first output, as in a list of prompts.",
    ),
    counter(
        "work.prefill_tokens", "Prompt tokens computed within the prefill seconds: neither cached nor late."
    ),
    counter("work.completion_tokens", "All generated tokens."),
    counter("work.decode_tokens", "Generated tokens after a choice's first output."),
    counter("work.queue_seconds", "Seconds from arrival to admission, summed per request."),
    counter("work.prefill_seconds", "Seconds from admission to first output, summed per request."),
    counter("work.decode_seconds", "Seconds from first to last output, summed per request."),
    per_depth("tokens", "The tokens of the prefill and the decode speed, by the depth band's lower bound."),
    per_depth("seconds", "The seconds under those tokens, summed per request."),
    Metric(
        "counter",
        "requests_total",
        "Generation, embedding and rerank requests that have ended.",
        ("model", "outcome"),
        outcomes,
    ),
    Metric(
        "counter",
        "refusals_total",
        "Such requests that were refused, by the error's code.",
        ("model", "reason"),
        refusals,
    ),
    gauge("requests_active", lambda books, _: len(books.accounts), "Requests that are running or waiting."),
    gauge("requests_running", "running", "Requests that the engine is computing."),
    gauge("requests_waiting", "waiting", "Requests that are queued or preempted."),
    gauge(
        "requests_preparing",
        "preparing",
        "Requests that wait for or use a tokenizer thread or the grammar compiler, on any route.",
    ),
    gauge("sequences_running", "sequences.running", "Choices that hold a slot in the batch."),
    gauge(
        "sequences_waiting", "sequences.waiting", "Choices that wait for a slot, even if their request runs."
    ),
)

LATENCY = (
    histogram("time_to_first_token_seconds", "time_to_first_token", "Arrival to first output."),
    histogram("request_queue_seconds", "queue", "Arrival to admission."),
    histogram(
        "request_prefill_seconds", "prefill", "Admission to first output, or to the end if none is due."
    ),
    histogram("request_decode_seconds", "decode", "First to last output, of each choice that decoded."),
    histogram(
        "token_gap_seconds", "token_gap", "Time between tokens, one observation for each decode token."
    ),
    histogram("request_duration_seconds", "duration", "Arrival to end."),
    Metric(
        "counter",
        "request_cause_seconds_total",
        "Arrival to end, by cause. A request's seconds are counted when it ends.",
        ("model", "cause"),
        causes,
    ),
    histogram("request_prompt_tokens", "prompt_length", "Prompt length of admitted requests."),
    histogram("request_output_tokens", "output_length", "Output length of admitted requests that generate."),
    Metric(
        "counter",
        "slo_requests_total",
        "Requests that met both latency objectives, and those that missed one or failed.",
        ("model", "result"),
        verdicts,
    ),
    Metric("gauge", "slo_objective_seconds", "The latency objectives.", ("objective",), objectives),
)

ENGINE = (
    counter("engine.prefill_seconds", "Step time spent on prefill, counted once.", "engine_prefill_seconds"),
    counter("engine.decode_seconds", "Step time spent on decode, counted once.", "engine_decode_seconds"),
    counter(
        "engine.image_seconds",
        "The part of the engine's prefill seconds that encoded images.",
        "engine_image_seconds",
    ),
    counter("engine.encoded_images", "Images that were encoded to their end."),
    histogram("batch_sequences", "batch_size", "Sequences in each engine step that computed tokens."),
    counter(
        "engine.stall_seconds",
        "Seconds that decoding requests lost to others' prompt tokens.",
        "decode_stall_seconds",
    ),
    counter("engine.preemptions", "Times that a sequence gave up its pages because the KV cache was full."),
    counter("engine.recomputed_tokens", "Tokens computed again, after a preemption or for a further choice."),
    counter("engine.drafted_tokens", "Tokens proposed by speculation."),
    counter("engine.accepted_tokens", "Proposed tokens that the model confirmed."),
    counter(
        "engine.draft_seconds",
        "The part of the engine's decode seconds in which a draft model or an MTP head ran.",
        "engine_draft_seconds",
    ),
    gauge(
        "oldest_waiting_age_seconds",
        lambda books, now: now - min(books.waiting_since, default=now),
        "How long the oldest waiting request has waited; 0 if none waits.",
    ),
    gauge(
        "engine_last_step_age_seconds",
        lambda books, now: now - books.last_step_at,
        "Time since the last engine step ended. It also grows while the server is idle.",
    ),
    Metric(
        "gauge",
        "engine_up",
        "1 while a watched engine answers, and 0 otherwise. Only a watcher that can tell has it.",
        (),
        lambda _: [],
    ),
    gauge("engine_ready", "ready", "1 while requests for the model are accepted, loaded or not."),
    counter(
        "engine.restarts", "Times that the engine was restarted after a crash or a hang.", "engine_restarts"
    ),
)

CAPACITY = (
    gauge(
        "kv_cache_usage_ratio",
        lambda books, _: ratio(books.used_pages, books.facts.total_pages),
        "Share of KV pages that requests hold.",
    ),
    gauge(
        "prefix_cache_usage_ratio",
        lambda books, _: ratio(books.cached_pages, books.facts.total_pages),
        "Share of KV pages that only the prefix cache holds.",
    ),
    gauge(
        "kv_cache_capacity_tokens",
        lambda books, _: books.facts.total_pages * books.facts.page_size if books.loaded else 0,
        "Tokens that the KV cache holds.",
    ),
    gauge(
        "state_slots_usage_ratio",
        lambda books, _: ratio(books.used_state_slots, books.facts.total_state_slots),
        "Share of a hybrid model's recurrent-state slots that requests hold; 0 for other models.",
    ),
    gauge(
        "window_cache_usage_ratio",
        lambda books, _: ratio(books.used_window_pages, books.facts.total_window_pages),
        "Share of the sliding-window layers' KV pages that requests hold; 0 for a model with no window.",
    ),
    counter("engine.evicted_pages", "Cached pages overwritten to make room.", "prefix_cache_evictions"),
    counter(
        "engine.bytes_read", "Weight and KV bytes that steps needed, from the shapes.", "engine_read_bytes"
    ),
    counter(
        "engine.operations", "Multiplications and additions of steps, from the shapes.", "engine_operations"
    ),
    gauge("peak_bytes_per_second", "facts.peak_bytes_per_second", "Memory bandwidth, measured at start-up."),
    gauge(
        "peak_operations_per_second",
        "facts.peak_operations_per_second",
        "Matrix-product rate in the model's weight format, measured at start-up.",
    ),
    gauge(
        "ceiling_bytes_per_second",
        lambda books, _: max(books.facts.peak_bytes_per_second, books.engine.best_bytes_per_second),
        "The peak bandwidth, or that of the fastest step if it was higher.",
    ),
    gauge(
        "ceiling_operations_per_second",
        lambda books, _: max(books.facts.peak_operations_per_second, books.engine.best_operations_per_second),
        "The peak matrix-product rate, or that of the fastest step if it was higher.",
    ),
)

CPU = (
    per_engine("engine_cpu_seconds_total", "cpu_seconds", "CPU time of the model's engine."),
    per_engine(
        "engine_cpu_wait_seconds_total",
        "wait_seconds",
        "Time that the engine's threads were runnable and had no core. Absent without Linux's schedstat.",
    ),
    per_server(
        "cpu_throttled_seconds_total",
        lambda sources: sources.throttling.seconds(),
        "Time that a CPU quota held the server back, summed over CPUs. Absent without cgroup CPU control.",
    ),
    per_server(
        "cpu_steal_seconds_total",
        lambda _: stolen_seconds(),
        "Time that a hypervisor took from the machine, as the mean of its CPUs. Absent outside Linux.",
    ),
)

KEYS = (
    per_key("requests", "Requests queued with this API key."),
    per_key("work.prompt_tokens", "Prompt tokens of this API key, cached ones included."),
    per_key("work.cached_prompt_tokens", "Prompt tokens of this API key that the prefix cache supplied."),
    per_key("work.completion_tokens", "Tokens generated for this API key."),
    per_key("engine_seconds", "This API key's share of step time, split by tokens."),
)

SERVER = (
    Metric("counter", "http_requests_total", "HTTP responses.", ("route", "status"), http_requests),
    Metric(
        "gauge",
        "build_info",
        "Always 1.",
        ("version", "python"),
        lambda sources: [((sources.version, platform.python_version()), 1)],
    ),
    Metric(
        "gauge",
        "engine_info",
        "Always 1. `way` is serve, poll, log or proxy. `timed_by` is engine, watcher or both.",
        ("engine", "version", "way", "timed_by"),
        lambda sources: [(("tokometer", sources.version, "serve", "engine"), 1)],
    ),
    Metric(
        "gauge",
        "model_info",
        "Always 1, once the model has loaded.",
        ("model", "architecture", "weights", "device", "instruction_set"),
        model_info,
    ),
    Metric(
        "gauge",
        "setup_info",
        "Always 1, once the model has loaded. The setup's id changes with any of its parts.",
        ("model", "setup", "version", "weights", "device", "threads"),
        setup_info,
    ),
    gauge("model_loaded", "loaded", "1 while the model is in memory, and 0 otherwise."),
    counter("engine.loads", "Times that the model was loaded.", "model_loads"),
    gauge(
        "model_reserved_bytes",
        lambda books, _: books.facts.reserved_bytes if books.loaded else 0,
        "Memory set aside for the model's weights, caches and activations.",
    ),
    gauge("model_context_tokens", "facts.ctx", "The longest request that fits."),
    gauge("model_weight_bytes", "facts.weight_bytes", "Memory that the weights take."),
    gauge(
        "model_load_seconds",
        "facts.load_seconds",
        "The last load, from when it was asked for: the wait for memory and the process's start included.",
    ),
    gauge("engine_threads", "facts.threads", "Threads that run the kernels."),
    per_process(
        "counter", "process_cpu_seconds_total", "cpu_seconds", "CPU time of the front and the engine."
    ),
    per_process(
        "gauge", "process_resident_memory_bytes", "resident_bytes", "Memory of the front and the engine."
    ),
    Metric(
        "counter", "cpu_energy_joules_total", "Energy of the CPU packages. Absent without RAPL.", (), joules
    ),
    per_server(
        "log_lines_dropped_total",
        lambda sources: sources.dropped_log_lines() if sources.dropped_log_lines else None,
        "Lines of the front's log that were lost because standard error was not being read.",
    ),
    of_history("gauge", "history_up", "up", "0 while the history cannot be written, and 1 otherwise."),
    of_history(
        "counter",
        "history_dropped_requests_total",
        "dropped_requests",
        "Requests that the history lost because it could not be written.",
    ),
)

GPU = (
    Metric(
        "gauge",
        "gpu_fallback",
        "1 if the model's last load failed on the GPU, and went on with `to`: cpu or no_graphs.",
        ("model", "to"),
        fallbacks,
    ),
    per_gpu("gauge", "memory_used_bytes", GpuMeter.used_bytes, "Memory that all programs hold on the GPU."),
    per_gpu("gauge", "memory_capacity_bytes", GpuMeter.total_bytes, "Memory that the GPU has."),
    per_gpu(
        "gauge",
        "utilization_ratio",
        GpuMeter.utilisation,
        "Share of the driver's last sample with a kernel running.",
    ),
    per_gpu("counter", "energy_joules_total", GpuMeter.joules, "Energy of the GPU since its first scrape."),
)

SECTIONS = (
    ("Requests", REQUESTS),
    ("Latency", LATENCY),
    ("Engine", ENGINE),
    ("Capacity", CAPACITY),
    ("CPU", CPU),
    ("API keys", KEYS),
    ("Server", SERVER),
    ("GPU", GPU),
)
METRICS = tuple(metric for _, metrics in SECTIONS for metric in metrics)
