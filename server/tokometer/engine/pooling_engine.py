"""The engine of an embedder or a reranker."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokometer_kernels.interface import Batch

from ..models.config import CacheSizes
from ..models.decoder import Decoder
from ..models.encoder import Encoder
from ..models.pooling import pool
from .device_runner import new_runner
from .kv_cache import new_cache
from .loop import UNMEASURED, StepLoop
from .messages import Progress, Report, Submit
from .peaks import Peaks
from .runner import Runner, most_rows
from .scheduler import Plan
from .sequence import Chunk, Sequence


class PoolingEngine(StepLoop):
    """Ends each sequence with a vector, in the step that computes its last token. A score is a vector of one.

    A step packs the rows of many inputs, of any requests, with no padding. An encoder's input is computed
    whole. A decoder's is a prompt like any other: it may be cut into chunks, and may hit the prefix cache.
    """

    _runner: Runner

    def __init__(
        self,
        model: Encoder | Decoder,
        pages: int,
        emit: Callable[[Report], None],
        max_batch: int = 32,
        prefill_chunk: int = 512,
        clock: Callable[[], float] = time.monotonic,
        state_slots: int = 0,
        window_pages: int = 0,
        peaks: Peaks = UNMEASURED,
    ) -> None:
        self._model = model
        sizes = CacheSizes(pages, state_slots, window_pages)
        max_rows = most_rows(model.config, prefill_chunk, max_batch)
        runner = new_runner(model, sizes, max_rows, max_batch, graphs=False)
        cache = new_cache(model.config, sizes, prefill_chunk, share_pages=isinstance(model, Decoder))
        super().__init__(runner, cache, emit, max_batch, prefill_chunk, clock, peaks)

    def warm_up(self) -> None:
        super().warm_up()
        if isinstance(self._model, Decoder):  # its last norm is a kernel of its own
            self._model.final_states(self._runner.buffers.hidden[:1])

    def _take(self, order: Submit) -> Sequence:
        whole = (range(len(order.prompt)),) if isinstance(self._model, Encoder) else ()
        return Sequence(
            order.sequence,
            order.prompt,
            order.cache_scope,
            key=order.key,
            request=order.request,
            unsplit=whole,
            second_text=order.second_text,
        )

    def _schedule(self) -> Plan:
        return self._scheduler.schedule(self._pacer.prefill_budget(streaming=False), drafts={})

    def _compute(self, chunks: list[Chunk]) -> tuple[list[Progress], int]:
        model = self._model
        hidden = self._runner.hidden_states(chunks, lambda batch: self._embed(chunks, batch))
        progress = [chunk.progress() for chunk in chunks]
        ended = [
            (own, states)
            for chunk, own, states in zip(
                chunks, progress, hidden.split([c.rows for c in chunks]), strict=True
            )
            if chunk.end == len(chunk.sequence.tokens)
        ]
        if ended:
            vectors = self._vectors([states for _, states in ended]).cpu().numpy()
            for (own, _), vector in zip(ended, vectors, strict=True):
                end_with(own, vector)
        model.kernels.synchronize()
        return progress, 0

    def _embed(self, chunks: list[Chunk], batch: Batch) -> Batch:
        runner = self._runner
        if isinstance(self._model, Decoder):
            self._model.embed(batch, runner.buffers)
            return batch
        lengths = [chunk.rows for chunk in chunks]
        positions = np.concatenate([np.arange(length) for length in lengths])
        second_texts = np.repeat([chunk.sequence.second_text or chunk.rows for chunk in chunks], lengths)
        types = positions >= second_texts
        self._model.embed(batch, runner.to_device(positions), runner.to_device(types), runner.buffers)
        return runner.with_horizons(batch, chunks)

    def _vectors(self, inputs: list[Tensor]) -> Tensor:
        """A row for each input's hidden states."""
        model = self._model
        if isinstance(model, Decoder):  # which pools the last token alone
            inputs = list(model.final_states(torch.stack([states[-1] for states in inputs]))[:, None])
        elif model.score_head:
            return model.score_head.scores(torch.stack([states[0] for states in inputs]).float())
        assert model.config.pooling
        return pool([states.float() for states in inputs], model.config.pooling)


def end_with(progress: Progress, vector: np.ndarray) -> None:
    if np.isfinite(vector).all():
        progress.finish = "stop"
        progress.vector = vector.tobytes()
    else:
        progress.finish = "failed"
        progress.error = "the model's output was not finite"
