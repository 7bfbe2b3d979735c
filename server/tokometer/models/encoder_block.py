"""The block that an encoder is a stack of."""

from dataclasses import dataclass

from torch import Tensor

from tokometer_kernels.interface import Activation, Attention, Kernels, LayerNorm, Matrix

from .blocks import Block, Pass, pair_operations
from .config import CacheSizes
from .cost import AttentionCost, BlockCost


@dataclass(frozen=True, kw_only=True)
class EncoderBlock(Block):
    """One layer of BERT: attention and then an MLP, each added to the hidden states before its norm."""

    qkv: Matrix
    mixer: Attention
    attention_output: Matrix
    attention_norm: LayerNorm
    up: Matrix
    activation: Activation
    down: Matrix
    mlp_norm: LayerNorm
    kv_bytes: int  # that it caches for each token

    def forward(self, run: Pass, cache: Tensor | None) -> None:
        assert cache is not None
        kernels = run.kernels
        hidden = run.hidden

        qkv = run.projected(self.qkv.outputs)
        attended = run.inner(self.attention_output.inputs)
        kernels.linear(hidden, self.qkv, qkv)
        kernels.attend(qkv, self.mixer, cache, run.batch, attended)
        kernels.linear(attended, self.attention_output, hidden, add=True)
        kernels.layer_norm(hidden, self.attention_norm, hidden)

        inner = run.inner(self.up.outputs)
        kernels.linear(hidden, self.up, inner, activation=self.activation)
        kernels.linear(inner, self.down, hidden, add=True)
        kernels.layer_norm(hidden, self.mlp_norm, hidden)

    def new_cache(self, kernels: Kernels, sizes: CacheSizes) -> Tensor:
        return kernels.new_cache(self.mixer, sizes.pages)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.qkv, self.attention_output, self.up, self.down

    @property
    def cost(self) -> BlockCost:
        attention = AttentionCost(self.kv_bytes, pair_operations(self.mixer), causal=False)
        return BlockCost(self.matrices, attention=attention)
