"""The forward pass of every causal family that runs on our kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokometer_kernels.interface import Batch, Norm

from .config import DecoderConfig
from .network import Activations, Caches, Network


@dataclass(frozen=True, kw_only=True)
class Decoder(Network):
    """For each layer, a block that mixes tokens and then an MLP or experts. An embedder has no head.

    A pass is `embed`, `run_blocks`, and then `logits` or `final_states`. Between the first two, the caller
    may put an image's embeddings in the place of its tokens'. `forward` is the usual pass, which a back end
    can record and replay.
    """

    config: DecoderConfig
    final_norm: Norm

    def forward(self, batch: Batch, caches: Caches, buffers: Activations) -> None:
        self.embed(batch, buffers)
        self.run_blocks(batch, caches, buffers)
        self.logits(batch, buffers)

    def embed(self, batch: Batch, buffers: Activations) -> Tensor:
        rows = len(batch.tokens)
        scale = self.config.embedding_scale
        hidden = buffers.hidden[:rows]
        self.kernels.embed(self.embedding, batch.tokens, hidden, scale)
        if self.config.per_layer_width:
            self.kernels.embed(self.embedding, batch.tokens, buffers.embedded[:rows], scale)
        return hidden

    def logits(self, batch: Batch, buffers: Activations) -> None:
        """Leaves those of the batch's sample rows at the start of buffers.logits."""
        assert self.head
        logits = buffers.logits[: len(batch.sample_rows)]
        self.kernels.linear(
            buffers.hidden[: len(batch.tokens)],
            self.head,
            logits,
            rows=batch.sample_rows,
            norm=self.final_norm,
            scale=self.config.logit_scale,
        )
        if self.config.logit_cap:
            self.kernels.soft_cap(logits, self.config.logit_cap)

    def final_states(self, hidden: Tensor) -> Tensor:
        """Rows of the last block's result, as the head would see them."""
        states = torch.zeros_like(hidden)
        self.kernels.add_normed(hidden, self.final_norm, states)
        return states
