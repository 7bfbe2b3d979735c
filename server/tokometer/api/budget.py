"""Bounds the total of something that all requests hold together."""

from collections import Counter
from collections.abc import Callable

RESERVE_SHARE = 1 / 8  # of a budget, which only small claims may use
# A claim that began small and has grown may take this much of what is free, so a few cannot drain it.
GROWN_SHARE = 1 / 32


class Budget:
    """A capacity that requests hold parts of, each through a `Claim`. It belongs to the event loop's thread.

    Large claims cannot take all of it, so they never lock small ones out. Nor does one API key lock out
    another: a key may always fill its equal share. With keys, the total so stays under twice the capacity.
    """

    def __init__(self, capacity: int, small: int, keys: int, on_release: Callable[[int], None]) -> None:
        """A claim of at most `small` counts as small. `on_release` is told of all that is given back."""
        self.capacity = capacity
        self._small = small
        self._keys = keys
        self._on_release = on_release
        self._held = Counter[str | None]()  # by key

    def has_room(self, claim: "Claim", more: int) -> bool:
        total = self._held.total()
        if total == claim.size:  # it would otherwise be told to retry, and never fit
            return True
        free = self.capacity - (total - claim.size)
        size = claim.size + more
        is_small = size <= self._small or (claim.began_small and size <= free * GROWN_SHARE)
        limit = self.capacity if is_small else self.capacity * (1 - RESERVE_SHARE)
        return total + more <= limit or self._held[claim.key] + more <= limit / self._keys

    def change(self, key: str | None, by: int) -> None:
        self._held[key] += by
        if by < 0:
            self._on_release(-by)


class Claim:
    """One request's part of a budget. Ask `has_room` before `add`, and always `release` in the end."""

    def __init__(self, budget: Budget, key: str | None = None) -> None:
        self.budget = budget
        self.key = key
        self.size = 0
        self.began_small = False  # its owner says so, if the rest is only derived from a small part

    def has_room(self, more: int) -> bool:
        return self.budget.has_room(self, more)

    def add(self, amount: int) -> None:
        self.size += amount
        self.budget.change(self.key, amount)

    def release(self) -> None:
        self.add(-self.size)
