"""Measures JSON without parsing it."""

from dataclasses import dataclass

from .errors import RequestError

MAX_VALUES = 1 << 19
MAX_CONTAINERS = 1 << 17  # the garbage collector visits each, and no other thread runs meanwhile
# About what Python needs to hold a value, and to hold a container with the request's fields made from it.
VALUE_BYTES = 48
CONTAINER_BYTES = 512
VALUE_COST = 16  # reading and rendering a value takes about as long as tokenising this many bytes


@dataclass
class JsonSize:
    length: int = 0
    values: int = 0
    containers: int = 0  # arrays and objects
    keys: int = 0

    @property
    def parsed_bytes(self) -> int:
        """The memory that it takes once parsed, beyond its length."""
        return self.values * VALUE_BYTES + self.containers * CONTAINER_BYTES

    @property
    def cost(self) -> int:
        """For a `Worker`."""
        return self.length + self.values * VALUE_COST


class JsonCounter:
    """Counts the punctuation outside strings, in text that comes in slices."""

    def __init__(self, subject: str = "The JSON") -> None:
        """`subject` is what an error calls the text."""
        self.size = JsonSize()
        self._subject = subject
        self._in_string = False
        self._open_escape = ""

    def feed(self, text: str) -> None:
        """Raises a RequestError as soon as a count passes its limit."""
        outside = self._outside_strings(text)
        opened = outside.count("[") + outside.count("{")
        size = self.size
        size.length += len(text)
        size.containers += opened
        size.values += opened + outside.count(",")  # a container's first value follows no comma
        size.keys += outside.count(":")
        if size.values > MAX_VALUES:
            raise self._too_many(f"{MAX_VALUES} values")
        if size.containers > MAX_CONTAINERS:
            raise self._too_many(f"{MAX_CONTAINERS} arrays and objects")

    def _outside_strings(self, text: str) -> str:
        unescaped = (self._open_escape + text).replace("\\\\", "").replace('\\"', "")
        self._open_escape = "\\" if unescaped.endswith("\\") else ""
        parts = unescaped.split('"')
        outside = parts[1::2] if self._in_string else parts[::2]
        if len(parts) % 2 == 0:
            self._in_string = not self._in_string
        return "".join(outside)

    def _too_many(self, limit: str) -> RequestError:
        return RequestError(f"{self._subject} holds more than {limit}", None, "limit_exceeded")
