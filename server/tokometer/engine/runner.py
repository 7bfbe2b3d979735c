"""Turns a plan's chunks into tensors, and runs the model on them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokometer_kernels.interface import PAGE_SIZE, Batch
from tokometer_kernels.memory import round_up, upload

from ..models.config import POSITION_AXES, CacheSizes, ModelConfig
from ..models.cost import CostModel
from ..models.decoder import Decoder
from ..models.encoder import Encoder
from .image_rows import horizons, write_embeddings, write_positions
from .sequence import LONGEST_DRAFT, NO_SLOT, Chunk, Sequence, pages_for

KEPT_SHAPES = 128  # how many recorded forward passes are kept, one for each shape of batch
ALIGNMENT = 16 // torch.int32.itemsize  # 16 bytes, in a batch's integers

# Writes the first hidden states to a runner's `buffers`, and returns the batch that the blocks get.
Embed = Callable[[Batch], Batch]


class GraphTrial(NamedTuple):
    """The logits of one batch, from a graph and from launching the graph's kernels one by one."""

    rows: int  # of the graph
    replayed: Tensor
    launched: Tensor


def most_rows(config: ModelConfig, prefill_chunk: int, max_batch: int) -> int:
    """The rows of the largest step: a whole prefill chunk, and a token and a draft for every sequence.

    The chunk runs over, if it would end among tokens that all see each other.
    """
    return prefill_chunk + config.longest_unsplit + max_batch * (1 + LONGEST_DRAFT)


def batch_sizes(rows: int, sequences: int, axes: int) -> list[int]:
    """The size of each tensor before the page table, rounded up so that the next one is aligned."""
    sizes = (rows, sequences + 1, sequences, rows, sequences, rows, rows * axes)
    return [round_up(size, ALIGNMENT) for size in sizes]


def carve_batch(memory: Tensor, rows: int, sequences: int, axes: int, windows: bool) -> Batch:
    """Tensors that share one buffer, so that one copy moves them all. The page tables come last."""
    sizes = batch_sizes(rows, sequences, axes)
    tokens, starts, lengths, sample_rows, load_slots, save_slots, positions = memory[: sum(sizes)].split(
        sizes
    )
    tables = memory[sum(sizes) :].view(2 if windows else 1, sequences, -1)
    return Batch(
        tokens,
        starts,
        lengths,
        tables[-1],
        sample_rows,
        load_slots,
        save_slots,
        positions=positions[: rows * axes].view(rows, axes) if axes else None,
        window_table=tables[0] if windows else None,
    )


