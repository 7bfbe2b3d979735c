"""Decides whether to send traces. It imports nothing of OpenTelemetry unless the environment asks for them."""

from typing import Protocol

from .sinks import Sink


class Traces(Sink, Protocol):
    """A sink that sends a span for each request."""

    def close(self) -> None:
        """Send what is left. It returns within about two seconds, whatever the collector does."""


def open_traces(version: str) -> Traces | None:
    """The sink that the OTEL_* variables ask for. None if they ask for none, or for one that cannot be made."""
    return None
