"""Runs the model on a GPU: one copy up, then a graph or the launches, and no waiting."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokometer_kernels.interface import GREEDY

from ..models.config import CacheSizes
from ..models.decoder import Decoder
from ..models.encoder import Encoder
from .runner import Embed, GraphTrial, Runner, carve_batch
from .sequence import NO_SLOT

LEAST_GRAPH_ROWS = 32  # so that a small batch still has a graph for its drafts
BUCKET_STEP = 8
BUCKETS_PER_DOUBLING = 8


def buckets(largest: int) -> list[int]:
    """Row counts up to `largest`: 1, 2, 4, then multiples of 8, and past 64 eight to each doubling."""
    sizes = [1]
    while sizes[-1] < largest:
        size = sizes[-1]
        power_of_two = 1 << (size.bit_length() - 1)  # the last that `size` has reached
        step = size if size < BUCKET_STEP else max(BUCKET_STEP, power_of_two // BUCKETS_PER_DOUBLING)
        sizes.append(min(largest, size + step))
    return sizes


class DeviceRunner(Runner):
    """Pads a small batch to the next bucket of rows and replays that bucket's graph. Launches a large one.

    The host writes each batch to pinned memory, and `run` returns before the device has read it. So the
    caller must wait for the device before it calls `cost` or runs the next step.

    It has graphs once `record_graphs` has been called, and only if `graphs` allows them.
    """

    def __init__(
        self,
        model: Decoder | Encoder,
        sizes: CacheSizes,
        max_rows: int,
        max_sequences: int,
        graphs: bool,
    ) -> None:
        super().__init__(model, sizes, max_rows, max_sequences)
        self._uploaded = torch.zeros_like(self._written, device=model.kernels.device)
        self._batch = carve_batch(self._uploaded, max_rows, max_sequences, self._axes, self._windows)
        if model.experts_read is not None:
            self._experts_read = torch.zeros(1, dtype=torch.int32, pin_memory=self._written.is_pinned())
        self._max_sequences = max_sequences
        self._largest_graph = min(max_rows, max(LEAST_GRAPH_ROWS, 2 * max_sequences)) if graphs else 0
        self._buckets: list[int] = []
        self._graphs: dict[int, Callable[[], None]] = {}

    def record_graphs(self) -> None:
        sizes = buckets(self._largest_graph) if self._largest_graph else []
        gc.collect()  # freeing an old graph while a new one is recorded would break the recording
        self._uploaded.zero_()  # which is all padding, so running it changes no cache
        for rows in reversed(sizes):  # the smaller graphs fit in the memory of the largest
            self._graphs[rows] = self._model.kernels.capture(self._padded_forward(rows))
        self._buckets = sizes

    def try_graphs(self) -> Iterator[GraphTrial]:
        """Takes a trial prompt through each graph."""
        for bucket, graph in self._graphs.items():
            prompt = self.trial_prompt(bucket)
            rows, _ = self._write([prompt], wanted=[prompt.rows])
            self._pad(rows, 1, rows, bucket)
            replayed = self._logits_of(graph, rows)
            yield GraphTrial(bucket, replayed, launched=self._logits_of(self._padded_forward(bucket), rows))

    def warm_up(self, embed: Embed | None = None) -> None:
        """Compile every kernel that a step can launch. Each serves a range of rows that spans a doubling."""
        self._uploaded.zero_()
        for rows in {min(1 << power, self.max_rows) for power in range(self.max_rows.bit_length() + 1)}:
            self._warm_up_rows(rows)
            if embed:
                embed(self._view(rows, sequences=1, sampled=rows))
        if self._model.head:
            self._model.kernels.sample(self.buffers.logits[:1], [GREEDY])

    def _warm_up_rows(self, rows: int) -> None:
        model = self._model
        batch = self._view(rows, sequences=1, sampled=rows)
        if model.head:
            self._forward(rows, 1, rows)()
        else:
            model.kernels.embed(model.embedding, batch.tokens, self.buffers.hidden[:rows])
        if model.config.longest_unsplit:  # attention is another kernel with horizons
            model.run_blocks(
                replace(batch, horizons=torch.zeros_like(batch.tokens)), self._caches, self.buffers
            )
        elif not model.head:
            model.run_blocks(batch, self._caches, self.buffers)

    def _padded_forward(self, bucket: int) -> Callable[[], None]:
        return self._forward(bucket, min(bucket, self._max_sequences), bucket)

    def _logits_of(self, forward: Callable[[], None], rows: int) -> Tensor:
        logits = self.buffers.logits[:rows].zero_()
        self._dispatch(forward, sequences=1)
        return logits.to("cpu", copy=True)

    def _launch(self, rows: int, sequences: int, sampled: int) -> Tensor:
        bucket = bisect_left(self._buckets, rows)
        if bucket < len(self._buckets):
            self._pad(rows, sequences, sampled, self._buckets[bucket])
            forward = self._graphs[self._buckets[bucket]]
        else:
            forward = self._forward(rows, sequences, sampled)
        self._dispatch(forward, sequences)
        return self.buffers.logits[:sampled]

    def _dispatch(self, forward: Callable[[], object], sequences: int) -> None:
        # The page table comes last, so its unused rows need no copy.
        used = len(self._written) - self._arrays["page_table"][sequences:].size
        self._uploaded[:used].copy_(self._written[:used], non_blocking=True)
        counted = self._model.experts_read
        if counted is None or self._experts_read is None:
            forward()
        else:
            counted.zero_()
            forward()
            self._experts_read.copy_(counted, non_blocking=True)

    def _pad(self, rows: int, sequences: int, sampled: int, bucket: int) -> None:
        """Make the rest of a graph's batch empty sequences, and rows that belong to none."""
        arrays = self._arrays
        arrays["tokens"][rows:bucket] = 0
        arrays["sample_rows"][sampled:bucket] = 0
        arrays["starts"][sequences + 1 : bucket + 1] = rows
        arrays["load_slots"][sequences:bucket] = NO_SLOT


def new_runner(
    model: Decoder | Encoder, sizes: CacheSizes, max_rows: int, max_batch: int, graphs: bool
) -> Runner:
    """The one for the model's device."""
    if model.kernels.asynchronous:
        return DeviceRunner(model, sizes, max_rows, max_batch, graphs)
    return Runner(model, sizes, max_rows, max_batch)
