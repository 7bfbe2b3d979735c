"""Reads a reply of Gemma 4, which may open its thought channel again, and may garble the tags."""

from ..formats import GEMMA
from ..gemma import CALL_CLOSE, CALL_OPEN, QUOTE
from .splitter import Splitter
from .stream import SPACE, Reading

BETWEEN_THOUGHTS = "\n"


class ThoughtSplitter(Splitter):
    """A thought is reasoning anywhere outside a call. A tag that is repeated, or matches none, is dropped."""

    def _read(self) -> Reading[None]:
        yield from self._start()
        # A grammar lets no tag follow, so whatever its strings spell is none.
        tags = () if self._shape.constrained else (GEMMA.open, GEMMA.close, CALL_OPEN)
        while tag := (yield from self._pass_until(*tags)):
            if tag == CALL_OPEN:
                yield from self._call()
            elif tag == GEMMA.open:
                yield from self._opened()
            else:
                yield from self._closed()

    def _start(self) -> Reading[None]:
        stream = self._stream
        if self.in_reasoning:
            if not self._shape.continues_reasoning:
                yield from self._drop_layout()
            yield from self._thought()
            return
        yield from stream.take_while(SPACE)
        if (yield from stream.accept(GEMMA.open)):
            yield from self._opened()
        elif (yield from stream.peek(GEMMA.close)):
            stream.cut()
        elif not self._shape.constrained and (yield from stream.accept(f"{GEMMA.label}\n")):
            yield from self._thought_if_closed()

    def _opened(self) -> Reading[None]:
        self.in_reasoning = (yield from self._take_opening()) or self._shape.constrained
        if self.in_reasoning or not self._has_text[False]:
            yield from self._drop_layout()
        yield from self._thought() if self.in_reasoning else self._thought_if_closed()

    def _take_opening(self) -> Reading[bool]:
        """Drop the tag that was just taken, and any repeats of it. Then take its label, if that follows."""
        stream = self._stream
        while True:
            stream.cut()
            yield from stream.take_while(SPACE)
            if not (yield from stream.accept(GEMMA.open)):
                return bool((yield from stream.accept(GEMMA.label)))

    def _thought_if_closed(self) -> Reading[None]:
        """After half an opening, only the closing tag shows that the text was no answer."""
        stream = self._stream
        text = yield from stream.take_until(GEMMA.open, GEMMA.close, CALL_OPEN)
        if stream.at(GEMMA.close):
            stream.cut()
            self.in_reasoning = True
            self._pass(text.lstrip())
            yield from self._thought()

    def _thought(self) -> Reading[None]:
        self.in_reasoning = True
        while (tag := (yield from self._pass_until(GEMMA.open, GEMMA.close))) == GEMMA.open:
            yield from self._take_opening()
            yield from self._drop_layout()
            self._separate(True, BETWEEN_THOUGHTS)
        if tag:
            self.in_reasoning = False
            self._sections.append("")  # shows where it ended, even if another follows in the same piece
            self._separate(True, BETWEEN_THOUGHTS)
            yield from self._closed()

    def _closed(self) -> Reading[None]:
        """Inside the answer, the white space after the tag may be all that keeps two words apart."""
        self._stream.cut()
        if not self._has_text[False]:
            yield from self._drop_layout()

    def _call(self) -> Reading[None]:
        """Pass it on whole. A string may hold any tag."""
        while (yield from self._pass_until(QUOTE, CALL_CLOSE)) == QUOTE:
            yield from self._pass_until(QUOTE)
