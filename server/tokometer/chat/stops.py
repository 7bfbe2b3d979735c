"""Finds stop strings in text that arrives in pieces."""


def partial_start(text: str, whole: str) -> int:
    """Where the longest ending of the text that could grow into `whole` begins, or the text's length."""
    start = text.find(whole[0], max(0, len(text) - len(whole) + 1))
    while start >= 0 and not whole.startswith(text[start:]):
        start = text.find(whole[0], start + 1)
    return start if start >= 0 else len(text)


class StopScanner:
    """Passes text on as soon as it cannot be the start of a stop string."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None
        self.enabled = True  # it may start switched off, and all text then passes

    def feed(self, piece: str) -> str:
        """The text that can be passed on now. Once `found` is set, the reply has ended: feed no more."""
        if not self.enabled:
            return piece
        text = self._held + piece
        # The one that ends first wins, as it would if the text came a character at a time.
        hits = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            _, start, self.found = min(hits)
            self._held = ""
            return text[:start]
        start = min((partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
