"""The sink that hands each finished request to the OpenTelemetry SDK, which batches and sends its spans."""

import time
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from threading import Thread

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)

from .records import Done, Refusal, Trace
from .trace_spans import attributes_of, error_of, name_of, phases_of
from .trace_warnings import TraceWarnings, reason_of_error

SERVICE = "tokometer"
CLOSE_SECONDS = 2.0
NANOSECONDS = 1_000_000_000


class SdkTraces:
    """Has a provider of its own, and sets no global one. `addresses` is keyed by the exporters' names."""

    def __init__(self, version: str, addresses: Mapping[str, str], warnings: TraceWarnings) -> None:
        self._warnings = warnings
        provider = TracerProvider(resource=resource_of(version), shutdown_on_exit=False)
        self._tracer = provider.get_tracer(SERVICE, version)
        self._processors = {
            address: BatchSpanProcessor(WatchedExporter(load_exporter(name), address, warnings))
            for name, address in addresses.items()
        }
        for processor in self._processors.values():
            provider.add_span_processor(processor)

    def __call__(self, request: Done | Refusal, /) -> None:
        arrival = nanoseconds(request.arrived_at)
        parent = context_of(request.trace)
        span = self._tracer.start_span(name_of(request), parent, SpanKind.SERVER, start_time=arrival)
        if not span.is_recording():  # the sampler left it out
            return
        span.set_attributes(attributes_of(request))
        if error := error_of(request):
            span.set_status(StatusCode.ERROR, error)
        if isinstance(request, Done):
            inside = set_span_in_context(span, Context())
            for name, phase in phases_of(request).items():
                child = self._tracer.start_span(name, inside, start_time=arrival + nanoseconds(phase.start))
                child.end(arrival + nanoseconds(phase.end))
        span.end(arrival + nanoseconds(request.seconds))

    def close(self) -> None:
        """The SDK would wait half a minute for a dead collector, so it does that in threads of its own."""
        deadline = time.monotonic() + CLOSE_SECONDS
        threads = {
            address: Thread(target=processor.shutdown, name="traces-close", daemon=True)
            for address, processor in self._processors.items()
        }
        for thread in threads.values():
            thread.start()
        for address, thread in threads.items():
            thread.join(max(0.0, deadline - time.monotonic()))
            if thread.is_alive():
                self._warnings.failed(address)


class WatchedExporter(SpanExporter):
    """Tells the warnings what became of each batch."""

    def __init__(self, exporter: SpanExporter, address: str, warnings: TraceWarnings) -> None:
        self._exporter = exporter
        self._address = address
        self._warnings = warnings

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        try:
            result = self._exporter.export(spans)
        except Exception as error:
            self._warnings.failed(self._address, reason_of_error(error))
            return SpanExportResult.FAILURE
        if result is SpanExportResult.SUCCESS:
            self._warnings.sent(self._address)
        else:
            self._warnings.failed(self._address)
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()


def load_exporter(name: str) -> SpanExporter:
    """Each exporter reads its own variables. Only the one for gRPC is not installed with the server."""
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise LookupError(
        f"the exporter {name} is not installed. For gRPC, install the extra: pip install '.[grpc]'"
    )


def resource_of(version: str) -> Resource:
    """The environment's attributes take precedence."""
    defaults = {"service.name": SERVICE, "service.version": version}
    return Resource.create({**defaults, **OTELResourceDetector().detect().attributes})


def context_of(trace: Trace | None) -> Context:
    """A traceparent that names no span is invalid, so its request begins a trace like one that has none."""
    if trace is None or trace.parent_id is None:
        return Context()
    flags = TraceFlags(TraceFlags.SAMPLED if trace.sampled else TraceFlags.DEFAULT)
    client = SpanContext(int(trace.trace_id, 16), int(trace.parent_id, 16), is_remote=True, trace_flags=flags)
    return set_span_in_context(NonRecordingSpan(client), Context())


def nanoseconds(seconds: float) -> int:
    return round(seconds * NANOSECONDS)
