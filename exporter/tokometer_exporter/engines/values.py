"""Takes values out of another program's JSON. One that is missing, or cannot be right, is None."""

import json
from typing import Any

LARGEST = 2**53  # a float holds every count up to this
MILLISECONDS = 1e3  # in a second
NANOSECONDS = 1e9


def parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def value_at(body: Any, *path: str) -> Any:
    for key in path:
        body = body.get(key) if isinstance(body, dict) else None
    return body


def amount_at(body: Any, *path: str) -> float | None:
    value = value_at(body, *path)
    return value if type(value) in (int, float) and 0 <= value <= LARGEST else None


def count_at(body: Any, *path: str) -> int | None:
    amount = amount_at(body, *path)
    return None if amount is None else round(amount)


def seconds_at(body: Any, *path: str, unit: float = 1) -> float | None:
    """`unit` is how many of the value make a second."""
    amount = amount_at(body, *path)
    return None if amount is None else amount / unit


def text_at(body: Any, *path: str) -> str | None:
    value = value_at(body, *path)
    return value if isinstance(value, str) and value else None


def objects_at(body: Any, *path: str) -> list[dict[str, Any]]:
    value = value_at(body, *path)
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def known(**amounts: float | None) -> dict[str, float]:
    return {name: amount for name, amount in amounts.items() if amount is not None}


def load_gauges(running: float | None, waiting: float | None) -> dict[str, float]:
    gauges = known(running=running, waiting=waiting)
    return gauges | {"active": sum(gauges.values())} if gauges else {}
