"""Who is next: among API keys, among a key's requests, and among a request's sequences."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .sequence import Sequence


class Claim(NamedTuple):
    """A sequence's right to run, beside the others that do. The smaller claim is the stronger."""

    slots_of_key: int
    slots_of_request: int
    ticket: int

    @property
    def share(self) -> tuple[int, int]:
        return self.slots_of_key, self.slots_of_request


class Holdings:
    """The running sequences, counted by key and by request."""

    def __init__(self, running: Iterable[Sequence]) -> None:
        self._running = list(running)
        self._keys = Counter(sequence.key for sequence in self._running)
        self._requests = Counter(sequence.request for sequence in self._running)

    def claim(self, sequence: Sequence) -> Claim:
        return Claim(self._keys[sequence.key], self._requests[sequence.request], sequence.ticket)

    def give_up(self) -> Iterator[Sequence]:
        """Take the sequences out one by one, each time the one with the weakest claim."""
        while self._running:
            weakest = max(self._running, key=self.claim)
            self._running.remove(weakest)
            self._keys[weakest.key] -= 1
            self._requests[weakest.request] -= 1
            yield weakest


class FairQueue:
    """Holds the running and the waiting sequences, and knows their order. It knows nothing of pages.

    Slots are shared equally among keys, and within a key among requests. Tickets settle the rest: a request
    draws one when it arrives, and another whenever one of its sequences starts, so requests take turns.
    """

    def __init__(self) -> None:
        self.running: dict[Sequence, None] = {}  # a set that keeps its order
        self._waiting: dict[str, deque[Sequence]] = {}  # by request
        self._tickets = itertools.count()
        self._served = Counter[str]()  # tokens, by key

    @property
    def heads(self) -> list[Sequence]:
        """Each request's first waiting sequence."""
        return [line[0] for line in self._waiting.values()]

    def add(self, siblings: list[Sequence]) -> None:
        first = siblings[0]
        present = {other.key for other in (*self.running, *self.heads)}
        if not present:
            self._served.clear()
        elif first.key not in present:  # a key earns no credit while it is away
            least = min(self._served[key] for key in present)
            self._served[first.key] = max(self._served[first.key], least)
        for sequence in siblings:
            sequence.ticket = next(self._tickets)
        self._waiting.setdefault(first.request, deque()).extend(siblings)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            del self.running[sequence]
            return
        line = self._waiting[sequence.request]
        line.remove(sequence)
        if not line:
            del self._waiting[sequence.request]

    def start(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.running[sequence] = None
        line = self._waiting.get(sequence.request)
        if line and not line[0].reached:
            line[0].ticket = next(self._tickets)

    def put_back(self, sequence: Sequence) -> None:
        """A running sequence waits again, with the ticket that it has."""
        del self.running[sequence]
        self._waiting.setdefault(sequence.request, deque()).appendleft(sequence)

    def charge(self, key: str, tokens: int) -> None:
        self._served[key] += tokens

    def served(self, key: str) -> int:
        return self._served[key]

    def weakest(self) -> Sequence:
        return next(Holdings(self.running).give_up())

    def contenders(self, key: str) -> list[Sequence]:
        """The next sequence of each of those requests of this key that hold the fewest slots."""
        heads = [head for head in self.heads if head.key == key]
        slots = Counter(sequence.request for sequence in self.running)
        fewest = min((slots[head.request] for head in heads), default=0)
        return [head for head in heads if slots[head.request] == fewest]

    def slot_donor(self, sequence: Sequence) -> Sequence | None:
        """A running sequence whose key or request would, without it, still hold more than this one's."""
        holdings = Holdings(self.running)
        weakest = next(holdings.give_up())
        return weakest if holdings.claim(sequence).share < holdings.claim(weakest).share else None

    def page_donors(self, sequence: Sequence) -> Iterator[Sequence]:
        """The running sequences that have a weaker claim than this waiting one, the weakest first."""
        holdings = Holdings(self.running)
        for weakest in holdings.give_up():
            if holdings.claim(weakest) < holdings.claim(sequence):
                return
            yield weakest
