"""Shares the cores among the engines of several models, since each uses all of them."""

import math
from collections.abc import Callable
from typing import Protocol

from ..waiting import Countdown

SHORTEST_TURN_SECONDS = 0.05  # a change of turn leaves the cores idle for a moment
PATIENCE_SECONDS = 2.0  # for an engine to end the step that its turn ran out in


class Contender(Protocol):
    """An engine, as the turns see it."""

    @property
    def wants_turn(self) -> bool: ...

    def grant_turn(self, seconds: float) -> None:
        """It answers through `Turns.yielded`, after the step in which the seconds run out."""

    def recall_turn(self) -> None:
        """It is to yield after the step that it is in."""


class Turns:
    """Gives the next turn to the engine that has had the least time, for as long as it needs to draw level.

    So busy models get equal time, however long their steps are. An engine that has no rival keeps the turn.
    One that does not yield in time is passed over until it does: whether it hangs or only has a long step,
    the others go on beside it.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._used: dict[Contender, float] = {}  # seconds for which each kept others waiting
        self._level = 0.0  # the holder's used seconds, when its turn began
        self._holder: Contender | None = None
        self._contested_at = 0.0
        self._longest = 0.0  # from then on
        self._deadline: Countdown | None = None  # of a turn that is contested
        self._overdue: set[Contender] = set()

    def ask(self, engine: Contender) -> None:
        """Call this when `wants_turn` has become true."""
        self._used[engine] = max(self._used.get(engine, 0.0), self._level)  # idleness earns no credit
        if self._holder is None:
            self._grant_next()
        elif self._holder is not engine and engine not in self._overdue and not self._deadline:
            self._holder.recall_turn()
            self._contest(0)

    def yielded(self, engine: Contender) -> None:
        if engine is self._holder:
            self._end_turn()
        elif engine in self._overdue:
            self._overdue.remove(engine)
            if engine.wants_turn:
                self.ask(engine)

    def leave(self, engine: Contender) -> None:
        """The engine has ended, and no longer wants a turn."""
        if engine is self._holder:
            self._end_turn()
        self._used.pop(engine, None)
        self._overdue.discard(engine)

    def _contest(self, seconds: float) -> None:
        self._contested_at = self._clock()
        self._longest = seconds + PATIENCE_SECONDS
        self._deadline = Countdown(self._longest, self._pass_over)
        self._deadline.start()

    def _pass_over(self) -> None:
        assert self._holder
        self._overdue.add(self._holder)
        self._end_turn()

    def _end_turn(self) -> None:
        assert self._holder
        if self._deadline:
            self._deadline.stop()
            self._deadline = None
            # The clock also runs while the server is suspended.
            self._used[self._holder] += min(self._clock() - self._contested_at, self._longest)
        self._holder = None
        self._grant_next()

    def _grant_next(self) -> None:
        asking = [engine for engine in self._used if engine.wants_turn and engine not in self._overdue]
        if not asking:
            return
        self._holder, *rivals = sorted(asking, key=self._used.__getitem__)
        self._level = self._used[self._holder]
        if rivals:
            behind = self._used[rivals[0]] - self._level
            seconds = min(max(behind, SHORTEST_TURN_SECONDS), PATIENCE_SECONDS)
            self._contest(seconds)
        else:
            seconds = math.inf
        self._holder.grant_turn(seconds)
