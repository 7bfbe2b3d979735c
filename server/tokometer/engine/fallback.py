"""Runs a plan's chunks through transformers, one sequence at a time."""

import logging
from typing import Any

import torch
from torch import Tensor

from tokometer_kernels.interface import GREEDY

from ..models.fallback import FallbackModel
from .sequence import Chunk, Sequence

log = logging.getLogger("tokometer.engine")


class FallbackRunner:
    """Each sequence has a cache of its own. The scheduler's pages only bound how large these get."""

    def __init__(self, model: FallbackModel) -> None:
        self._model = model
        self._caches: dict[Sequence, Any] = {}

    def run(self, chunks: list[Chunk], wanted: list[int]) -> Tensor:
        # A sequence that has ended or been preempted has no computed tokens.
        self._caches = {sequence: cache for sequence, cache in self._caches.items() if sequence.computed}
        return torch.cat([self._logits(chunk, count) for chunk, count in zip(chunks, wanted, strict=True)])

    def warm_up(self) -> None:
        """transformers compiles nothing, but a GPU's sampler is one of our kernels."""
        kernels = self._model.kernels
        kernels.sample(torch.zeros(1, self._model.config.vocabulary, device=kernels.device), [GREEDY])

    def cost(self, chunks: list[Chunk], sampled: int) -> tuple[int, int]:
        """An estimate, since the shapes are transformers' own: every weight serves every token."""
        costs = [(chunk.rows, *self.token_cost(chunk.end)) for chunk in chunks]
        bytes_read = sum(nbytes for _, nbytes, _ in costs)
        return bytes_read, sum(rows * operations for rows, _, operations in costs)

    def token_cost(self, position: int) -> tuple[int, int]:
        weight_bytes = self._model.weight_bytes
        parameters = weight_bytes // torch.float32.itemsize
        return weight_bytes + position * self._model.config.kv_bytes_per_token, 2 * parameters

    def _logits(self, chunk: Chunk, wanted: int) -> Tensor:
        model = self._model
        sequence = chunk.sequence
        cache = self._caches.pop(sequence, None)
        try:
            logits, cache = model.forward(sequence.tokens[: chunk.end], chunk.start, cache, wanted)
        except Exception:  # whatever the model raises must end this sequence alone, as NaN does
            log.exception("The model's forward pass failed")
            return torch.full((wanted, model.config.vocabulary), torch.nan, device=model.kernels.device)
        self._caches[sequence] = cache
        return logits
