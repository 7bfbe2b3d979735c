"""Chooses, for each sequence in each step, the proposer that expects to gain most."""

from torch import Tensor

from ..sequence import Chunk, Sequence
from ..task import Task
from .proposer import Effort, Prices, Proposer


class Speculator:
    """In each step call `plan`, schedule with the lengths that it gives, then `draft`, and last `observe`."""

    def __init__(self, proposers: list[Proposer]) -> None:
        self._proposers = proposers
        self._chosen: dict[Sequence, Proposer] = {}
        self._prices = Prices(0.0, 0.0)

    def plan(self, decoding: list[Task], prices: Prices) -> dict[int, int]:
        """The room that drafts could use, by their sequences' ids."""
        self._prices = prices
        self._chosen = {}
        lengths: dict[int, int] = {}
        if not decoding:
            return lengths
        offers = {proposer: proposer.offers(decoding, prices) for proposer in self._proposers}
        for place, task in enumerate(decoding):
            made = {proposer: own[place] for proposer, own in offers.items() if own[place].length}
            if made:
                best = self._chosen[task.sequence] = max(made, key=lambda proposer: made[proposer].gain)
                lengths[task.sequence.id] = made[best].length
        return lengths

    def draft(self, chunks: list[Chunk]) -> Effort:
        effort = Effort()
        for proposer in self._proposers:
            own = [chunk for chunk in chunks if chunk.draft_room and self._chosen[chunk.sequence] is proposer]
            if own:
                effort = effort.plus(proposer.propose(own, self._prices))
        return effort

    def observe(self, chunks: list[Chunk], hidden: Tensor) -> None:
        for proposer in self._proposers:
            proposer.observe(chunks, hidden)

    def forget(self, sequence: Sequence) -> None:
        self._chosen.pop(sequence, None)
        for proposer in self._proposers:
            proposer.forget(sequence)

    def warm_up(self) -> None:
        for proposer in self._proposers:
            proposer.warm_up()
