"""Keeps a drafter's cache in step with the sequences that it guesses for."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokometer_kernels.interface import PAGE_SIZE

from ..sequence import NO_SLOT, Chunk, Sequence, pages_for
from .drafters import SLOTS_PER_DRAFT, Drafter


class Guess(NamedTuple):
    token: int
    confidence: float  # the drafter's probability of it


@dataclass(eq=False, slots=True)
class Trail:
    """How far a drafter has read one running sequence, and what it has guessed in this step."""

    sequence: Sequence
    view: Sequence  # what the drafter's runner sees: the same pages, and the drafter's own slots
    computed: int = 0  # rows in the drafter's cache that stand for the sequence's own tokens
    first_slot: int = NO_SLOT
    guesses: list[Guess] = field(default_factory=list)


class Follower:
    """A drafter computes a sequence only when it is to guess for it, so it is often behind.

    Use `trail` to see how far, `read` to catch up, and `extend` for each further guess. After the served
    model's step, `settle` drops the guesses. A sequence must have the pages for all of them.
    """

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._trails: dict[Sequence, Trail] = {}
        self._filled: dict[int, bytes] = {}  # the digest of each page that the drafter has computed whole
        self._free_slots = list(range(0, drafter.state_slots, SLOTS_PER_DRAFT))

    def trail(self, sequence: Sequence) -> Trail:
        if sequence not in self._trails:
            self._trails[sequence] = Trail(sequence, Sequence(sequence.id, [], pages=sequence.pages))
        trail = self._trails[sequence]
        if not self._drafter.state_slots:
            self._skip_filled(trail)
        return trail

    def forget(self, sequence: Sequence) -> None:
        trail = self._trails.pop(sequence, None)
        if trail and trail.first_slot != NO_SLOT:
            self._free_slots.append(trail.first_slot)

    def behind(self, trail: Trail) -> int:
        """The rows up to that which gives the first guess."""
        return len(trail.sequence.tokens) - self._drafter.lead - trail.computed

    def can_read(self, trail: Trail) -> bool:
        return not self._drafter.state_slots or trail.first_slot != NO_SLOT or bool(self._free_slots)

    def read(self, trail: Trail, rows: int) -> Chunk:
        """The chunk of the sequence's next own tokens. The drafter must run it."""
        if self._drafter.state_slots and trail.first_slot == NO_SLOT:
            trail.first_slot = self._free_slots.pop()
        start = trail.computed
        first_token = start + self._drafter.lead
        tokens = trail.sequence.tokens[first_token : first_token + rows]
        chunk = self._chunk(trail, start, tokens, trail.first_slot if start else NO_SLOT, trail.first_slot)
        self._advance(trail, rows)
        return chunk

    def extend(self, trail: Trail) -> Chunk:
        """The chunk of its last guess. A recurrent state branches off into the second slot for the first."""
        start = trail.computed + len(trail.guesses) - 1
        second_slot = trail.first_slot + 1
        source = trail.first_slot if start == trail.computed else second_slot
        return self._chunk(trail, start, [trail.guesses[-1].token], source, second_slot)

    def settle(self, trail: Trail, right: int) -> None:
        """So many of its guesses were right."""
        if self._drafter.keeps_guesses:
            computed = len(trail.guesses) - 1  # all but the last
            # The row of the sequence's last token gives the next guess, even if that token was a guess too.
            self._advance(trail, min(right, computed, self.behind(trail) - 1))
        trail.guesses = []

    def _chunk(self, trail: Trail, start: int, tokens: list[int], load_slot: int, save_slot: int) -> Chunk:
        view = trail.view
        end = start + len(tokens)
        view.slot = load_slot
        view.saves = {end: save_slot}
        for page in view.pages[start // PAGE_SIZE : pages_for(end)]:
            self._filled.pop(page, None)
        # Two models of one tokenizer may pad their vocabularies differently.
        last_token = self._drafter.decoder.config.vocabulary - 1
        return Chunk(view, start, [min(token, last_token) for token in tokens], [], decoding=False)

    def _advance(self, trail: Trail, rows: int) -> None:
        sequence = trail.sequence
        for number in range(trail.computed // PAGE_SIZE, (trail.computed + rows) // PAGE_SIZE):
            self._filled[sequence.pages[number]] = sequence.digest(number)
        trail.computed += rows

    def _skip_filled(self, trail: Trail) -> None:
        """Pass the pages that it has computed for an earlier turn, or for another choice."""
        sequence = trail.sequence
        last_row = trail.computed + self.behind(trail) - 1
        for number in range(trail.computed // PAGE_SIZE, last_row // PAGE_SIZE):
            if self._filled.get(sequence.pages[number]) != sequence.digest(number):
                break
            trail.computed = (number + 1) * PAGE_SIZE
