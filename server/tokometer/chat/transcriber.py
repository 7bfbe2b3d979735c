"""Turns one choice's tokens into events."""

import codecs

from tokometer_exporter.records import Finish

from ..generation import End, Event, Text
from .reply import ReplyParser
from .shape import ReplyShape
from .stops import StopScanner
from .tables import ReplyTables
from .vocabulary import Vocabulary


class Transcriber:
    """Each token passes four stages: its bytes, whole UTF-8 characters, the stop strings, and the parser.

    Stop strings that the reasoning could merely repeat are left to the parser, which knows where it ends.
    A stage may hold text back, so a token can give no event or several. Feed tokens until the engine
    ends the sequence or `stopped` is true, and then call `finish` once for the rest.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stop_tokens: frozenset[int],
        tables: ReplyTables,
        shape: ReplyShape,
        new_text: bool,
        min_tokens: int = 0,
    ) -> None:
        """`new_text` says that the tokens start a text, and do not continue the prompt's."""
        self._vocabulary = vocabulary
        self._stop_tokens = stop_tokens
        self._markers = shape.markers
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopScanner(tables.stops_anywhere)
        self._parser = ReplyParser(shape, tables) if self._markers else None
        self._drop_first_space = new_text and vocabulary.pads_start
        self._tokens_owed = min_tokens  # before a stop string counts
        self.reasoning_tokens = 0

    @property
    def stopped(self) -> bool:
        """The text has ended the reply, which the engine cannot know."""
        return self._stop_string is not None or bool(self._parser and self._parser.complete)

    @property
    def _stop_string(self) -> str | None:
        # The parser sees only text that comes before a stop string found here.
        return (self._parser.stop_string if self._parser else None) or self._stops.found

    @property
    def _in_reasoning(self) -> bool:
        return self._parser is not None and self._parser.in_reasoning

    def feed(self, token: int) -> list[Event]:
        piece = b"" if token in self._stop_tokens else self._vocabulary.visible_piece(token, self._markers)
        if self._drop_first_space and piece:
            piece = piece.removeprefix(b" ")
            self._drop_first_space = False
        text = self._characters.decode(piece)
        if self._tokens_owed or not self._stops.enabled:
            self._enable_stops(self._tokens_owed == 0)
            self._tokens_owed = max(0, self._tokens_owed - 1)
        was_in_reasoning = self._in_reasoning
        events = self._parse(self._stops.feed(text))
        if was_in_reasoning and self._in_reasoning:
            self.reasoning_tokens += 1
        return events

    def finish(self, finish: Finish) -> tuple[list[Event], End]:
        rest = ""
        if not self.stopped:
            cut_character = self._characters.decode(b"", final=True)
            rest = self._stops.feed(cut_character) + self._stops.flush()
        events = self._parse(rest)
        if self._parser:
            events += self._parser.finish(finish, self._stops.found)
        if finish == "length" and self._stop_string:  # it was in the text that had been held back
            finish = "stop"
        if finish == "stop" and self._parser and self._parser.call_count:
            finish = "tool_calls"
        return events, End(finish, self._stop_string)

    def _enable_stops(self, enabled: bool) -> None:
        self._stops.enabled = enabled
        if self._parser:
            self._parser.enable_stops(enabled)

    def _parse(self, text: str) -> list[Event]:
        if self._parser:
            return self._parser.feed(text)
        return [Text(text)] if text else []
