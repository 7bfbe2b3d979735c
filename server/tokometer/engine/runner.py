"""Turns a plan's chunks into tensors, and runs the model on them."""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from tokometer_kernels.interface import Batch
from tokometer_kernels.memory import round_up

from ..models.cost import CostModel
from ..models.decoder import Decoder
from .drafter import LONGEST_DRAFT
from .sequence import NO_SLOT, Chunk, pages_for

KEPT_SHAPES = 128  # how many recorded forward passes are kept, one for each shape of batch
ALIGNMENT = 16 // torch.int32.itemsize  # 16 bytes, in a batch's integers


def most_rows(prefill_chunk: int, max_batch: int) -> int:
    """The rows of the largest step: a whole prefill chunk, and a token and a draft for every sequence."""
    return prefill_chunk + max_batch * (1 + LONGEST_DRAFT)


def batch_sizes(rows: int, sequences: int) -> list[int]:
    """The size of each tensor before the page table, rounded up so that the next one is aligned."""
    return [round_up(size, ALIGNMENT) for size in (rows, sequences + 1, sequences, rows, sequences, rows)]


def carve_batch(memory: Tensor, rows: int, sequences: int) -> Batch:
    """Tensors that share one buffer, so that one copy moves them all. The page table comes last."""
    sizes = batch_sizes(rows, sequences)
    tokens, starts, lengths, sample_rows, load_slots, save_slots = memory[: sum(sizes)].split(sizes)
    page_table = memory[sum(sizes) :].view(sequences, -1)
    return Batch(tokens, starts, lengths, page_table, sample_rows, load_slots, save_slots)


class Runner:
    """Owns a decoder's caches and buffers, and computes one plan's chunks at a time.

    The scheduler has already given each chunk's sequence its pages and slots. The batch is always written to
    the same memory, so a forward pass is recorded once for each shape and then replayed.
    """

    def __init__(
        self, model: Decoder, pages: int, state_slots: int, max_rows: int, max_sequences: int
    ) -> None:
        self._model = model
        self._caches = model.new_caches(pages, state_slots)
        self._cost = CostModel(model)
        self._recurrent = state_slots > 0
        self._buffers = model.new_activations(max_rows)
        self._experts_read = model.experts_read
        routed_layers = [layer for layer in model.config.layers if layer.routed]
        self._experts_per_token = (
            len(routed_layers) * model.config.experts.active if model.config.experts else 0
        )
        size = sum(batch_sizes(max_rows, max_sequences)) + max_sequences * pages_for(model.config.positions)
        self._written = torch.zeros(size, dtype=torch.int32, pin_memory=model.kernels.device == "cuda")
        self._batch = carve_batch(self._written, max_rows, max_sequences)
        # The same memory through NumPy, whose small assignments cost a tenth of PyTorch's.
        self._arrays = {name: tensor.numpy() for name, tensor in vars(self._batch).items()}
        self._captured = lru_cache(KEPT_SHAPES)(self._capture)

    def run(self, chunks: list[Chunk], wanted: list[int]) -> Tensor:
        """The logits of the last wanted[i] rows of each chunk. They are valid until the next run."""
        tokens: list[int] = []
        starts = [0]
        lengths: list[int] = []
        sample_rows: list[int] = []
        for index, (chunk, count) in enumerate(zip(chunks, wanted, strict=True)):
            tokens += chunk.tokens + chunk.drafts
            starts.append(len(tokens))
            lengths.append(chunk.start + chunk.rows)
            sample_rows += range(len(tokens) - count, len(tokens))
            self._arrays["page_table"][index, : len(chunk.sequence.pages)] = chunk.sequence.pages
        for name, values in (
            ("tokens", tokens),
            ("starts", starts),
            ("lengths", lengths),
            ("sample_rows", sample_rows),
        ):
            self._arrays[name][: len(values)] = values
        if self._recurrent:
            self._write_slots(chunks)
        return self._launch(len(tokens), len(chunks), len(sample_rows))

    def warm_up(self) -> None:
        """Do now whatever would make the first steps slow."""

    def cost(self, chunks: list[Chunk], sampled: int) -> tuple[int, int]:
        """The bytes and operations of the run that has just ended."""
        experts_read = 0
        if self._model.config.experts:
            experts_read = int(self._experts_read)
            self._experts_read.zero_()
        spans = [(chunk.start, chunk.start + chunk.rows) for chunk in chunks]
        return self._cost.step(spans, sampled, experts_read)

    def token_cost(self, position: int) -> tuple[int, int]:
        """The bytes and operations of a step that computes one token here, and samples nothing."""
        return self._cost.step([(position, position + 1)], 0, self._experts_per_token)

    def _write_slots(self, chunks: list[Chunk]) -> None:
        saves = [
            chunk.sequence.saves.get(chunk.start + row + 1, NO_SLOT)
            for chunk in chunks
            for row in range(chunk.rows)
        ]
        self._arrays["save_slots"][: len(saves)] = saves
        self._arrays["load_slots"][: len(chunks)] = [chunk.sequence.slot for chunk in chunks]

    def _launch(self, rows: int, sequences: int, sampled: int) -> Tensor:
        forward, logits = self._captured(rows, sequences, sampled)
        forward()
        return logits

    def _capture(self, rows: int, sequences: int, sampled: int) -> tuple[Callable[[], None], Tensor]:
        forward = self._forward(rows, sequences, sampled)
        return self._model.kernels.capture(forward), self._buffers.logits[:sampled]

    def _forward(self, rows: int, sequences: int, sampled: int) -> Callable[[], None]:
        whole = self._batch
        batch = Batch(
            tokens=whole.tokens[:rows],
            starts=whole.starts[: sequences + 1],
            lengths=whole.lengths[:sequences],
            page_table=whole.page_table[:sequences],
            sample_rows=whole.sample_rows[:sampled],
            load_slots=whole.load_slots[:sequences],
            save_slots=whole.save_slots[:rows],
        )
        return partial(self._model.forward, batch, self._caches, self._buffers)
