"""Who is next: among API keys, among a key's requests, and among a request's sequences."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from .sequence import Sequence

# To take pages throws work away, and freed ones go to the key with the fewest slots anyway.
# So a key gives up pages only if it would keep over this many times the slots of the other.
PAGE_DONOR_FACTOR = 2
MOST_PASSES = 16  # once this many have started before the oldest waiting request, it is overdue


class Share(NamedTuple):
    """The slots that a sequence's key and its request hold, apart from its own. Less is a stronger claim."""

    key: int
    request: int


def is_overdue(sequence: Sequence) -> bool:
    return sequence.passes >= MOST_PASSES


def weakest_first(running: Iterable[Sequence]) -> list[tuple[Share, Sequence]]:
    """The order in which these would give way, each with its share once those before it have."""
    requests = Counter[str]()
    in_request = {}
    for sequence in sorted(running, key=lambda sequence: sequence.ticket):
        in_request[sequence] = requests[sequence.request]
        requests[sequence.request] += 1
    keys = Counter[str]()
    shares = []
    for sequence in sorted(in_request, key=in_request.__getitem__):
        shares.append((Share(keys[sequence.key], in_request[sequence]), sequence))
        keys[sequence.key] += 1
    return sorted(shares, key=lambda pair: (pair[0], pair[1].ticket), reverse=True)


class FairQueue:
    """Holds the running and the waiting sequences, and knows their order. It knows nothing of pages.

    Slots are shared equally among keys, and within a key among requests. Tickets settle the rest: a request
    draws one when it arrives, and another whenever one of its sequences starts, so requests take turns.
    A key draws one when it arrives, and whenever one of its sequences starts or ends.
    """

    def __init__(self) -> None:
        self.running: dict[Sequence, None] = {}  # in the order in which they started
        self._waiting: dict[str, deque[Sequence]] = {}  # by request
        self._tickets = itertools.count()
        self._key_tickets: dict[str, int] = {}
        self._served = Counter[str]()  # tokens, by key

    @property
    def heads(self) -> list[Sequence]:
        """Each request's first waiting sequence."""
        return [line[0] for line in self._waiting.values()]

    def add(self, siblings: list[Sequence]) -> None:
        first = siblings[0]
        present = {other.key for other in (*self.running, *self.heads)}
        if first.key not in present:
            self._key_tickets[first.key] = next(self._tickets)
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
            self._key_tickets[sequence.key] = next(self._tickets)
            return
        line = self._waiting[sequence.request]
        line.remove(sequence)
        if not line:
            del self._waiting[sequence.request]

    def start(self, sequence: Sequence) -> None:
        oldest = self._oldest_without_a_slot()
        if oldest and oldest.ticket < sequence.ticket:
            oldest.passes += 1
        self.remove(sequence)
        self.running[sequence] = None
        self._key_tickets[sequence.key] = next(self._tickets)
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
        _, sequence = weakest_first(self.running)[0]
        return sequence

    def next_in_line(self) -> Sequence:
        """Who has the first claim to free pages. It is always the oldest of its key's `contenders`."""
        oldest = self._oldest_without_a_slot()
        if oldest and is_overdue(oldest):
            return oldest
        slots = Counter(sequence.key for sequence in self.running)
        stopped = {head.key for head in self.heads if head.reached}  # their pages may still be cached
        key = min(
            {head.key for head in self.heads},
            key=lambda key: (slots[key], key not in stopped, self._key_tickets[key]),
        )
        return min(self.contenders(key), key=lambda head: head.ticket)

    def contenders(self, key: str) -> list[Sequence]:
        """The next sequence of each of those requests of this key that hold the fewest slots."""
        heads = [head for head in self.heads if head.key == key]
        slots = Counter(sequence.request for sequence in self.running)
        fewest = min((slots[head.request] for head in heads), default=0)
        return [head for head in heads if slots[head.request] == fewest]

    def slot_donor(self, sequence: Sequence) -> Sequence | None:
        """A running sequence whose key or request would, without it, still hold more than this one's."""
        return next(self._donors(sequence, lambda own, share, _: own < share), None)

    def page_donors(self, sequence: Sequence) -> Iterator[Sequence]:
        """Those that borrowed its pages, and those whose request holds more, or whose key holds far more."""

        def gives_way(own: Share, share: Share, rival: Sequence) -> bool:
            if rival.lender == sequence.id:
                return True
            if is_overdue(rival):
                return False
            return own < share and (rival.key == sequence.key or PAGE_DONOR_FACTOR * own.key < share.key)

        return self._donors(sequence, gives_way)

    def _oldest_without_a_slot(self) -> Sequence | None:
        started = {sequence.request for sequence in self.running}
        heads = [head for head in self.heads if head.request not in started]
        return min(heads, key=lambda head: head.ticket, default=None)

    def _donors(
        self, sequence: Sequence, gives_way: Callable[[Share, Share, Sequence], bool]
    ) -> Iterator[Sequence]:
        """The running sequences that have to give way to this waiting one, the weakest first."""
        of_key = {rival for rival in self.running if rival.key == sequence.key}
        of_request = {rival for rival in of_key if rival.request == sequence.request}
        for share, rival in weakest_first(self.running):
            own = Share(
                len(of_key) - 1 if rival in of_key else len(of_key),
                len(of_request) - 1 if rival in of_request else len(of_request),
            )
            if gives_way(own, share, rival):
                of_key.discard(rival)
                of_request.discard(rival)
                yield rival
