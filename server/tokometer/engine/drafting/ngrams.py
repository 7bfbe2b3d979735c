"""Guesses a sequence's next tokens by finding its last ones earlier in its context."""

from ..sequence import LONGEST_DRAFT, Chunk, Sequence
from ..task import Task
from .proposer import Effort, Offer, Prices, Proposer

MATCH = 3  # tokens that must be the same
LEAST_CHANCE = 0.25  # a less likely token is never drafted, however cheap its row
FIRST_HIT_RATE = 0.5
HIT_SMOOTHING = 0.15  # the weight of the newest guess in the hit rate


class NgramLookup:
    """Proposes the tokens that followed the last time that the sequence's last MATCH tokens came up.

    It checks its guess at every token, drafting or not, so it learns its hit rate at no cost to the model.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._indexed = MATCH  # runs that end before this position are in `_followers`
        self._followers: dict[tuple[int, ...], int] = {}  # for each run of tokens, where it last ended
        self._source: int | None = None  # the position of the guess for the next token
        self._scored = len(tokens)  # tokens before this position are in the hit rate
        self._hit_rate = FIRST_HIT_RATE

    def propose(self, limit: int, row_cost: float) -> list[int]:
        """Drafts a token only if its chance of being accepted is greater than the cost of verifying it.

        `row_cost` is that cost, as a fraction of a step.
        """
        self._score_guesses()
        self._find_source()
        draft: list[int] = []
        if self._source is None:
            return draft
        ahead = self._tokens[self._source : self._source + LONGEST_DRAFT]
        chance = self._hit_rate
        while len(draft) < min(limit, LONGEST_DRAFT) and chance > max(row_cost, LEAST_CHANCE):
            draft.append(ahead[len(draft) % len(ahead)])  # a match near the end is a loop
            chance *= self._hit_rate
        return draft

    def gain(self, length: int, row_cost: float) -> float:
        """The tokens that a draft of this length is expected to gain, less the cost of its rows."""
        return sum(self._hit_rate**place - row_cost for place in range(1, length + 1))

    def _score_guesses(self) -> None:
        """Compare each new token with its guess. A hit moves the source on, and a miss drops it."""
        tokens = self._tokens
        for token in tokens[self._scored :]:
            if self._source is None:
                break
            if tokens[self._source] == token:
                self._hit_rate += HIT_SMOOTHING * (1 - self._hit_rate)
                self._source += 1
            else:
                self._hit_rate -= HIT_SMOOTHING * self._hit_rate
                self._source = None
        self._scored = len(tokens)

    def _find_source(self) -> None:
        """Index the new tokens, and look the last ones up if there is no source to follow."""
        tokens = self._tokens
        for end in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[end - MATCH : end])] = end
        self._indexed = max(MATCH, len(tokens))
        if self._source is None:
            self._source = self._followers.get(tuple(tokens[-MATCH:]))


class NgramProposer(Proposer):
    """Needs no forward pass, so its offers are finished drafts."""

    def __init__(self) -> None:
        self._lookups: dict[Sequence, NgramLookup] = {}
        self._offered: dict[Sequence, list[int]] = {}

    def offers(self, tasks: list[Task], prices: Prices) -> list[Offer]:
        return [self._offer(task, prices.row) for task in tasks]

    def propose(self, chunks: list[Chunk], prices: Prices) -> Effort:
        for chunk in chunks:
            chunk.drafts = self._offered[chunk.sequence][: chunk.draft_room]
        return Effort()

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        self._offered.pop(sequence, None)

    def _offer(self, task: Task, row_price: float) -> Offer:
        sequence = task.sequence
        if sequence not in self._lookups:
            self._lookups[sequence] = NgramLookup(sequence.tokens)
        lookup = self._lookups[sequence]
        draft = self._offered[sequence] = lookup.propose(task.longest_draft, row_price)
        return Offer(len(draft), lookup.gain(len(draft), row_price))
