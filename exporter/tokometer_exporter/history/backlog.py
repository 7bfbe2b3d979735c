"""What waits to be written."""

from collections import Counter, deque
from dataclasses import dataclass, field

from ..records import Done, Refusal
from .rows import Row, day_of

MOST_WAITING = 10_000  # of each kind


@dataclass
class Backlog:
    """Bounded, since a file may stay unwritable for ever. Each kind pushes out only its own oldest."""

    done: deque[Done] = field(default_factory=lambda: deque(maxlen=MOST_WAITING))
    refusals: deque[Refusal] = field(default_factory=lambda: deque(maxlen=MOST_WAITING))
    refusal_counts: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by day, model and client
    samples: deque[Row] = field(default_factory=lambda: deque(maxlen=MOST_WAITING))
    polled: deque[Row] = field(default_factory=lambda: deque(maxlen=MOST_WAITING))  # for the totals
    setups: dict[str, Row] = field(default_factory=dict)  # by id
    servers: dict[str, Row] = field(default_factory=dict)  # by model

    def __bool__(self) -> bool:
        return any((self.done, self.refusals, self.samples, self.polled, self.setups, self.servers))

    def add(self, request: Done | Refusal) -> int:
        """Returns how many requests were lost to make room. A refusal's count is never lost."""
        if isinstance(request, Refusal):
            self.refusals.append(request)
            self.refusal_counts[day_of(request.ended_at), request.model, request.client.program] += 1
            return 0
        lost = 1 if len(self.done) == MOST_WAITING else 0
        self.done.append(request)
        return lost

    def extend(self, newer: "Backlog") -> int:
        """Returns how many requests were lost to make room."""
        lost = max(0, len(self.done) + len(newer.done) - MOST_WAITING)
        self.done += newer.done
        self.refusals += newer.refusals
        self.refusal_counts += newer.refusal_counts
        self.samples += newer.samples
        self.polled += newer.polled
        self.setups |= newer.setups
        self.servers |= newer.servers
        return lost
