"""The networks that guess tokens: a small model, or the served model's own MTP head.

Both keep their keys and values under the served model's page numbers. So they need no bookkeeping of their
own, and what they have computed of a prefix is shared and evicted with its pages.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from tokometer_kernels.interface import PAGE_SIZE, Batch

from ...models.config import CacheSizes
from ...models.decoder import Decoder
from ...models.mtp import MtpHead
from ..device_runner import new_runner
from ..sequence import Chunk

CATCH_UP_ROWS = 256  # of one pass, beside a row for each sequence
STATEFUL_SEQUENCES = 8  # a recurrent drafter serves so many at once; a larger batch gains little from drafts
SLOTS_PER_DRAFT = 2  # the state after a sequence's own tokens, and that after the guesses
KEPT_STATE_TYPE = torch.bfloat16


def draft_rows(max_batch: int) -> int:
    """The rows of a drafter's largest pass."""
    return CATCH_UP_ROWS + max_batch


def draft_state_slots(max_batch: int) -> int:
    return SLOTS_PER_DRAFT * min(max_batch, STATEFUL_SEQUENCES)


class Drafter(ABC):
    """A decoder and its caches. A chunk that it runs has the pages of a sequence of the served model."""

    lead = 0  # its row at position n reads the sequence's token n + lead
    keeps_guesses = False  # the row of a guess that proves right need not be computed again

    def __init__(self, decoder: Decoder, pages: int, max_batch: int, graphs: bool) -> None:
        self.decoder = decoder
        self.state_slots = draft_state_slots(max_batch) if decoder.config.state_bytes else 0
        sizes = CacheSizes(pages, self.state_slots)
        self.runner = new_runner(decoder, sizes, draft_rows(max_batch), max_batch, graphs)

    @abstractmethod
    def run(self, chunks: list[Chunk], wanted: list[int]) -> Tensor:
        """As `Runner.run`, with at most one row wanted of each chunk."""

    def warm_up(self) -> None:
        self.runner.warm_up()

    def observe(self, chunks: list[Chunk], hidden: Tensor) -> None:  # noqa: B027 (a model reads only tokens)
        """The served model has computed these."""


class SmallModel(Drafter):
    def __init__(self, decoder: Decoder, pages: int, max_batch: int, graphs: bool) -> None:
        super().__init__(decoder, pages, max_batch, graphs)
        self.keeps_guesses = not self.state_slots

    def run(self, chunks: list[Chunk], wanted: list[int]) -> Tensor:
        return self.runner.run(chunks, wanted)


class Mtp(Drafter):
    """Its row n reads token n + 1 and the served model's final state at n, and guesses token n + 2.

    Those states are kept for every cached token, so the head can sit steps out and catch up later. Where the
    served model has not been yet, the head's own state stands in.
    """

    lead = 1

    def __init__(self, head: MtpHead, model: Decoder, pages: int, max_batch: int) -> None:
        super().__init__(head.decoder, pages, max_batch, graphs=False)  # its passes are not replayed
        self._head = head
        self._model = model
        shape = (pages * PAGE_SIZE, model.config.width)
        self._states = torch.empty(shape, dtype=KEPT_STATE_TYPE, device=model.kernels.device)

    def warm_up(self) -> None:
        buffers = self.runner.buffers

        def embed(batch: Batch) -> Batch:
            self._head.embed(batch, buffers.spare[: len(batch.tokens)], buffers)
            return batch

        self.runner.warm_up(embed)

    def observe(self, chunks: list[Chunk], hidden: Tensor) -> None:
        own_places = self._places(chunks)
        self._states[own_places] = self._model.final_states(hidden[: len(own_places)]).to(KEPT_STATE_TYPE)

    def run(self, chunks: list[Chunk], wanted: list[int]) -> Tensor:
        buffers = self.runner.buffers

        def embed(batch: Batch) -> Batch:
            self._head.embed(batch, self._states[self._places(chunks)], buffers)
            return batch

        logits = self.runner.run(chunks, wanted, embed)
        ends = np.cumsum([chunk.rows for chunk in chunks])
        guessing = [(chunk, end) for chunk, end, count in zip(chunks, ends, wanted, strict=True) if count]
        if guessing:
            last_rows = self.runner.to_device(np.array([end - 1 for _, end in guessing]))
            following = np.concatenate([places(chunk, chunk.end, 1) for chunk, _ in guessing])
            states = self.decoder.final_states(buffers.hidden[last_rows])
            self._states[self.runner.to_device(following)] = states.to(KEPT_STATE_TYPE)
        return logits

    def _places(self, chunks: list[Chunk]) -> Tensor:
        return self.runner.to_device(np.concatenate([places(each, each.start, each.rows) for each in chunks]))


def places(chunk: Chunk, start: int, count: int) -> np.ndarray:
    """Where so many tokens of the chunk's sequence lie among all cached ones."""
    pages = chunk.sequence.pages
    positions = range(start, start + count)
    return np.array([pages[each // PAGE_SIZE] * PAGE_SIZE + each % PAGE_SIZE for each in positions])


def new_drafter(
    network: Decoder | MtpHead, model: Decoder, pages: int, max_batch: int, graphs: bool
) -> Drafter:
    if isinstance(network, MtpHead):
        return Mtp(network, model, pages, max_batch)
    return SmallModel(network, pages, max_batch, graphs)
