"""What the readers of each family's reasoning have in common."""

from abc import ABC, abstractmethod

from ...generation import Reasoning
from ..shape import ReplyShape
from .stream import SPACE, Ending, Reading, TextStream
from .written import Section


class Splitter(ABC):
    """Feed it each piece of a reply, and then call `finish` once. Both return the new sections, in order."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._stream = TextStream()
        self._sections: list[Section] = []
        self._separators = {True: "", False: ""}  # owed before more reasoning, and before more answer
        self._has_text = {True: False, False: False}  # some reasoning has come, and some answer
        self._reading = self._read()
        self.in_reasoning = bool(shape.reasoning) and shape.starts_reasoning
        self.answer_closed = False  # by its own tag, so white space before that is no text
        self.reply_ended = False  # the model has gone on in another's name, and the rest is ignored

    def feed(self, text: str) -> list[Section]:
        self._stream.add(text)
        next(self._reading, None)
        sections = self._sections
        self._sections = []
        return sections

    def finish(self, ending: Ending) -> list[Section]:
        self._stream.end(ending)
        return self.feed("")

    @abstractmethod
    def _read(self) -> Reading[None]:
        """Reads the whole reply."""

    def _pass(self, text: str) -> None:
        if not text:
            return
        text = self._separators[self.in_reasoning] + text
        self._separators[self.in_reasoning] = ""
        self._has_text[self.in_reasoning] = True
        self._sections.append(Reasoning(text) if self.in_reasoning else text)

    def _separate(self, is_reasoning: bool, separator: str) -> None:
        if self._has_text[is_reasoning]:
            self._separators[is_reasoning] = separator

    def _pass_up_to(self, *tags: str) -> Reading[str | None]:
        """Pass text on as it comes, and return the tag that is next. None if the reply ends first."""
        stream = self._stream
        while True:
            stream.take_ready(*tags)
            self._pass(stream.cut())
            if stream.at(*tags) or stream.ended:
                return stream.at(*tags)
            yield

    def _pass_until(self, *tags: str) -> Reading[str | None]:
        """This also takes the tag, which is passed on with the next text unless it is cut."""
        tag = yield from self._pass_up_to(*tags)
        self._stream.take(len(tag or ""))
        return tag

    def _drop_layout(self) -> Reading[None]:
        """Drop the tag that was just taken, with the white space around it."""
        yield from self._stream.take_while(SPACE)
        self._stream.cut()
