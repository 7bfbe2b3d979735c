"""Measures JSON without parsing it."""

import re
from dataclasses import dataclass

from .errors import RequestError

MAX_VALUES = 1 << 19
MAX_CONTAINERS = 1 << 17  # the garbage collector visits each, and no other thread runs meanwhile
# About what Python needs to hold a value, and to hold a container with the request's fields made from it.
VALUE_BYTES = 48
CONTAINER_BYTES = 512
VALUE_COST = 16  # reading and rendering a value takes about as long as tokenising this many bytes
# Python stores every character of a string in as many bytes as its widest needs. By that number of bytes:
WIDE_CHARACTERS = {2: re.compile(r"[^\x00-\xff]"), 4: re.compile(r"[^\x00-\uffff]")}
WIDE_ESCAPES = {2: re.compile(r"\\u0?[1-9a-fA-F]"), 4: re.compile(r"\\u[dD][89abAB]")}
ESCAPE_OVERLAP = 3  # characters of such an escape that may lie in the slice before


@dataclass
class JsonSize:
    length: int = 0
    values: int = 0
    containers: int = 0  # arrays and objects
    keys: int = 0
    width: int = 1  # the bytes of its widest character

    @property
    def parsed_bytes(self) -> int:
        """The memory that it takes once parsed, beyond its length."""
        widening = self.length * (self.width - 1)
        return widening + self.values * VALUE_BYTES + self.containers * CONTAINER_BYTES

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
        self._tail = ""

    def feed(self, text: str) -> None:
        """Raises a RequestError as soon as a count passes its limit."""
        outside = self._outside_strings(text)
        opened = outside.count("[") + outside.count("{")
        size = self.size
        size.length += len(text)
        size.width = max(size.width, self._width(text))
        size.containers += opened
        size.values += opened + outside.count(",")  # a container's first value follows no comma
        size.keys += outside.count(":")
        if size.values > MAX_VALUES:
            raise self._too_many(f"{MAX_VALUES} values")
        if size.containers > MAX_CONTAINERS:
            raise self._too_many(f"{MAX_CONTAINERS} arrays and objects")

    def _width(self, text: str) -> int:
        text = self._tail + text
        self._tail = text[-ESCAPE_OVERLAP:]
        patterns = [*WIDE_ESCAPES.items(), *(() if text.isascii() else WIDE_CHARACTERS.items())]
        return max((width for width, pattern in patterns if pattern.search(text)), default=1)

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
