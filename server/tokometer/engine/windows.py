"""The KV pages of layers that have a sliding window, which a sequence gives back as it moves on."""

from tokometer_kernels.interface import PAGE_SIZE

from .pages import PagePool, PrefixIndex
from .sequence import OPENING_TOKENS, Sequence, pages_for, settled

QUESTION_TOKENS = 256  # another question about the same text may replace so many at the end of a prompt


def pages_held(window: int, step_tokens: int) -> int:
    """The most that a sequence holds, in a step that computes this many of its tokens."""
    partial_pages = 2  # it is held back to a page's start, and its window begins within a page
    return pages_for(window + OPENING_TOKENS + step_tokens) + partial_pages


class WindowPages:
    """A pool of its own, from which a sequence holds only the pages that its next token can see.

    Those are `sequence.window_pages`, and the first of them is page number `sequence.window_start` of its
    context. A prefix can be resumed only where the whole window before that place is cached. So a page that
    falls behind the window is blanked, unless a later prompt is likely to need it:

    - near the end of the prompt, in case the next turn sends the reply back changed, or asks something else;
    - before the place where the prompt parts from a cached one, as after a shared system prompt;
    - if it came from the cache.

    What a sequence holds at its end stays cached too.
    """

    def __init__(self, total: int, window: int, step_tokens: int) -> None:
        self._index = PrefixIndex()
        self._window = window
        self._most_held = pages_held(window, step_tokens)
        self.pool = PagePool(total, self._index)

    def can_resume(self, sequence: Sequence, pages: int) -> bool:
        numbers = reversed(self._seen_from(pages * PAGE_SIZE))
        return all(self._index.find(sequence.digest(number)) is not None for number in numbers)

    def hits(self, sequence: Sequence, pages: int) -> list[int]:
        """What it would share, if it resumed after so many pages."""
        found = (self._index.find(sequence.digest(number)) for number in self._seen_from(pages * PAGE_SIZE))
        return [page for page in found if page is not None]

    def most_needed(self, sequence: Sequence, start: int) -> int:
        """At any one time, to compute its tokens with the pages from number `start` on."""
        return min(pages_for(len(sequence.tokens)) - start, self._most_held)

    def to_come(self, sequence: Sequence) -> int:
        return max(0, self.most_needed(sequence, sequence.window_start) - len(sequence.window_pages))

    def lacking(self, sequence: Sequence, length: int) -> int:
        """How many it must take to reach this length."""
        return pages_for(length) - sequence.window_start - len(sequence.window_pages)

    def resume(self, sequence: Sequence) -> None:
        """Give an admitted sequence the window before the tokens that it has yet to compute."""
        skipped = sequence.computed // PAGE_SIZE
        sequence.window_pages = self.hits(sequence, skipped)
        sequence.window_start = skipped - len(sequence.window_pages)
        for page in sequence.window_pages:
            self.pool.share(page)
        before_question = self._seen_from(settled(sequence.prompt_length - QUESTION_TOKENS))
        sequence.kept_pages = (
            range(before_question.start, sequence.prompt_length // PAGE_SIZE),
            self._seen_from(sequence.branch),
            range(skipped),
        )

    def grow(self, sequence: Sequence, length: int) -> None:
        for _ in range(self.lacking(sequence, length)):
            sequence.window_pages.append(self.pool.take())

    def record(self, sequence: Sequence, computed: int) -> None:
        """After a step: offer the pages that it filled, and give back those behind the window."""
        for number in range(sequence.computed // PAGE_SIZE, computed // PAGE_SIZE):
            self._index.add(sequence.digest(number), sequence.window_pages[number - sequence.window_start])

        # If the sequence ended here, the next turn would resume a little earlier.
        behind = range(sequence.window_start, self._seen_from(settled(computed)).start)
        for number, page in zip(behind, sequence.window_pages, strict=False):
            self.pool.release([page])
            if not any(number in kept for kept in sequence.kept_pages):
                self.pool.discard(page)
        del sequence.window_pages[: len(behind)]
        sequence.window_start += len(behind)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.window_pages)
        sequence.window_pages = []
        sequence.window_start = 0

    def _seen_from(self, position: int) -> range:
        """The numbers of the full pages that a token at the start of a page sees."""
        return range(max(0, position - self._window + 1) // PAGE_SIZE, position // PAGE_SIZE)
