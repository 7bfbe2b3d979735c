"""Decides whether to send traces. Nothing of OpenTelemetry is imported unless the environment asks."""

import logging
import os
import re
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import unquote, urlsplit

from .sinks import Sink
from .trace_warnings import TraceWarnings

log = logging.getLogger("tokometer.traces")

# For each protocol, the name under which its exporter is installed, and the SDK's default endpoint.
PROTOCOLS = {
    "http/protobuf": ("otlp_proto_http", "http://localhost:4318"),
    "grpc": ("otlp_proto_grpc", "http://localhost:4317"),
}
GRPC_HEADER = re.compile(r"[A-Za-z0-9_.-]+ *=[ -~]*")


class Traces(Sink, Protocol):
    """A sink that sends a span for each request."""

    def close(self) -> None:
        """Send what is left. It returns within about two seconds, whatever the collector does."""


@dataclass(frozen=True)
class Destination:
    exporter: str
    address: str  # for the log, so it holds no password, path or query


def open_traces(version: str) -> Traces | None:
    """The sink that the OTEL_* variables ask for. None if they ask for none, or after one warning."""
    try:
        destinations = wanted_destinations()
        if not destinations:
            return None
        warnings = TraceWarnings()
        with warnings.starting():
            from .traces import SdkTraces

            traces = SdkTraces(version, {each.exporter: each.address for each in destinations}, warnings)
    except Exception as error:  # the SDK raises what it likes for a bad value
        log.warning("Traces are off: %s", error)
        return None
    log.info("Sending traces to %s", " and ".join(each.address for each in destinations))
    return traces


def variable(name: str) -> str:
    """An empty variable counts as unset."""
    return os.environ.get(name, "").strip()


def otlp_variable(setting: str) -> tuple[str, str]:
    """The name and the value of the variable that applies: the one for traces, or else the general one."""
    for_traces = f"OTEL_EXPORTER_OTLP_TRACES_{setting}"
    name = for_traces if variable(for_traces) else f"OTEL_EXPORTER_OTLP_{setting}"
    return name, variable(name)


def wanted_destinations() -> list[Destination]:
    """It takes an endpoint or an exporter: platforms set a service name where there is no collector."""
    if variable("OTEL_SDK_DISABLED").lower() == "true":
        return []
    _, endpoint = otlp_variable("ENDPOINT")
    listed = variable("OTEL_TRACES_EXPORTER").lower() or ("otlp" if endpoint else "none")
    names = {name.strip() for name in listed.split(",")} - {"", "none"}
    if names - {"otlp", "console"}:
        raise ValueError("OTEL_TRACES_EXPORTER must be otlp, console or none")
    return [
        collector() if name == "otlp" else Destination("console", "standard output") for name in sorted(names)
    ]


def collector() -> Destination:
    name, protocol = otlp_variable("PROTOCOL")
    protocol = protocol.lower() or "http/protobuf"
    if protocol not in PROTOCOLS:
        raise ValueError(f"{name} must be {' or '.join(PROTOCOLS)}")
    exporter, default = PROTOCOLS[protocol]
    name, endpoint = otlp_variable("ENDPOINT")
    address = address_of(endpoint or default, needs_scheme=protocol != "grpc")
    if not address:
        raise ValueError(f"{name} must be a URL, such as {default}")
    if protocol == "grpc":
        check_grpc_headers()
    return Destination(exporter, address)


def check_grpc_headers() -> None:
    """gRPC would complain of an illegal one at each batch, straight to standard error."""
    name, headers = otlp_variable("HEADERS")
    for header in headers.split(","):
        if "=" in header and not GRPC_HEADER.fullmatch(unquote(header).strip()):
            raise ValueError(f"{name} has a character that gRPC cannot send")


def address_of(endpoint: str, needs_scheme: bool) -> str | None:
    """The scheme, host and port. None for an endpoint that no exporter could reach."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        _ = url.port  # raises unless it is a number
    except ValueError:
        return None
    if needs_scheme and not (url.scheme in ("http", "https") and url.hostname):
        return None
    host = url.netloc.rpartition("@")[2]
    return f"{url.scheme}://{host}" if url.scheme else host
