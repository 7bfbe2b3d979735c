"""Turns what the OpenTelemetry SDK logs into a few warnings that hold no secret.

The SDK logs each retry of each batch, and quotes the headers and URLs that it cannot use. So none of its
records reaches the server's log, and no text is taken from their arguments.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from http import HTTPStatus

log = logging.getLogger("tokometer.traces")

QUIET_SECONDS = 600  # between two warnings of a collector that comes and goes
PLACEHOLDER = re.compile(r"%[.\d]*[a-z]")
VARIABLE = re.compile(r"OTEL_[A-Z_]+")
STATUS_BY_PHRASE = {status.phrase: status.value for status in HTTPStatus}


class TraceWarnings(logging.Handler):
    """Takes over the SDK's logger. The ledger's thread and the exporter's both call it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(logging.WARNING)
        self._clock = clock
        self._complaints: list[str] | None = None  # collected while the SDK reads its variables
        self._has_complained = False
        self._reason = ""  # of the latest failure to send
        self._failing: set[str] = set()  # the addresses whose failure has been reported
        self._quiet_until = float("-inf")
        sdk_log = logging.getLogger("opentelemetry")
        sdk_log.handlers = [self]
        sdk_log.propagate = False

    @contextmanager
    def starting(self) -> Iterator[None]:
        """The values that the SDK passes over inside this block make one warning."""
        complaints: list[str] = []
        self._complaints = complaints
        yield
        self._complaints = None
        if complaints:
            log.warning("Traces ignore a bad OTEL_* value: %s", "; ".join(dict.fromkeys(complaints)))

    def emit(self, record: logging.LogRecord) -> None:
        if self._complaints is not None:
            self._complaints.append(without_values(record))
        elif record.name.startswith("opentelemetry.exporter"):
            self._reason = reason_in(record) or self._reason
        elif not (self._has_complained or self._reason or self._failing):  # an outage has its own warning
            self._has_complained = True
            log.warning("Traces are incomplete: %s", without_values(record))

    def failed(self, address: str, reason: str = "") -> None:
        if address in self._failing or self._clock() < self._quiet_until:
            return
        self._failing.add(address)
        self._quiet_until = self._clock() + QUIET_SECONDS
        reason = reason or self._reason or "no answer"
        log.warning("Cannot send traces to %s (%s). Spans are dropped until it takes them.", address, reason)

    def sent(self, address: str) -> None:
        self._reason = ""
        if address in self._failing:
            self._failing.remove(address)
            log.info("Traces reach %s again", address)


def without_values(record: logging.LogRecord) -> str:
    """The record's message, with only those arguments that are the name of a variable."""
    arguments = map(str, record.args or ())

    def shown(_: re.Match[str]) -> str:
        argument = next(arguments, "")
        return argument if VARIABLE.fullmatch(argument) else "…"

    return PLACEHOLDER.sub(shown, str(record.msg)).rstrip(".")


def reason_in(record: logging.LogRecord) -> str | None:
    for argument in record.args or ():
        match argument:
            case Enum():
                return f"gRPC status {argument.name}"
            case int():
                return f"HTTP status {argument}"
            case str() if argument in STATUS_BY_PHRASE:
                return f"HTTP status {STATUS_BY_PHRASE[argument]}"
            case BaseException():
                return reason_of_error(argument)
    return None


def reason_of_error(error: BaseException) -> str:
    """The system's words for its root, or else its type. Its own message may quote a header or a URL."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and isinstance(cause.errno, int) and cause.strerror:
            return cause.strerror
        cause = cause.__cause__ or cause.__context__
    return type(error).__name__
