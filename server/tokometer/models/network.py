"""What every model on our kernels is: an embedding, and a stack of blocks."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tokometer_kernels.interface import Batch, Kernels, Matrix

from .blocks import Block, Pass
from .config import CacheSizes
from .cost import BlockCost

Caches = list[Tensor | None]  # one for each block


@dataclass(frozen=True)
class Activations:
    """Buffers that every block of every step reuses."""

    hidden: Tensor  # [rows, width]
    projected: Tensor  # flat
    inner: Tensor  # flat
    spare: Tensor  # [rows, width]
    embedded: Tensor  # [rows, width]
    logits: Tensor  # [rows, vocabulary], and empty for a model with no head


@dataclass(frozen=True, kw_only=True)
class Network:
    """A model's weights. It holds nothing of any sequence.

    The caller owns the caches and the buffers, from `new_caches` and `new_activations`. A forward pass writes
    the first hidden states, as the subclass says, and then calls `run_blocks`.
    """

    kernels: Kernels
    embedding: Matrix
    blocks: tuple[Block, ...]
    head: Matrix | None = None  # gives logits
    experts_read: Tensor | None = None  # [1]: the kernels add how many routed experts they read

    def run_blocks(self, batch: Batch, caches: Caches, buffers: Activations) -> None:
        """Takes the hidden states in `buffers` through every block, in place."""
        rows = len(batch.tokens)
        run = Pass(
            kernels=self.kernels,
            batch=batch,
            hidden=buffers.hidden[:rows],
            flat_projected=buffers.projected,
            flat_inner=buffers.inner,
            spare=buffers.spare[:rows],
            embedded=buffers.embedded[:rows],
        )
        for block, cache in zip(self.blocks, caches, strict=True):
            block.forward(run, cache)

    def new_activations(self, rows: int) -> Activations:
        widest = max(max(matrix.inputs, matrix.outputs) for block in self.blocks for matrix in block.matrices)
        empty = partial(torch.empty, dtype=self.kernels.dtype, device=self.kernels.device)
        return Activations(
            hidden=empty(rows, self.embedding.inputs),
            projected=empty(rows * widest),
            inner=empty(rows * widest),
            spare=empty(rows, self.embedding.inputs),
            embedded=empty(rows, self.embedding.inputs),
            logits=empty(rows, self.head.outputs if self.head else 0, dtype=torch.float32),
        )

    def new_caches(self, sizes: CacheSizes) -> Caches:
        """Blocks that share keys and values get the same tensor."""
        made = {id(block): block.new_cache(self.kernels, sizes) for block in self.blocks}
        return [made[id(block.cache_owner)] for block in self.blocks]

    @property
    def block_costs(self) -> list[BlockCost]:
        return [block.cost for block in self.blocks]

    @property
    def weight_format(self) -> str:
        return self.blocks[0].matrices[0].format

    @property
    def weight_bytes(self) -> int:
        nbytes = self.embedding.nbytes + sum(
            matrix.nbytes for each in self.blocks for matrix in (*each.matrices, *each.tables)
        )
        if self.head and self.head is not self.embedding:
            nbytes += self.head.nbytes
        return nbytes
