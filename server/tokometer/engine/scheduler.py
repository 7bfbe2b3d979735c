"""Decides which tokens each step computes. It handles integers only.

There is no prefill mode and no decode mode: each sequence's computed tokens catch up with its length.
That one rule gives chunked prefill, prefix hits and recovery from preemption.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .fairness import FairQueue
from .kv_cache import SHORT_PROMPT_TOKENS, KvCache
from .sequence import Chunk, Sequence

# How many prompt tokens would fill the step, if they began at this position. Deep ones cost more.
Budget = Callable[[int], int]

WHOLE_BUDGET = 1 << 40  # in units so small that no token is lost to rounding
PORTIONS_PER_KEY = 8
OVERTAKING_FACTOR = 2  # a prompt passes an older one only if that has this many times as much left
BORROWING_FACTOR = 8  # likewise for pages that the older waits for
LONG_PROMPT_TOKENS = OVERTAKING_FACTOR * SHORT_PROMPT_TOKENS  # one this long lends to any short prompt


@dataclass(slots=True)
class Plan:
    """What one step computes, and which sequences started or stopped running for it."""

    chunks: list[Chunk] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)  # for want of pages
    displaced: list[Sequence] = field(default_factory=list)  # for want of a slot
    # While the plan is made:
    granted: Counter[Sequence] = field(default_factory=Counter)  # tokens
    passed_over: set[Sequence] = field(default_factory=set)


class Scheduler:
    """Gives each step's tokens to sequences, and starts and stops them as slots and pages allow.

    Each decoding sequence gets its next token. The prefill budget goes out in portions, each to the key
    that has had the least of this step. A key gives half to its oldest prompt, so that none starves, and half
    to its shortest, so that none waits for a long one. When pages are scarce, sequences start in turn, and
    only a much shorter one may borrow those that the next in line is waiting for.

    The caller takes a plan from `schedule`, computes it, and then calls `record` or `remove` for the sequence
    of each chunk. Each sequence must fit the cache alone. A plan is empty only if sequences are `held`, or
    wait for their images.
    """

    def __init__(self, cache: KvCache, max_running: int) -> None:
        self._cache = cache
        self._max_running = min(max_running, cache.states.most_sequences) if cache.states else max_running
        self.queue = FairQueue()

    def add(self, siblings: list[Sequence]) -> None:
        """Queue sequences of one request."""
        self.queue.add(siblings)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out, running or waiting, and release its pages and slots."""
        self.queue.remove(sequence)
        self._cache.release(sequence)

    def schedule(self, budget: Budget, drafts: Mapping[int, int]) -> Plan:
        """`drafts` has the room that each sequence would like for a draft. It gets what is to spare."""
        plan = Plan()
        for sequence in list(self.queue.running):
            if sequence.decoding and not sequence.held:
                self._grant(plan, sequence, 1)
        self._share_prefill(plan, budget)

        for sequence, tokens in plan.granted.items():
            plan.chunks.append(self._chunk(sequence, tokens, drafts.get(sequence.id, 0)))
        if self._cache.states:
            self._cache.states.assign(plan.chunks)
        return plan

    def record(self, sequence: Sequence, computed: int) -> None:
        """Note how far a step got."""
        self.queue.charge(sequence.key, computed - sequence.computed)
        self._cache.record(sequence, computed)

    def _share_prefill(self, plan: Plan, budget: Budget) -> None:
        prompts = [sequence for sequence in self.queue.running if not sequence.decoding] + self.queue.heads
        used = dict.fromkeys((sequence.key for sequence in prompts), 0)  # by the keys that want more
        for sequence in plan.granted:
            if sequence.key in used:
                used[sequence.key] += WHOLE_BUDGET // budget(sequence.computed)

        left = WHOLE_BUDGET
        while used:
            key = min(used, key=lambda key: (used[key], self.queue.served(key)))
            portion = WHOLE_BUDGET // (PORTIONS_PER_KEY * len(used))
            chosen = self._oldest_and_shortest(plan, key)
            if not chosen:
                del used[key]
            for sequence in chosen:
                price = WHOLE_BUDGET // budget(self._position(plan, sequence) - plan.granted[sequence])
                if price > left:
                    return
                spent = price * self._offer(plan, sequence, min(max(1, portion // price), left // price))
                used[key] += spent
                left -= spent

    def _oldest_and_shortest(self, plan: Plan, key: str) -> list[Sequence]:
        """Who gets each half of the key's portion. Its waiting prompts do not pass one that must wait."""
        running = [
            sequence
            for sequence in self.queue.running
            if sequence.key == key and not sequence.decoding and self._remaining(plan, sequence)
        ]
        waiting = [] if plan.preempted else self.queue.contenders(key)

        def first_by(rank: Callable[[Sequence], int]) -> Sequence | None:
            candidates = [*running, min(waiting, key=rank)] if waiting else running
            return min((each for each in candidates if each not in plan.passed_over), key=rank, default=None)

        oldest = first_by(lambda sequence: sequence.ticket)
        shortest = first_by(lambda sequence: self._remaining(plan, sequence))
        if not (oldest and shortest):
            return [sequence for sequence in (oldest, shortest) if sequence]
        overtakes = OVERTAKING_FACTOR * self._remaining(plan, shortest) <= self._remaining(plan, oldest)
        return [oldest, shortest] if overtakes else [oldest, oldest]

    def _position(self, plan: Plan, sequence: Sequence) -> int:
        """Where its next token stands. For a waiting sequence this is an estimate."""
        if sequence in self.queue.running:
            return sequence.computed + plan.granted[sequence]
        return self._cache.expected_hit(sequence)

    def _remaining(self, plan: Plan, sequence: Sequence) -> int:
        end = sequence.computable_now if sequence in self.queue.running else sequence.computable
        return end - self._position(plan, sequence)

    def _offer(self, plan: Plan, sequence: Sequence, tokens: int) -> int:
        """Give a prompt up to this many more tokens, and admit it if it waits. Returns how many it took.

        That is more, if they would end among tokens that all see each other.
        """
        if sequence not in self.queue.running:
            self._admit(plan, sequence)
        tokens = min(tokens, self._remaining(plan, sequence))
        if tokens and sequence.unsplit:
            position = self._position(plan, sequence)
            tokens = sequence.chunk_end(position + tokens) - position
        return self._grant(plan, sequence, tokens)

    def _grant(self, plan: Plan, sequence: Sequence, tokens: int) -> int:
        """Returns the tokens that it got: all, or none if it does not run."""
        end = sequence.computed + plan.granted[sequence] + tokens
        while sequence in self.queue.running and not self._cache.has_room(sequence, end):
            self._stop(plan, self.queue.weakest(), plan.preempted)
        if sequence not in self.queue.running or not tokens:
            return 0
        self._cache.grow(sequence, end)
        plan.granted[sequence] += tokens
        return tokens

    def _admit(self, plan: Plan, sequence: Sequence) -> None:
        """Start a waiting sequence if it has a slot and pages, or a claim to those of others."""
        queue = self.queue
        full = len(queue.running) == self._max_running
        slot_donor = queue.slot_donor(sequence) if full else None
        if sequence in plan.passed_over or (full and not slot_donor):
            plan.passed_over.add(sequence)
            return
        page_donors = self._cache.room_for(sequence, queue.running, queue.page_donors(sequence))
        lender = None if page_donors is None else self._lender(sequence)
        if page_donors is None or (lender and not self._may_borrow(plan, sequence, lender)):
            plan.passed_over.add(sequence)
            return

        sequence.lender = lender.id if lender else None
        for donor in page_donors:
            self._stop(plan, donor, plan.preempted)
        if slot_donor and not page_donors:  # or one of those has left its slot
            self._stop(plan, slot_donor, plan.displaced)
        queue.start(sequence)
        self._cache.resume(sequence)
        plan.admitted.append(sequence)

    def _lender(self, sequence: Sequence) -> Sequence | None:
        """The next in line, if this one would take pages that it needs."""
        first = self.queue.next_in_line()
        if sequence is first or self._cache.fit_together([first, sequence], self.queue.running):
            return None
        return first

    def _may_borrow(self, plan: Plan, sequence: Sequence, lender: Sequence) -> bool:
        """It will lose its work if the pages are taken back. So that must be little, and happen only once."""
        if sequence.reached:
            return False
        work = self._remaining(plan, sequence)
        if work < SHORT_PROMPT_TOKENS and len(lender.tokens) >= LONG_PROMPT_TOKENS:
            return True
        return BORROWING_FACTOR * work <= len(lender.tokens)

    def _stop(self, plan: Plan, sequence: Sequence, stopped: list[Sequence]) -> None:
        """Its full pages stay cached, so it loses little unless they are needed."""
        self.queue.put_back(sequence)
        self._cache.release(sequence)
        del plan.granted[sequence]
        plan.passed_over.add(sequence)
        if sequence in plan.admitted:
            plan.admitted.remove(sequence)
        else:
            stopped.append(sequence)

    def _chunk(self, sequence: Sequence, tokens: int, draft_room: int) -> Chunk:
        start = sequence.computed
        end = start + tokens
        if not (sequence.decoding and self._cache.has_room(sequence, end + draft_room)):  # it never preempts
            draft_room = 0
        self._cache.grow(sequence, end + draft_room)
        return Chunk(sequence, start, sequence.tokens[start:end], [], sequence.decoding, draft_room)
