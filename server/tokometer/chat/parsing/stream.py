"""Lets a parser read text that arrives in pieces as if it had all of it."""

import re
from collections.abc import Generator, Sequence
from typing import Literal, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it has to wait for more text, and returns a T
Ending = Literal["model", "stop_string", "length"]  # what ended a text
SPACE = re.compile(r"\s*")


def partial_start(text: str, tag: str) -> int:
    """Where the longest ending of the text that could grow into the tag begins, or the text's length."""
    start = text.find(tag[0], max(0, len(text) - len(tag) + 1))
    while start >= 0 and not tag.startswith(text[start:]):
        start = text.find(tag[0], start + 1)
    return start if start >= 0 else len(text)


class TextStream:
    """Text with a position that only moves forward.

    A parser is a generator that calls the waiting methods with `yield from`, and is resumed after each
    `add` and after `end`. They return only once more text could not change their result, so a parser cannot
    depend on where the pieces were cut. Only a bounded look-ahead is read twice, so it takes linear time.
    All that is taken is kept until `cut` hands it over, so a parser that gives up loses nothing.
    """

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._taken: list[str] = []
        self.taken_length = 0  # since the last cut
        self.ending: Ending | None = None

    def add(self, piece: str) -> None:
        self._text = self._text[self._at :] + piece
        self._at = 0

    def end(self, ending: Ending) -> None:
        self.ending = ending

    @property
    def ended(self) -> bool:
        return self.ending is not None

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._text)

    def ends_here(self, *endings: Ending) -> bool:
        return self.exhausted and self.ending in endings

    def at(self, *tags: str) -> str | None:
        """The first of the tags that comes next in the text so far."""
        return next((tag for tag in tags if self._text.startswith(tag, self._at)), None)

    def take(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        self._taken.append(text)
        self.taken_length += len(text)
        return text

    def cut(self) -> str:
        """All that has been taken since the last cut."""
        text = "".join(self._taken)
        self._taken = []
        self.taken_length = 0
        return text

    def take_ready(self, *tags: str) -> str:
        """Take the text so far, up to the first of the tags or to what may yet become one."""
        end = len(self._text)
        if tags and (found := re.compile("|".join(map(re.escape, tags))).search(self._text, self._at)):
            end = found.start()
        elif tags and not self.ended:
            unread = self._text[self._at :]
            end = self._at + min(partial_start(unread, tag) for tag in tags)
        return self.take(end - self._at)

    def take_until(self, *tags: str) -> Reading[str]:
        """Take the text up to the first of the tags, or to its end."""
        parts = [self.take_ready(*tags)]
        while not (self.ended or self.at(*tags)):
            yield
            parts.append(self.take_ready(*tags))
        return "".join(parts)

    def take_while(self, run: re.Pattern[str]) -> Reading[str]:
        """`run` is a class of characters, repeated any number of times."""
        parts = []
        while True:
            found = run.match(self._text, self._at)
            parts.append(self.take(len(found[0]) if found else 0))
            if self.ended or self._at < len(self._text):
                return "".join(parts)
            yield

    def take_character(self) -> Reading[str]:
        while not self.ended and self._at == len(self._text):
            yield
        return self.take(1)

    def peek(self, *tags: str) -> Reading[str | None]:
        """The first of the tags that comes next, if any does."""
        while not self.ended and self._may_become(tags):
            yield
        return self.at(*tags)

    def accept(self, *tags: str) -> Reading[str | None]:
        """Like `peek`, but this takes the tag."""
        tag = yield from self.peek(*tags)
        if tag:
            self.take(len(tag))
        return tag

    def look_ahead(self, length: int, *tags: str) -> Reading[tuple[str, str | None]]:
        """In the next `length` characters, the text before the first tag, and that tag. Takes nothing."""
        any_tag = re.compile("|".join(map(re.escape, tags)))
        while True:
            text = self._text[self._at : self._at + length]
            if found := any_tag.search(text):
                return text[: found.start()], found[0]
            if self.ended or len(text) == length:
                return text, None
            yield

    def _may_become(self, tags: Sequence[str]) -> bool:
        unread = len(self._text) - self._at
        return any(unread < len(tag) and tag.startswith(self._text[self._at :]) for tag in tags)
