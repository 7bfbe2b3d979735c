"""The special tokens that a tokenizer puts around a text or a pair, and how an input is cut to fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, Self


class Input(NamedTuple):
    tokens: list[int]
    second_text: int = 0  # where its tokens of the second type begin, if it has any


def shared_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """The longer text loses tokens first, as in transformers."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


@dataclass(frozen=True)
class Frame:
    """Joins texts that were tokenised alone, just as the tokenizer would have.

    So a query is tokenised once for all its documents. Nor is the tokenizer asked to truncate: for a pair it
    builds every combination of the pieces that it cuts off, which can take gigabytes.
    """

    before: list[int]
    between: list[int]  # the two texts of a pair
    after: list[int]
    first_type_between: int | None  # so many of `between` have the first text's type. None: all is one type.

    @classmethod
    def of(cls, tokenizer: Any, pair: bool, has_types: bool) -> Self:
        texts = ("a", "b") if pair else ("a",)
        encoded = tokenizer(*texts)
        owners = encoded.sequence_ids()  # each token's text, or None for a special one
        tokens = encoded["input_ids"]
        spans = [
            [place for place, _ in run]
            for owner, run in groupby(enumerate(owners), lambda each: each[1])
            if owner is not None
        ]
        first_end = spans[0][-1] + 1
        types = encoded.get("token_type_ids", ()) if pair and has_types else ()
        return cls(
            before=tokens[: spans[0][0]],
            between=tokens[first_end : spans[-1][0]],
            after=tokens[spans[-1][-1] + 1 :],
            first_type_between=types.index(1) - first_end if 1 in types else None,
        )

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def within(self, tokens: list[int]) -> list[int] | None:
        """The text's own tokens, or None if the frame is not around them."""
        inner = tokens[len(self.before) : len(tokens) - len(self.after)]
        return inner if tokens == [*self.before, *inner, *self.after] else None

    def around(self, query: Sequence[int], text: Sequence[int], limit: int) -> Input:
        """At most `limit` tokens. The query is empty unless this is the frame of a pair."""
        query_length, text_length = shared_lengths(len(query), len(text), limit - len(self))
        opening = [*self.before, *query[:query_length]]
        second_text = 0 if self.first_type_between is None else len(opening) + self.first_type_between
        return Input([*opening, *self.between, *text[:text_length], *self.after], second_text)
