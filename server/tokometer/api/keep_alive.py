"""Reads Ollama's `keep_alive`: how long a model stays in memory once it is idle."""

import math
import re
from typing import Annotated, Any

from pydantic import PlainValidator

UNIT_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "\N{MICRO SIGN}s": 1e-6,
    "\N{GREEK SMALL LETTER MU}s": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
}
NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
TERM = re.compile(f"({NUMBER})({'|'.join(UNIT_SECONDS)})")
DURATION = re.compile(f"[+-]?(?:{TERM.pattern})+")
BARE_NUMBER = re.compile(f"[+-]?(?:{NUMBER})")
LONGEST_TEXT = 64
CENTURY_SECONDS = 100 * 365 * 24 * 3600  # any longer time is for ever, and might have no date
EXPECTED = 'must be a number of seconds, or a duration such as "10m" or "1h30m"'


def duration_seconds(text: str) -> float:
    """A duration as Go writes it, or a number of seconds in quotes."""
    if len(text) > LONGEST_TEXT:
        raise ValueError(EXPECTED)
    if BARE_NUMBER.fullmatch(text):
        return float(text)
    if not DURATION.fullmatch(text):
        raise ValueError(EXPECTED)
    seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in TERM.findall(text))
    return -seconds if text.startswith("-") else seconds


def read_keep_alive(value: Any) -> float | None:
    """In seconds. A negative time means for ever, which is infinity here."""
    if value == "":
        return None
    seconds = duration_seconds(value) if isinstance(value, str) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise ValueError(EXPECTED)
    return float(seconds) if 0 <= seconds <= CENTURY_SECONDS else math.inf


KeepAlive = Annotated[float | None, PlainValidator(read_keep_alive)]
