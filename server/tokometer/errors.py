"""Errors that are meant for people."""

import re
import reprlib

CLIENT_LEFT = 499  # nginx's status for it. Nobody reads the response, but it is counted.
QUOTED_CHARACTERS = 200  # the most of a client's own text that a message repeats


class StartupError(Exception):
    """The server cannot start. The message is one line that says what to do."""


class ShortOfMemory(StartupError):
    """A model would fit if others were unloaded."""

    def __init__(self, needed_bytes: int) -> None:
        super().__init__(f"the model needs {needed_bytes / 1e9:.1f} GB of memory, and other models hold it")
        self.needed_bytes = needed_bytes


class RequestError(Exception):
    """A request cannot be served. Each API gives this its own shape.

    `param` is the path to the field at fault. It starts with one of the API's own fields, and may go on
    into keys that the client chose. `known_path` is its start, as far as that is known to hold no such key.
    """

    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: str = "invalid_value",
        status: int = 400,
        known_path: str | None = None,
    ):
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = status
        self._known_path = known_path

    @property
    def logged_param(self) -> str | None:
        """As much of `param` as holds no text of the client's."""
        outermost = re.match(r"[a-z_]+", self.param or "")
        return self._known_path or (outermost[0] if outermost else None)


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
