"""Errors that are meant for people, which a server and a watcher both raise."""

import re

CLIENT_LEFT = 499  # nginx's status for it. Nobody reads the response, but it is counted.


class StartupError(Exception):
    """The server cannot start. The message is one line that says what to do."""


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
