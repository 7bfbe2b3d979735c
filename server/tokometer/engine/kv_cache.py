"""Which sequence holds which KV pages and recurrent states, and what a prompt can take from earlier ones."""

from collections import Counter
from collections.abc import Iterable

from tokometer_kernels.interface import PAGE_SIZE

from .pages import PagePool, PrefixIndex
from .sequence import Sequence, pages_for
from .states import StateSlots

# A prompt with fewer tokens to compute waits neither for a prefix that another is computing, nor for pages
# that long ones have yet to take. It has little to lose.
SHORT_PROMPT_TOKENS = 256
SHORT_PROMPT_PAGES = pages_for(SHORT_PROMPT_TOKENS)


def pages_to_come(sequence: Sequence) -> int:
    return max(0, pages_for(len(sequence.tokens)) - len(sequence.pages))


class KvCache:
    """The bookkeeping of the caches; the runner has the tensors.

    A sequence is started with `resume`, once `room_for` has found that it fits. It then takes pages with
    `grow` as it needs them, and gives them all back with `release`. Full pages stay cached after that.
    """

    def __init__(self, pages: int, state_slots: int = 0, share_pages: bool = True) -> None:
        self._index = PrefixIndex()
        self._share_pages = share_pages
        self.pool = PagePool(pages, self._index)
        self.states = StateSlots(state_slots) if state_slots else None

    def expected_hit(self, sequence: Sequence) -> int:
        """How many tokens a waiting sequence can skip, unless some were evicted. Cheap to ask again."""
        while sequence.seen_pages < sequence.skippable_pages:
            if self._index.find(sequence.digest(sequence.seen_pages)) is None:
                break
            sequence.seen_pages += 1
        return sequence.seen_pages * PAGE_SIZE

    def room_for(
        self, sequence: Sequence, running: Iterable[Sequence], donors: Iterable[Sequence]
    ) -> list[Sequence] | None:
        """As few of the donors as must stop for a whole prompt to fit, or None if it should wait.

        To admit a prompt that cannot finish, or that another is about to cache, would throw work away.
        """
        cached = self._cached_prefix(sequence)
        sequence.seen_pages = len(cached)
        is_long = len(sequence.tokens) - len(cached) * PAGE_SIZE >= SHORT_PROMPT_TOKENS
        if is_long and self._is_being_computed(sequence, len(cached), running):
            return None
        hits = set(self._usable(sequence, cached))
        promised = {other: pages_to_come(other) for other in running}
        if not is_long:
            promised = {other: pages for other, pages in promised.items() if pages <= SHORT_PROMPT_PAGES}
        lacking = self._pages_needed(sequence, hits) + sum(promised.values()) - self.pool.free
        if lacking <= 0:
            return []

        stopping = []
        released = Counter[int]()
        for donor in donors:
            stopping.append(donor)
            released.update(donor.pages)
            freed = {page for page in donor.pages if released[page] == self.pool.users(page)}
            lacking -= len(freed - hits) + promised.get(donor, 0)
            if lacking <= 0:
                return stopping
        return None

    def fit_together(self, waiting: Iterable[Sequence], running: Iterable[Sequence]) -> bool:
        """Whether these prompts would all fit, beside what the running ones have yet to take."""
        needed = [self._pages_needed(each, self._usable(each, self._cached_prefix(each))) for each in waiting]
        return sum(needed) + sum(map(pages_to_come, running)) <= self.pool.free

    def resume(self, sequence: Sequence) -> None:
        """Give it its prefix hits."""
        cached = self._cached_prefix(sequence)
        sequence.pages = self._usable(sequence, cached)
        sequence.computed = len(sequence.pages) * PAGE_SIZE
        for page in sequence.pages:
            self.pool.share(page)
        if self.states:
            self.states.resume(sequence, branch=len(cached) * PAGE_SIZE)

    def has_room(self, sequence: Sequence, length: int) -> bool:
        return pages_for(length) - len(sequence.pages) <= self.pool.free

    def grow(self, sequence: Sequence, length: int) -> None:
        while len(sequence.pages) * PAGE_SIZE < length:
            sequence.pages.append(self.pool.take())

    def record(self, sequence: Sequence, computed: int) -> None:
        """Offer the pages that a step filled to later prompts."""
        if self._share_pages:
            for number in range(sequence.computed // PAGE_SIZE, computed // PAGE_SIZE):
                self._index.add(sequence.digest(number), sequence.pages[number])
        if self.states:
            self.states.record(sequence, computed)
        sequence.computed = computed
        sequence.reached = max(sequence.reached, computed)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        if self.states:
            self.states.release(sequence)
        sequence.pages = []
        sequence.computed = 0

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        pages = []
        for number in range(sequence.skippable_pages):
            page = self._index.find(sequence.digest(number))
            if page is None:
                break
            pages.append(page)
        return pages

    def _usable(self, sequence: Sequence, cached: list[int]) -> list[int]:
        return cached[: self.states.resumable_pages(sequence, len(cached))] if self.states else cached

    def _pages_needed(self, sequence: Sequence, hits: Iterable[int]) -> int:
        """A hit that nobody is using counts as free, so only the others cost the pool nothing."""
        held_by_others = [page for page in hits if self.pool.users(page)]
        return pages_for(len(sequence.tokens)) - len(held_by_others)

    def _is_being_computed(self, sequence: Sequence, page: int, running: Iterable[Sequence]) -> bool:
        """Whether this page of a prompt is also the next one of a running sequence."""
        if not self._share_pages or page >= sequence.skippable_pages:
            return False
        return any(
            other.computed // PAGE_SIZE == page < len(other.tokens) // PAGE_SIZE
            and other.digest(page) == sequence.digest(page)
            for other in running
        )
