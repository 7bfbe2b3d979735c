"""The forward pass of BERT and its kin, in which every token sees its whole input."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokometer_kernels.interface import Batch, LayerNorm

from .config import CacheSizes, EncoderConfig
from .network import Activations, Caches, Network


@dataclass(frozen=True)
class ScoreHead:
    """What a cross-encoder makes of its first token's final state. It is small, so it stays in fp32."""

    dense: Tensor
    dense_bias: Tensor
    output: Tensor  # [1, width]
    output_bias: Tensor
    sigmoid: bool

    def scores(self, states: Tensor) -> Tensor:
        pooled = torch.tanh(functional.linear(states, self.dense, self.dense_bias))
        logits = functional.linear(pooled, self.output, self.output_bias)
        return logits.sigmoid() if self.sigmoid else logits


@dataclass(frozen=True, kw_only=True)
class Encoder(Network):
    """A pass is `embed` and `run_blocks`, over whole inputs, with each row's horizon at its input's end."""

    config: EncoderConfig
    positions: Tensor  # [positions, width], from that of an input's first token
    token_types: Tensor  # [types, width]
    embedding_norm: LayerNorm
    score_head: ScoreHead | None = None  # a reranker's

    def embed(self, batch: Batch, positions: Tensor, types: Tensor, buffers: Activations) -> None:
        """`positions` and `types` have an index for each row."""
        hidden = buffers.hidden[: len(batch.tokens)]
        self.kernels.embed(self.embedding, batch.tokens, hidden)
        hidden += self.positions.index_select(0, positions)
        hidden += self.token_types.index_select(0, types)
        self.kernels.layer_norm(hidden, self.embedding_norm, hidden)

    def new_caches(self, sizes: CacheSizes) -> Caches:
        """No key is needed once its layer is done, so all layers use one cache."""
        return [self.blocks[0].new_cache(self.kernels, sizes)] * len(self.blocks)
