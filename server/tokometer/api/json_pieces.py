"""Writes JSON of any size in small pieces. One call of json.dumps would stop every thread until it ended."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tokometer_exporter.responses import to_json

Dumps = Callable[[Any], str]
PIECE_VALUES = 1024
CHARACTERS_PER_VALUE = 64  # a string counts as one value for each this many
PIECE_CHARACTERS = PIECE_VALUES * CHARACTERS_PER_VALUE
BATCH_ITEMS = 64
MAPPED_BATCH_ITEMS = 16


@dataclass(frozen=True, slots=True)
class Mapped:
    """An array whose items are made only as they are written, in order. Each must be small."""

    convert: Callable[[Any], Any]
    items: Sequence[Any]
    batch: int = MAPPED_BATCH_ITEMS  # how many make a piece


def mapped(convert: Callable[[Any], Any], items: Sequence[Any]) -> Mapped | list[Any]:
    """A short array is made at once."""
    return Mapped(convert, items) if len(items) > MAPPED_BATCH_ITEMS else [convert(item) for item in items]


def fits_a_piece(value: Any) -> bool:
    room = PIECE_VALUES
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            room -= len(item) // CHARACTERS_PER_VALUE
        elif isinstance(item, list | dict):
            room -= len(item)
            if room >= 0:
                pending += item
                pending += item.values() if isinstance(item, dict) else ()
        if room < 0 or isinstance(item, Mapped):
            return False
    return True


def json_pieces(value: Any, dumps: Dumps = to_json) -> Iterator[str]:
    """Joined, they are what `dumps` would give. It must write no spaces, and all keys must be strings."""
    if fits_a_piece(value):
        yield dumps(value)
    elif isinstance(value, str):
        yield '"'
        for start in range(0, len(value), PIECE_CHARACTERS):
            yield dumps(value[start : start + PIECE_CHARACTERS])[1:-1]
        yield '"'
    elif isinstance(value, dict):
        yield from object_pieces(value, dumps)
    elif isinstance(value, Mapped):
        yield from mapped_pieces(value, dumps)
    else:
        yield from array_pieces(value, dumps)


def json_text(value: Any) -> str:
    """`to_json`, for a value that a client chose."""
    return "".join(json_pieces(value))


def object_pieces(members: dict[str, Any], dumps: Dumps) -> Iterator[str]:
    before = "{"
    for key, value in members.items():
        yield f"{before}{dumps(key)}:"
        yield from json_pieces(value, dumps)
        before = ","
    yield "}"


def array_pieces(items: list[Any], dumps: Dumps) -> Iterator[str]:
    before = "["
    for start in range(0, len(items), BATCH_ITEMS):
        batch = items[start : start + BATCH_ITEMS]
        if fits_a_piece(batch):
            yield before + dumps(batch)[1:-1]
            before = ","
            continue
        for item in batch:
            yield before
            yield from json_pieces(item, dumps)
            before = ","
    yield "]"


def mapped_pieces(array: Mapped, dumps: Dumps) -> Iterator[str]:
    yield "["
    for start in range(0, len(array.items), array.batch):
        batch = [array.convert(item) for item in array.items[start : start + array.batch]]
        yield ("," if start else "") + dumps(batch)[1:-1]
    yield "]"
