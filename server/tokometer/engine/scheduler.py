"""Decides which tokens each step computes. It handles integers only.

There is no prefill mode and no decode mode: each sequence's computed tokens catch up with its length.
That one rule gives chunked prefill, prefix hits and recovery from preemption.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from tokometer_kernels.interface import PAGE_SIZE

from .pages import PagePool, PrefixIndex
from .sequence import Chunk, Sequence, pages_for
from .states import StateSlots


@dataclass(slots=True)
class Plan:
    """What one step computes, and which sequences started or stopped running for it."""

    chunks: list[Chunk] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)


class Scheduler:
    """Gives each step's tokens and the KV pages to sequences, first come, first served.

    The caller takes a plan from `schedule`, computes it, and then calls `record` or `remove` for the sequence
    of each chunk. Each sequence must fit the pool alone, so the oldest always advances.
    """

    def __init__(self, pages: int, max_running: int, state_slots: int = 0, share_pages: bool = True) -> None:
        self._index = PrefixIndex()
        self._share_pages = share_pages
        self.states = StateSlots(state_slots) if state_slots else None
        self._max_running = min(max_running, self.states.most_sequences) if self.states else max_running
        self.pool = PagePool(pages, self._index)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, running or waiting, and release its pages and slots."""
        queue = self.running if sequence in self.running else self.waiting
        queue.remove(sequence)
        self.pool.release(sequence.pages)
        if self.states:
            self.states.release(sequence)
        sequence.pages = []
        sequence.computed = 0

    def schedule(self, budget: int, drafts: Mapping[int, list[int]]) -> Plan:
        """Every decoding sequence gets its next token, and the others share `budget` tokens."""
        plan = Plan()
        for sequence in list(self.running):
            if sequence in plan.preempted:  # the youngest go first, so those after it have gone too
                break
            budget -= self._add_chunk(plan, sequence, budget, drafts)

        while self.waiting and budget and not plan.preempted and len(self.running) < self._max_running:
            sequence = self.waiting[0]
            cached = self._cached_prefix(sequence)
            hits = cached[: self.states.resumable_pages(sequence, len(cached))] if self.states else cached
            if not self._prompt_fits(sequence, hits):
                break
            self._admit(plan, hits, branch=len(cached) * PAGE_SIZE)
            budget -= self._add_chunk(plan, sequence, budget, drafts)

        if self.states:
            self.states.assign(plan.chunks)
        return plan

    def record(self, sequence: Sequence, computed: int) -> None:
        """Note how far a step got, and offer the pages that it filled to later prompts."""
        if self._share_pages:
            for number in range(sequence.computed // PAGE_SIZE, computed // PAGE_SIZE):
                self._index.add(sequence.digest(number), sequence.pages[number])
        if self.states:
            self.states.record(sequence, computed)
        sequence.computed = computed
        sequence.reached = max(sequence.reached, computed)

    def _add_chunk(self, plan: Plan, sequence: Sequence, budget: int, drafts: Mapping[int, list[int]]) -> int:
        """Plan a running sequence's next tokens, if it can have any. Returns the budget that they use."""
        decoding = sequence.decoding
        start = sequence.computed
        tokens = sequence.tokens[start : start + (1 if decoding else budget)]
        if not tokens:
            return 0
        end = start + len(tokens)
        while not self._has_room(sequence, end):
            self._preempt_youngest(plan)
            if sequence in plan.preempted:
                return 0
        draft = drafts.get(sequence.id, []) if decoding else []
        if draft and not self._has_room(sequence, end + len(draft)):  # a draft never preempts
            draft = []
        self._take_pages(sequence, end + len(draft))
        plan.chunks.append(Chunk(sequence, start, tokens, draft, decoding))
        return 0 if decoding else len(tokens)

    def _has_room(self, sequence: Sequence, length: int) -> bool:
        return pages_for(length) - len(sequence.pages) <= self.pool.free

    def _take_pages(self, sequence: Sequence, length: int) -> None:
        while len(sequence.pages) * PAGE_SIZE < length:
            sequence.pages.append(self.pool.take())

    def _preempt_youngest(self, plan: Plan) -> None:
        youngest = self.running[-1]
        self.remove(youngest)
        self.waiting.appendleft(youngest)
        plan.preempted.append(youngest)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        """The cached pages that the sequence begins with and may skip."""
        skippable = len(sequence.tokens) - 1  # the last token is always computed, for its logits
        if sequence.score_prompt:
            skippable = min(skippable, sequence.reached)
        pages = []
        for number in range(skippable // PAGE_SIZE):
            page = self._index.find(sequence.digest(number))
            if page is None:
                break
            pages.append(page)
        return pages

    def _prompt_fits(self, sequence: Sequence, hits: list[int]) -> bool:
        """Admitting a prompt that cannot finish would only throw its work away."""
        # A hit that nobody is using counts as free, so only the others cost the pool nothing.
        held_by_others = [page for page in hits if self.pool.in_use(page)]
        return pages_for(len(sequence.tokens)) - len(held_by_others) <= self.pool.free

    def _admit(self, plan: Plan, hits: list[int], branch: int) -> None:
        """Start the first waiting sequence, after its prefix hits."""
        sequence = self.waiting.popleft()
        for page in hits:
            self.pool.share(page)
        sequence.pages = hits
        sequence.computed = len(hits) * PAGE_SIZE
        if self.states:
            self.states.resume(sequence, branch)
        self.running.append(sequence)
        plan.admitted.append(sequence)
