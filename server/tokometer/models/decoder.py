"""The forward pass of every family that runs on our kernels."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tokometer_kernels.interface import Attention, Batch, DeltaRule, Experts, Kernels, Matrix, Norm

from .config import DecoderConfig


@dataclass(frozen=True)
class Block:
    """hidden += post_norm(output(mixer(projection(norm(hidden))))).

    The mixer carries information between tokens. An MLP has none.
    """

    norm: Norm
    projection: Matrix
    mixer: Attention | DeltaRule | None
    output: Matrix
    post_norm: Norm | None = None

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.projection, self.output


@dataclass(frozen=True)
class ExpertsBlock:
    """A mixture of experts, in place of an MLP block. The router picks the experts for each token."""

    norm: Norm
    router: Matrix
    experts: Experts

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.router, *self.experts.gate_ups, *self.experts.downs


@dataclass(frozen=True)
class Activations:
    """Buffers that every block of every step reuses."""

    hidden: Tensor  # [rows, width]
    projected: Tensor  # flat, since blocks differ in width
    inner: Tensor  # flat
    logits: Tensor  # [rows, vocabulary]


def shaped(flat: Tensor, rows: int, width: int) -> Tensor:
    """The start of a flat buffer, seen as [rows, width]."""
    return flat.as_strided((rows, width), (width, 1))


@dataclass(frozen=True)
class Decoder:
    """A model's weights and its forward pass. It holds nothing of any sequence.

    The caller owns the caches and the buffers, from `new_caches` and `new_activations`. The forward pass
    acts only through the kernels and never reads a tensor's values, so a back end can record and replay it.
    """

    config: DecoderConfig
    kernels: Kernels
    embedding: Matrix
    # For each layer, one that mixes tokens and then an MLP or experts.
    blocks: tuple[Block | ExpertsBlock, ...]
    final_norm: Norm
    head: Matrix
    experts_read: Tensor  # [1]: the kernels add how many routed experts they read

    def forward(self, batch: Batch, caches: dict[int, Tensor], buffers: Activations) -> None:
        """Leaves the logits of the batch's sample rows at the start of buffers.logits."""
        config = self.config
        kernels = self.kernels
        rows = len(batch.tokens)
        hidden = buffers.hidden[:rows]

        kernels.embed(self.embedding, batch.tokens, hidden, config.embedding_scale)
        for index, block in enumerate(self.blocks):
            if isinstance(block, ExpertsBlock):
                choices = shaped(buffers.projected, rows, block.router.outputs)
                kernels.linear(hidden, block.router, choices, norm=block.norm)
                kernels.mix(hidden, choices, block.experts, hidden, block.norm, config.residual_scale)
                continue

            inner = shaped(buffers.inner, rows, block.output.inputs)
            projected = shaped(buffers.projected, rows, block.projection.outputs) if block.mixer else inner
            kernels.linear(hidden, block.projection, projected, norm=block.norm)
            if isinstance(block.mixer, Attention):
                kernels.attend(projected, block.mixer, caches[index], batch, inner)
            elif isinstance(block.mixer, DeltaRule):
                kernels.recur(projected, block.mixer, caches[index], batch, inner)

            if block.post_norm:
                result = shaped(buffers.projected, rows, config.width)
                kernels.linear(inner, block.output, result)
                kernels.add_normed(result, block.post_norm, hidden)
            else:
                kernels.linear(inner, block.output, hidden, scale=config.residual_scale, add=True)

        logits = buffers.logits[: len(batch.sample_rows)]
        kernels.linear(
            hidden, self.head, logits, rows=batch.sample_rows, norm=self.final_norm, scale=config.logit_scale
        )

    def new_activations(self, rows: int) -> Activations:
        widest = max(max(matrix.inputs, matrix.outputs) for block in self.blocks for matrix in block.matrices)
        empty = partial(torch.empty, dtype=self.kernels.dtype, device=self.kernels.device)
        return Activations(
            hidden=empty(rows, self.config.width),
            projected=empty(rows * widest),
            inner=empty(rows * widest),
            logits=empty(rows, self.config.vocabulary, dtype=torch.float32),
        )

    def new_caches(self, pages: int, state_slots: int) -> dict[int, Tensor]:
        """What each mixer remembers of the sequences, by its block's index."""
        caches = {}
        for index, block in enumerate(self.blocks):
            mixer = block.mixer if isinstance(block, Block) else None
            if isinstance(mixer, Attention):
                caches[index] = self.kernels.new_cache(mixer, pages)
            elif isinstance(mixer, DeltaRule):
                caches[index] = self.kernels.new_states(mixer, state_slots)
        return caches

    @property
    def weight_format(self) -> str:
        return self.blocks[0].matrices[0].format

    @property
    def weight_bytes(self) -> int:
        outer = self.head.nbytes + (0 if self.head is self.embedding else self.embedding.nbytes)
        return outer + sum(matrix.nbytes for block in self.blocks for matrix in block.matrices)
