"""Splits a reply into its reasoning and its answer."""

from ..formats import ReasoningFormat
from .splitter import Splitter
from .stream import SPACE, Reading


class SectionSplitter(Splitter):
    """Reasoning counts only at the reply's start.

    Its tags, any tags around the answer that follows it, and the white space after each of those are dropped.
    """

    def _read(self) -> Reading[None]:
        shape = self._shape
        if shape.reasoning and (yield from self._open_reasoning(shape.reasoning)):
            if not (yield from self._pass_until(shape.reasoning.close)):
                return
            self.in_reasoning = False
            yield from self._drop_layout()
            tags = shape.reasoning.answer_tags
            if tags and (yield from self._open_answer(tags[0])):
                yield from self._tagged_answer(tags[1])
        elif shape.answer_tags:
            yield from self._open_answer(shape.answer_tags[0])  # unless the prompt has
            yield from self._tagged_answer(shape.answer_tags[1])
        yield from self._pass_until()

    def _open_reasoning(self, tags: ReasoningFormat) -> Reading[bool]:
        if self._shape.continues_reasoning:
            return True
        yield from self._stream.take_while(SPACE)
        if (yield from self._stream.accept(tags.open)):  # a model may repeat the prompt's tag
            self.in_reasoning = True
        if self.in_reasoning:
            yield from self._drop_layout()
        return self.in_reasoning

    def _open_answer(self, tag: str) -> Reading[bool]:
        yield from self._stream.take_while(SPACE)
        if not (yield from self._stream.accept(tag)):
            return False
        yield from self._drop_layout()
        return True

    def _tagged_answer(self, close: str) -> Reading[None]:
        """The tag closes the answer only before the reply's end or a call. Elsewhere it is text."""
        stream = self._stream
        format = self._shape.tool_format
        while (yield from self._pass_until(close)):
            yield from stream.take_while(SPACE)
            if stream.exhausted or (format and (yield from stream.peek(format.open))):
                stream.cut()
                self.answer_closed = True
                return
