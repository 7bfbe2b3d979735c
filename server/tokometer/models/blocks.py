"""The blocks that models are stacks of. Each owns its forward pass, its cache and its cost."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from tokometer_kernels.interface import (
    Attention,
    Batch,
    DeltaRule,
    Experts,
    Kernels,
    Matrix,
    Norm,
)

from .config import CacheSizes
from .cost import MULTIPLY_ADD, AttentionCost, BlockCost, product_operations

# Each element of a recurrent state is decayed, then read with the key, corrected and read with the query.
STATE_OPERATIONS = 1 + 3 * MULTIPLY_ADD


class Pass(NamedTuple):
    """One forward pass, as its blocks see it. The buffers that they need in many widths are flat."""

    kernels: Kernels
    batch: Batch
    hidden: Tensor  # [rows, width]
    flat_projected: Tensor
    flat_inner: Tensor
    spare: Tensor  # [rows, width]
    embedded: Tensor  # [rows, width]: the first hidden states, if the model's layers have embeddings too

    def batch_for(self, attention: Attention) -> Batch:
        """With the page table of that kind of layer."""
        batch = self.batch
        if attention.window and batch.window_table is not None:
            return replace(batch, page_table=batch.window_table)
        return batch

    def projected(self, width: int) -> Tensor:
        return self.flat_projected.as_strided((len(self.hidden), width), (width, 1))

    def inner(self, width: int) -> Tensor:
        return self.flat_inner.as_strided((len(self.hidden), width), (width, 1))


class Block(ABC):
    """Weights that update the hidden states in place. A block holds nothing of any sequence.

    `forward` acts only through the kernels and never reads a tensor's values, so a back end can record and
    replay it. Its `cache` is what `new_cache` made, and belongs to the caller.
    """

    @abstractmethod
    def forward(self, run: Pass, cache: Tensor | None) -> None: ...

    def new_cache(self, kernels: Kernels, sizes: CacheSizes) -> Tensor | None:
        """What it remembers of the sequences, if it carries anything between tokens."""
        return None

    @property
    def cache_owner(self) -> "Block":
        """The block whose cache it gets."""
        return self

    @property
    def tables(self) -> tuple[Matrix, ...]:
        """The weights that it only looks rows up in. They are not among its `matrices`."""
        return ()

    @property
    @abstractmethod
    def matrices(self) -> tuple[Matrix, ...]: ...

    @property
    @abstractmethod
    def cost(self) -> BlockCost: ...


def pair_operations(attention: Attention) -> int:
    """Each pair of a query and a key takes two products: the score, and the weighted value."""
    return 2 * MULTIPLY_ADD * attention.heads * attention.head_dim


def experts_cost(experts: Experts, *for_every_token: Matrix) -> BlockCost:
    count = experts.routed  # the shared expert comes last
    routed = (*experts.gate_ups[:count], *experts.downs[:count])
    return BlockCost(
        matrices=(*for_every_token, *experts.gate_ups[count:], *experts.downs[count:]),
        token_operations=product_operations(routed) * experts.active // count,
        expert_bytes=sum(matrix.nbytes for matrix in routed) // count,
        experts_per_token=experts.active,
    )


@dataclass(frozen=True, kw_only=True)
class PreNormBlock(Block):
    """hidden += output(mix(norm(hidden))), through `post_norm` or else times `scale`."""

    norm: Norm
    projection: Matrix
    output: Matrix
    post_norm: Norm | None = None
    scale: float = 1.0

    def forward(self, run: Pass, cache: Tensor | None) -> None:
        inner = run.inner(self.output.inputs)
        self._mix(run, cache, inner)
        if self.post_norm:
            result = run.projected(self.output.outputs)
            run.kernels.linear(inner, self.output, result)
            run.kernels.add_normed(result, self.post_norm, run.hidden)
        else:
            run.kernels.linear(inner, self.output, run.hidden, scale=self.scale, add=True)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.projection, self.output

    @abstractmethod
    def _mix(self, run: Pass, cache: Tensor | None, out: Tensor) -> None: ...

    def _project(self, run: Pass) -> Tensor:
        projected = run.projected(self.projection.outputs)
        run.kernels.linear(run.hidden, self.projection, projected, norm=self.norm)
        return projected


@dataclass(frozen=True, kw_only=True)
class MlpBlock(PreNormBlock):
    """Its projection is gated."""

    @property
    def cost(self) -> BlockCost:
        return BlockCost(self.matrices)

    def _mix(self, run: Pass, cache: Tensor | None, out: Tensor) -> None:
        run.kernels.linear(run.hidden, self.projection, out, norm=self.norm)


@dataclass(frozen=True, kw_only=True)
class AttentionBlock(PreNormBlock):
    mixer: Attention
    kv_bytes: int  # that its cache holds for each token
    kv_source: "AttentionBlock | None" = None  # an earlier block, whose keys and values it reads

    def new_cache(self, kernels: Kernels, sizes: CacheSizes) -> Tensor | None:
        if self.kv_source:
            return None
        own_pages = sizes.window_pages if self.mixer.window else 0
        return kernels.new_cache(self.mixer, own_pages or sizes.pages)

    @property
    def cache_owner(self) -> Block:
        return self.kv_source or self

    @property
    def cost(self) -> BlockCost:
        attention = AttentionCost(self.kv_bytes, pair_operations(self.mixer), self.mixer.window)
        return BlockCost(self.matrices, attention=attention)

    def _mix(self, run: Pass, cache: Tensor | None, out: Tensor) -> None:
        assert cache is not None
        run.kernels.attend(self._project(run), self.mixer, cache, run.batch_for(self.mixer), out)


@dataclass(frozen=True, kw_only=True)
class DeltaBlock(PreNormBlock):
    """The gated delta rule, in place of attention."""

    mixer: DeltaRule
    state_bytes: int  # of one sequence

    def new_cache(self, kernels: Kernels, sizes: CacheSizes) -> Tensor:
        return kernels.new_states(self.mixer, sizes.state_slots)

    @property
    def cost(self) -> BlockCost:
        mixer = self.mixer
        delta_rule = STATE_OPERATIONS * mixer.value_heads * mixer.key_dim * mixer.value_dim
        convolution = MULTIPLY_ADD * mixer.conv.numel()
        return BlockCost(self.matrices, delta_rule + convolution, self.state_bytes)

    def _mix(self, run: Pass, cache: Tensor | None, out: Tensor) -> None:
        assert cache is not None
        run.kernels.recur(self._project(run), self.mixer, cache, run.batch, out)


@dataclass(frozen=True, kw_only=True)
class ExpertsBlock(Block):
    """A mixture of experts, in place of an MLP. The router picks the experts for each token."""

    norm: Norm
    router: Matrix
    experts: Experts
    scale: float = 1.0

    def forward(self, run: Pass, cache: Tensor | None) -> None:
        choices = run.projected(self.router.outputs)
        run.kernels.linear(run.hidden, self.router, choices, norm=self.norm)
        run.kernels.mix(run.hidden, choices, self.experts, run.hidden, self.norm, self.scale)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.router, *self.experts.gate_ups, *self.experts.downs

    @property
    def cost(self) -> BlockCost:
        return experts_cost(self.experts, self.router)
