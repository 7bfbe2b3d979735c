"""Slots for the recurrent state of hybrid models.

A state cannot be cut back to an earlier token as a KV cache can. So a prefix is reusable only up to a
checkpoint, a slot left behind at a page boundary, and each draft token needs a slot of its own.
"""

from tokometer_kernels.interface import PAGE_SIZE

from .pages import PagePool, PrefixIndex
from .sequence import NO_SLOT, Chunk, Sequence, settled

SLOTS_PER_SEQUENCE = 2  # in one step it may read a checkpoint and write another slot


def digest_after(sequence: Sequence, tokens: int) -> bytes:
    return sequence.digest(tokens // PAGE_SIZE - 1)


def checkpoints(chunk: Chunk) -> set[int]:
    """Where a later prompt is likely to part from this one, within the chunk."""
    sequence = chunk.sequence
    prompt_end = settled(sequence.prompt_length)
    return {tokens for tokens in (sequence.branch, prompt_end) if chunk.start < tokens <= chunk.end}


class StateSlots:
    """Decides which slot each sequence loads its state from, and which slots a step saves states to.

    Between steps a sequence holds one slot, `sequence.slot`, or NO_SLOT before its first token. For a step,
    `assign` adds the slots in `sequence.saves`. Then `record` keeps the one that the sequence ended in, and
    releases the others, such as those of rejected drafts.

    The pool counts one user for each sequence that holds a slot, even if it both loads and saves there.
    A slot is one of two kinds:

    - A checkpoint is in the index. Any number of sequences may load it, so none may save to it. With no user
      it stays cached, until the pool needs it.
    - Any other slot belongs to one sequence, which updates it in place. With no user it is blank.
    """

    def __init__(self, total: int) -> None:
        self._index = PrefixIndex()
        self.pool = PagePool(total, self._index)
        self.most_sequences = total // SLOTS_PER_SEQUENCE

    def can_resume(self, sequence: Sequence, pages: int) -> bool:
        return self._checkpoint(sequence, pages * PAGE_SIZE) is not None

    def resume(self, sequence: Sequence) -> None:
        """Give an admitted sequence the checkpoint after the tokens that it skips, if it skips any."""
        slot = self._checkpoint(sequence, sequence.computed) if sequence.computed else None
        if slot is not None:
            self.pool.share(slot)
            sequence.slot = slot

    def assign(self, chunks: list[Chunk]) -> None:
        """Every chunk gets a slot to end in, which `most_sequences` leaves room for.

        Checkpoints and drafts get what is left, so a chunk's room for drafts may be cut short.
        """
        for chunk in chunks:
            sequence = chunk.sequence
            in_place = sequence.slot != NO_SLOT and sequence.slot not in self._index
            sequence.saves = {chunk.end: sequence.slot if in_place else self.pool.take()}
        for chunk in chunks:
            saves = chunk.sequence.saves
            wanted = sorted(checkpoints(chunk) - {chunk.end})
            for tokens in wanted[: self.pool.free]:
                saves[tokens] = self.pool.take()
            chunk.draft_room = min(chunk.draft_room, self.pool.free)
            for accepted in range(1, chunk.draft_room + 1):
                saves[chunk.end + accepted] = self.pool.take()

    def record(self, sequence: Sequence, computed: int) -> None:
        """After a step: states saved at a page boundary become checkpoints, and the sequence moves on."""
        for tokens, slot in sequence.saves.items():
            if tokens <= computed and tokens % PAGE_SIZE == 0:
                self._add_checkpoint(sequence, tokens, slot)
        current = sequence.saves[computed]
        self.pool.share(current)  # so that it outlasts the release of all the step's slots
        self.release(sequence)
        sequence.slot = current

    def release(self, sequence: Sequence) -> None:
        """Give back every slot that the sequence holds."""
        held = {sequence.slot, *sequence.saves.values()} - {NO_SLOT}
        self.pool.release(sorted(held))
        sequence.slot = NO_SLOT
        sequence.saves = {}

    def _checkpoint(self, sequence: Sequence, tokens: int) -> int | None:
        """The slot with the state after this many of the sequence's tokens, if there is one."""
        return self._index.find(digest_after(sequence, tokens))

    def _add_checkpoint(self, sequence: Sequence, tokens: int, slot: int) -> None:
        digest = digest_after(sequence, tokens)
        if tokens > sequence.prompt_length:
            # Only a reply's end is worth keeping, so each of its checkpoints replaces the one before.
            older = self._index.find(sequence.last_checkpoint) if sequence.last_checkpoint else None
            if older is not None:
                self.pool.discard(older)
            sequence.last_checkpoint = digest
        self._index.add(digest, slot)
