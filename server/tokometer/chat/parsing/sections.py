"""Splits a reply into its reasoning and its answer."""

from ...generation import Reasoning
from ..formats import ReasoningFormat
from ..shape import ReplyShape
from .stream import SPACE, Ending, Reading, TextStream
from .written import Section


class SectionSplitter:
    """Feed it each piece, and then call `finish` once. Both return the new reasoning and the new answer.

    Reasoning counts only at the reply's start. Its tags, any tags around the answer that follows it, and the
    white space after each of those are dropped.
    """

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._stream = TextStream()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._reading = self._read()
        self.in_reasoning = bool(shape.reasoning) and shape.starts_reasoning
        self.answer_closed = False  # by its own tag

    def feed(self, text: str) -> list[Section]:
        self._stream.add(text)
        next(self._reading, None)
        sections: list[Section] = []
        if reasoning := "".join(self._reasoning):
            sections.append(Reasoning(reasoning))
        if answer := "".join(self._answer):
            sections.append(answer)
        self._reasoning.clear()
        self._answer.clear()
        return sections

    def finish(self, ending: Ending) -> list[Section]:
        self._stream.end(ending)
        return self.feed("")

    def _read(self) -> Reading[None]:
        shape = self._shape
        if shape.reasoning and (yield from self._open_reasoning(shape.reasoning)):
            if not (yield from self._pass_until(self._reasoning, shape.reasoning.close)):
                return
            self.in_reasoning = False
            yield from self._drop_layout()
            tags = shape.reasoning.answer_tags
            if tags and (yield from self._open_answer(tags[0])):
                yield from self._tagged_answer(tags[1])
        elif shape.answer_tags:
            yield from self._open_answer(shape.answer_tags[0])  # unless the prompt has
            yield from self._tagged_answer(shape.answer_tags[1])
        yield from self._pass_until(self._answer)

    def _open_reasoning(self, tags: ReasoningFormat) -> Reading[bool]:
        if self._shape.continues_reasoning:
            return True
        yield from self._stream.take_while(SPACE)
        if (yield from self._stream.accept(tags.open)):  # a model may repeat the prompt's tag
            if tags.label:
                yield from self._stream.accept(tags.label)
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
        while (yield from self._pass_until(self._answer, close)):
            yield from stream.take_while(SPACE)
            if stream.exhausted or (format and (yield from stream.peek(format.open))):
                stream.cut()
                self.answer_closed = True
                return

    def _pass_until(self, section: list[str], *tags: str) -> Reading[bool]:
        """Pass text on as it comes, and then take the tag. False if the reply ends first."""
        stream = self._stream
        while True:
            stream.take_ready(*tags)
            section.append(stream.cut())
            if tag := stream.at(*tags):
                stream.take(len(tag))
                return True
            if stream.ended:
                return False
            yield

    def _drop_layout(self) -> Reading[None]:
        """Drop the tag that was just taken, with the white space around it."""
        yield from self._stream.take_while(SPACE)
        self._stream.cut()
