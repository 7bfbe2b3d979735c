"""Ends a suggestion for an editor at the end of a line."""

from ..generation import Event, LineLimits, Text

INDENTATION = " \t"


class LineCutter:
    """Passes one choice's events on until its text reaches one of the limits. After that it passes no text.

    The first line is always whole. As in llama.cpp, an empty line counts as one that is not indented.
    """

    def __init__(self, limits: LineLimits) -> None:
        self._limits = limits
        self._first_output_at: float | None = None
        self._indent: int | None = None  # of the current line so far; None once its text has begun
        self.cut = False

    def feed(self, events: list[Event], at: float) -> list[Event]:
        if self._first_output_at is None:
            self._first_output_at = at
        seconds = self._limits.seconds
        late = seconds is not None and at - self._first_output_at > seconds
        passed: list[Event] = []
        for event in events:
            if not isinstance(event, Text):
                passed.append(event)
            elif not self.cut and (text := self._within_limits(event.text, late)):
                passed.append(Text(text))
        return passed

    def _within_limits(self, text: str, late: bool) -> str:
        for position, character in enumerate(text):
            if self._indent is not None and character in INDENTATION:
                self._indent += 1
                continue
            too_shallow = self._indent is not None and self._indent < self._limits.least_indent
            if too_shallow or (late and character == "\n"):
                self.cut = True
                return text[:position]
            self._indent = 0 if character == "\n" else None
        return text