class Runner:
    """Owns a model's caches and buffers, and computes one plan's chunks at a time.

    The scheduler has already given each chunk's sequence its pages and slots. The batch is always written to
    the same memory, so a forward pass over text is recorded once for each shape and then replayed.
    """

    def __init__(
        self, model: Decoder | Encoder, sizes: CacheSizes, max_rows: int, max_sequences: int
    ) -> None:
        self.max_rows = max_rows
        self.buffers = model.new_activations(max_rows)
        self._model = model
        self._caches = model.new_caches(sizes)
        self._cost = CostModel(model)
        self._recurrent = sizes.state_slots > 0
        self._windows = sizes.window_pages > 0
        self._experts_read = model.experts_read
        vision = model.config.vision if isinstance(model, Decoder) else None
        self._axes = POSITION_AXES if vision and vision.rope_axes else 0
        size = sum(batch_sizes(max_rows, max_sequences, self._axes))
        table_size = max_sequences * round_up(pages_for(model.config.positions), ALIGNMENT)
        size += 2 * table_size if self._windows else table_size
        self._written = torch.zeros(size, dtype=torch.int32, pin_memory=model.kernels.device == "cuda")
        self._batch = carve_batch(self._written, max_rows, max_sequences, self._axes, self._windows)
        # The same memory through NumPy, whose small assignments cost a tenth of PyTorch's.
        self._arrays = {name: each.numpy() for name, each in vars(self._batch).items() if each is not None}
        self._captured = lru_cache(KEPT_SHAPES)(self._capture)

    def run(self, chunks: list[Chunk], wanted: list[int], embed: Embed | None = None) -> Tensor:
        """A decoder's logits for the last wanted[i] rows of each chunk. They are valid until the next run."""
        rows, sampled = self._write(chunks, wanted)
        if any(chunk.images for chunk in chunks):
            embed = partial(self._embed_with_images, chunks)
        if not embed:
            return self._launch(rows, len(chunks), sampled)
        self._dispatch(
            partial(self._forward_from, embed, self._view(rows, len(chunks), sampled)), len(chunks)
        )
        return self.buffers.logits[:sampled]

    def hidden_states(self, chunks: list[Chunk], embed: Embed) -> Tensor:
        """The last block's result for every row, valid until the next run."""
        rows, _ = self._write(chunks, [0] * len(chunks))
        batch = self._view(rows, len(chunks), sampled=0)
        self._dispatch(lambda: self._model.run_blocks(embed(batch), self._caches, self.buffers), len(chunks))
        return self.buffers.hidden[:rows]

    def with_horizons(self, batch: Batch, chunks: list[Chunk]) -> Batch:
        """The batch in which the tokens of each unsplit span all see each other."""
        return replace(batch, horizons=self.to_device(np.concatenate([*map(horizons, chunks)])))

    def to_device(self, integers: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(integers.astype(np.int32)), self.buffers.hidden.device)

    def warm_up(self, embed: Embed | None = None) -> None:
        """Do now whatever would make the first steps slow, also those that are given this `embed`."""

    def record_graphs(self) -> None:
        """Only a GPU has any. Call it before the first step."""

    def trial_prompt(self, longest: int) -> Chunk:
        """Its tokens differ with `longest`. Running it overwrites the first page and slot of the caches."""
        config = self._model.config
        rows = min(longest, PAGE_SIZE, config.positions)
        tokens = [(longest + row) % config.vocabulary for row in range(rows)]
        sequence = Sequence(0, tokens, pages=[0], window_pages=[0], saves={rows: 0})
        return Chunk(sequence, 0, tokens, drafts=[], decoding=False)

    def try_graphs(self) -> Iterator[GraphTrial]:
        return iter(())

    def cost(self, chunks: list[Chunk], sampled: int) -> tuple[int, int]:
        """The bytes and operations of the run that has just ended."""
        experts_read = 0
        if self._experts_read is not None:
            experts_read = int(self._experts_read)
            self._experts_read.zero_()
        spans = [(chunk.start, chunk.start + chunk.rows) for chunk in chunks]
        return self._cost.step(spans, sampled, experts_read)

    def token_cost(self, position: int) -> tuple[int, int]:
        """The bytes and operations of a step that computes one token here, and samples nothing."""
        return self.expected_cost([(position, position + 1)], sampled=0)

    def expected_cost(self, spans: list[tuple[int, int]], sampled: int) -> tuple[int, int]:
        """Those of a step that has yet to run, if all its tokens chose the same experts."""
        return self._cost.step(spans, sampled, self._cost.experts_per_token)

    @property
    def _decoder(self) -> Decoder:
        assert isinstance(self._model, Decoder)
        return self._model

    def _write(self, chunks: list[Chunk], wanted: list[int]) -> tuple[int, int]:
        """Fill the batch in. Returns how many rows it has, and how many of those need logits."""
        tokens: list[int] = []
        starts = [0]
        lengths: list[int] = []
        sample_rows: list[int] = []
        for index, (chunk, count) in enumerate(zip(chunks, wanted, strict=True)):
            tokens += chunk.tokens + chunk.drafts
            starts.append(len(tokens))
            lengths.append(chunk.start + chunk.rows)
            sample_rows += range(len(tokens) - count, len(tokens))
            self._write_pages(index, chunk.sequence)
            if self._axes:
                write_positions(chunk, self._arrays["positions"][starts[-2] : starts[-1]])
        for name, values in (
            ("tokens", tokens),
            ("starts", starts),
            ("lengths", lengths),
            ("sample_rows", sample_rows),
        ):
            self._arrays[name][: len(values)] = values
        if self._recurrent:
            self._write_slots(chunks)
        return len(tokens), len(sample_rows)

    def _write_pages(self, index: int, sequence: Sequence) -> None:
        self._arrays["page_table"][index, : len(sequence.pages)] = sequence.pages
        if self._windows:  # the entries behind the window are left as they are, since no kernel reads them
            start = sequence.window_start
            held = sequence.window_pages
            self._arrays["window_table"][index, start : start + len(held)] = held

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

    def _dispatch(self, forward: Callable[[], object], sequences: int) -> None:
        """Run a pass over the batch as it has been written."""
        forward()

    def _capture(self, rows: int, sequences: int, sampled: int) -> tuple[Callable[[], None], Tensor]:
        forward = self._forward(rows, sequences, sampled)
        return self._model.kernels.capture(forward), self.buffers.logits[:sampled]

    def _forward(self, rows: int, sequences: int, sampled: int) -> Callable[[], None]:
        return partial(
            self._decoder.forward, self._view(rows, sequences, sampled), self._caches, self.buffers
        )

    def _forward_from(self, embed: Embed, batch: Batch) -> None:
        batch = embed(batch)
        self._decoder.run_blocks(batch, self._caches, self.buffers)
        self._decoder.logits(batch, self.buffers)

    def _embed_with_images(self, chunks: list[Chunk], batch: Batch) -> Batch:
        decoder = self._decoder
        hidden = decoder.embed(batch, self.buffers)
        for chunk, own_rows in zip(chunks, hidden.split([chunk.rows for chunk in chunks]), strict=True):
            write_embeddings(chunk, own_rows)
        return self.with_horizons(batch, chunks) if decoder.config.longest_unsplit else batch

    def _view(self, rows: int, sequences: int, sampled: int) -> Batch:
        whole = self._batch
        return Batch(
            tokens=whole.tokens[:rows],
            starts=whole.starts[: sequences + 1],
            lengths=whole.lengths[:sequences],
            page_table=whole.page_table[:sequences],
            sample_rows=whole.sample_rows[:sampled],
            load_slots=whole.load_slots[:sequences],
            save_slots=whole.save_slots[:rows],
            positions=None if whole.positions is None else whole.positions[:rows],
            window_table=None if whole.window_table is None else whole.window_table[:sequences],
        )
