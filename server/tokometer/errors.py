"""Errors that are meant for people."""

import reprlib

from tokometer_exporter.errors import CLIENT_LEFT as CLIENT_LEFT
from tokometer_exporter.errors import RequestError as RequestError
from tokometer_exporter.errors import StartupError as StartupError
from tokometer_exporter.records import Memory

QUOTED_CHARACTERS = 200  # the most of a client's own text that a message repeats


class ShortOfMemory(StartupError):
    """A model would fit if others were unloaded."""

    def __init__(self, needed_bytes: int, memory: Memory = "host") -> None:
        super().__init__(f"the model needs {needed_bytes / 1e9:.1f} GB of memory, and other models hold it")
        self.needed_bytes = needed_bytes
        self.memory = memory


def drop_traceback(error: BaseException | None) -> None:
    """Its frames hold a request's body, and often the error too: a cycle, which would be freed late."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def not_ready(what: str, phase: str) -> RequestError:
    return RequestError(f"{what} is {phase}; try again shortly", None, "unavailable", 503)


def shutting_down() -> RequestError:
    return RequestError("The server is shutting down", None, "unavailable", 503)


def internal_error() -> RequestError:
    """For a fault of ours. Its cause goes to the log, not to the client."""
    return RequestError("Internal error", None, "internal_error", 500)


class BadValue(ValueError):
    """A key of a file has a value that cannot be used. The caller knows which file."""

    def __init__(self, key: str, value: object, rule: str) -> None:
        super().__init__(f"{key} is {reprlib.repr(value)}, but {rule}")
        self.rule = rule


class Incapable(RequestError):
    """A model was asked for what it cannot do. Whoever knows the other models adds one that can."""

    def __init__(self, message: str, param: str, capability: str) -> None:
        super().__init__(message, param, "unsupported_value")
        self.capability = capability
