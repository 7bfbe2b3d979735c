"""Finds stop strings in text that arrives in pieces."""

from array import array
from collections.abc import Sequence

START = 0  # the state in which no stop string has begun
NO_CHARACTER = -1


class StopStrings:
    """An Aho-Corasick automaton. It never changes, so all the choices of a request share one.

    A state is a prefix of a stop string. On average a character costs at most two moves, however many and
    however long the strings are. A string's states are numbered in a row, so the tables are flat arrays.
    """

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._onward = array("i", [NO_CHARACTER])  # the character that leads to the next state in the row
        self._branches: dict[tuple[int, int], int] = {}  # every other edge, by state and character
        self.lengths = array("i", [0])  # of each state's prefix
        paths = [self._insert(stop) for stop in stops]

        self._stops: list[str | None] = [None, *stops]
        self._endings = array("i", [0]) * len(self.lengths)  # indices into `_stops`
        self._fallbacks = array("i", [START]) * len(self.lengths)  # the longest suffix that is a state too
        for number, path in enumerate(paths, 1):
            self._endings[path[-1]] = number
        self._link(stops, paths)

    def __bool__(self) -> bool:
        return bool(self._branches)

    def after(self, state: int, character: str) -> int:
        code = ord(character)
        while (child := self._child(state, code)) is None:
            if state == START:
                return START
            state = self._fallbacks[state]
        return child

    def ending_at(self, state: int) -> str | None:
        """The longest stop string that ends here."""
        return self._stops[self._endings[state]]

    def _child(self, state: int, code: int) -> int | None:
        return state + 1 if self._onward[state] == code else self._branches.get((state, code))

    def _insert(self, stop: str) -> list[int]:
        """Returns the state after each of its characters."""
        codes = [ord(character) for character in stop]
        path: list[int] = []
        state = START
        while len(path) < len(codes) and (child := self._child(state, codes[len(path)])) is not None:
            state = child
            path.append(state)
        if rest := codes[len(path) :]:
            first = len(self.lengths)
            self._branches[state, rest[0]] = first
            self._onward.extend([*rest[1:], NO_CHARACTER])
            self.lengths.extend(range(len(path) + 1, len(codes) + 1))
            path += range(first, len(self.lengths))
        return path

    def _link(self, stops: Sequence[str], paths: list[list[int]]) -> None:
        """Shorter prefixes come first, since a state's fallback is shorter than the state."""
        for position in range(1, max(map(len, stops), default=0)):
            for stop, path in zip(stops, paths, strict=True):
                if position < len(stop):
                    state = path[position]
                    fallback = self.after(self._fallbacks[path[position - 1]], stop[position])
                    self._fallbacks[state] = fallback
                    self._endings[state] = self._endings[state] or self._endings[fallback]


class StopScanner:
    """Passes one text on as soon as it cannot be the start of a stop string. The first to end wins."""

    def __init__(self, stops: StopStrings) -> None:
        self._stops = stops
        self._state = START
        self._held = ""
        self.found: str | None = None
        self.enabled = True  # it may start switched off, and all text then passes

    def feed(self, piece: str) -> str:
        """The text that can be passed on now. Once `found` is set, the reply has ended: feed no more."""
        if not (self.enabled and self._stops):
            return piece
        text = self._held + piece
        for end, character in enumerate(piece, len(self._held) + 1):
            self._state = self._stops.after(self._state, character)
            if stop := self._stops.ending_at(self._state):
                self.found = stop
                self.flush()
                return text[: end - len(stop)]
        start = len(text) - self._stops.lengths[self._state]
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        self._state = START
        return held
