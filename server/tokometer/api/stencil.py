"""Writes a stream's usual event, a token's text, without building and encoding its envelope each time."""

from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from typing import TypeGuard

from tokometer_exporter.responses import to_json

from ..generation import Reasoning, Text
from .adapter import Events
from .json_pieces import PIECE_CHARACTERS

BLANK = "\0"  # no id and no model's name is this


def are_plain(events: Events) -> TypeGuard[list[tuple[int, Text | Reasoning]]]:
    """Whether each can fill a stencil. Some APIs leave an empty text out, and a long one needs pieces."""
    for _, event in events:
        if not (isinstance(event, (Text, Reasoning)) and 0 < len(event.text) <= PIECE_CHARACTERS):
            return False
    return True


class Stencil:
    """An event that was written in the usual way, with BLANK for each JSON value that changes."""

    def __init__(self, pieces: Iterable[str]) -> None:
        escaped = "".join(pieces).replace("{", "{{").replace("}", "}}")
        self._format = escaped.replace(to_json(BLANK), "{}")

    def fill(self, *values: str | int) -> str:
        """What the usual way would give for these values, which are in the order of the blanks."""
        encoded = [encode_basestring_ascii(value) if isinstance(value, str) else value for value in values]
        return self._format.format(*encoded)
