"""Which sequence holds which KV pages and recurrent states, and what a prompt can take from earlier ones."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter

from tokometer_kernels.interface import PAGE_SIZE

from ..models.config import CacheSizes, ModelConfig
from .pages import PagePool, PrefixIndex
from .sequence import LONGEST_DRAFT, Sequence, pages_for
from .states import StateSlots
from .windows import WindowPages

# A prompt with fewer tokens to compute waits neither for a prefix that another is computing, nor for pages
# that long ones have yet to take. It has little to lose.
SHORT_PROMPT_TOKENS = 256
SHORT_PROMPT_PAGES = pages_for(SHORT_PROMPT_TOKENS)


def pages_to_come(sequence: Sequence) -> int:
    return max(0, pages_for(len(sequence.tokens)) - len(sequence.pages))


def step_tokens(config: ModelConfig, prefill_chunk: int) -> int:
    """The most that one step computes of one sequence."""
    return max(prefill_chunk + config.longest_unsplit, 1 + LONGEST_DRAFT)


class Shortfall:
    """How many `pages` of one pool some prompts lack, beside what running sequences have been promised."""

    def __init__(
        self, pool: PagePool, promised: dict[Sequence, int], held_by: Callable[[Sequence], list[int]]
    ) -> None:
        self.pages = sum(promised.values()) - pool.free
        self._pool = pool
        self._promised = promised
        self._held_by = held_by
        self._hits: set[int] = set()
        self._released = Counter[int]()

    def add(self, needed: int, hits: list[int]) -> None:
        """A hit that nobody is using counts as free, so only the others cost the pool nothing."""
        self.pages += needed - len([page for page in hits if self._pool.users(page)])
        self._hits.update(hits)

    def without(self, donor: Sequence) -> None:
        held = self._held_by(donor)
        self._released.update(held)
        freed = {page for page in held if self._released[page] == self._pool.users(page)}
        self.pages -= len(freed - self._hits) + self._promised.get(donor, 0)


class KvCache:
    """The bookkeeping of the caches; the runner has the tensors.

    A sequence is started with `resume`, once `room_for` has found that it fits. It then takes pages with
    `grow` as it needs them, and gives them all back with `release`. Full pages stay cached after that.
    """

    def __init__(
        self, pages: int, state_slots: int = 0, share_pages: bool = True, windows: WindowPages | None = None
    ) -> None:
        self._index = PrefixIndex()
        self._share_pages = share_pages
        self.pool = PagePool(pages, self._index)
        self.states = StateSlots(state_slots) if state_slots else None
        self.windows = windows

    @property
    def evictions(self) -> int:
        return self.pool.evictions + (self.windows.pool.evictions if self.windows else 0)

    def expected_hit(self, sequence: Sequence) -> int:
        """How many tokens a waiting sequence can skip, unless some were evicted. Cheap to ask again."""
        while sequence.seen_pages < sequence.skippable_pages:
            if self._index.find(sequence.digest(sequence.seen_pages)) is None:
                break
            sequence.seen_pages += 1
        return sequence.seen_pages * PAGE_SIZE

    def room_for(
        self, sequence: Sequence, running: Collection[Sequence], donors: Iterable[Sequence]
    ) -> list[Sequence] | None:
        """As few of the donors as must stop for a whole prompt to fit, or None if it should wait.

        To admit a prompt that cannot finish, or that another is about to cache, would throw work away.
        """
        cached = self._cached_prefix(sequence)
        hits = self._usable(sequence, cached)
        sequence.seen_pages = len(cached)
        is_long = len(sequence.tokens) - len(hits) * PAGE_SIZE >= SHORT_PROMPT_TOKENS
        if is_long and self._will_be_cached(sequence, len(cached), running):
            return None
        if not is_long:
            running = [other for other in running if pages_to_come(other) <= SHORT_PROMPT_PAGES]
        shortfalls = self._shortfalls({sequence: hits}, running)

        stopping: list[Sequence] = []
        candidates = iter(donors)
        while any(shortfall.pages > 0 for shortfall in shortfalls):
            donor = next(candidates, None)
            if donor is None:
                return None
            stopping.append(donor)
            for shortfall in shortfalls:
                shortfall.without(donor)
        return stopping

    def fit_together(self, waiting: Iterable[Sequence], running: Collection[Sequence]) -> bool:
        """Whether these prompts would all fit, beside what the running ones have yet to take."""
        hits = {each: self._usable(each, self._cached_prefix(each)) for each in waiting}
        return all(shortfall.pages <= 0 for shortfall in self._shortfalls(hits, running))

    def resume(self, sequence: Sequence) -> None:
        """Give it its prefix hits."""
        cached = self._cached_prefix(sequence)
        sequence.pages = self._usable(sequence, cached)
        sequence.computed = len(sequence.pages) * PAGE_SIZE
        sequence.branch = len(cached) * PAGE_SIZE
        for page in sequence.pages:
            self.pool.share(page)
        for part in self._parts:
            part.resume(sequence)

    def has_room(self, sequence: Sequence, length: int) -> bool:
        if self.windows and self.windows.lacking(sequence, length) > self.windows.pool.free:
            return False
        return pages_for(length) - len(sequence.pages) <= self.pool.free

    def grow(self, sequence: Sequence, length: int) -> None:
        while len(sequence.pages) * PAGE_SIZE < length:
            sequence.pages.append(self.pool.take())
        if self.windows:
            self.windows.grow(sequence, length)

    def record(self, sequence: Sequence, computed: int) -> None:
        """Offer the pages that a step filled to later prompts."""
        if self._share_pages:
            for number in range(sequence.computed // PAGE_SIZE, computed // PAGE_SIZE):
                self._index.add(sequence.digest(number), sequence.pages[number])
        for part in self._parts:
            part.record(sequence, computed)
        sequence.computed = computed
        sequence.reached = max(sequence.reached, computed)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        for part in self._parts:
            part.release(sequence)
        sequence.pages = []
        sequence.computed = 0

    @property
    def _parts(self) -> list[StateSlots | WindowPages]:
        """Those that can resume a prefix only at some places."""
        return [part for part in (self.states, self.windows) if part]

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        pages = []
        for number in range(sequence.skippable_pages):
            page = self._index.find(sequence.digest(number))
            if page is None:
                break
            pages.append(page)
        return pages

    def _usable(self, sequence: Sequence, cached: list[int]) -> list[int]:
        """The cached pages up to the last place at which it can resume."""
        parts = self._parts
        for pages in range(len(cached), 0, -1):
            if all(part.can_resume(sequence, pages) for part in parts):
                return cached[:pages]
        return []

    def _shortfalls(
        self, prompts: dict[Sequence, list[int]], running: Collection[Sequence]
    ) -> list[Shortfall]:
        """One for each pool of pages. `prompts` has each one's hits."""
        whole = Shortfall(self.pool, {each: pages_to_come(each) for each in running}, attrgetter("pages"))
        for sequence, hits in prompts.items():
            whole.add(pages_for(len(sequence.tokens)), hits)
        windows = self.windows
        if not windows:
            return [whole]

        promised = {each: windows.to_come(each) for each in running}
        windowed = Shortfall(windows.pool, promised, attrgetter("window_pages"))
        for sequence, hits in prompts.items():
            window_hits = windows.hits(sequence, len(hits))
            windowed.add(windows.most_needed(sequence, len(hits) - len(window_hits)), window_hits)
        return [whole, windowed]

    def _will_be_cached(self, sequence: Sequence, cached: int, running: Iterable[Sequence]) -> bool:
        """Whether a running sequence is about to let this one skip more than it now could."""

        def shares(other: Sequence, page: int) -> bool:
            return page < sequence.skippable_pages and other.digest(page) == sequence.digest(page)

        def computes_next_page(other: Sequence) -> bool:
            next_page = other.computed // PAGE_SIZE
            return next_page == cached < len(other.tokens) // PAGE_SIZE and shares(other, cached)

        def heads_for_branch(other: Sequence) -> bool:
            """There it will leave the state or the window that the cached pages lack."""
            return other.computed < other.branch == cached * PAGE_SIZE and shares(other, cached - 1)

        return self._share_pages and any(
            computes_next_page(each) or heads_for_branch(each) for each in running
        )


def new_cache(config: ModelConfig, sizes: CacheSizes, prefill_chunk: int, share_pages: bool) -> KvCache:
    windows = None
    if sizes.window_pages:
        windows = WindowPages(sizes.window_pages, config.window, step_tokens(config, prefill_chunk))
    return KvCache(sizes.pages, sizes.state_slots, share_pages, windows)
