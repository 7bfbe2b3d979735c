"""What a model may ask of a back end.

Operations write into buffers that the caller owns, and take everything that changes from step to step
from tensors. A back end can therefore record a forward pass once and replay it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .blocks import Weight, block_size

PAGE_SIZE = 16

Gate = Literal["silu", "gelu_tanh"]
Activation = Literal["gelu", "gelu_tanh"]  # "gelu" is the exact one, of the error function
Quantization = Literal["int8", "int4"]
CacheFormat = Literal["16-bit", "int8"]

# With a 16-bit scale for each 64 weights. A back end with other groups overrides `bits_per_weight`.
QUANTIZED_BITS = MappingProxyType({"int8": 8.25, "int4": 4.25})


@dataclass(frozen=True)
class Matrix:
    """Weights in a back end's own layout."""

    storage: Any
    format: str  # of its first rows, if they differ
    outputs: int
    inputs: int
    nbytes: int
    bias: Tensor | None
    gate: Gate | None


class Table(NamedTuple):
    """The rows of a matrix that have one format, in a form that `Kernels.embed` can look them up in."""

    matrix: Matrix
    rows: Tensor  # which row of the whole matrix each of its own is. Padding may repeat one, after itself.


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class LayerNorm:
    """A norm that also subtracts the mean, and adds a bias. Both tensors are f32."""

    weight: Tensor
    bias: Tensor
    eps: float


@dataclass(frozen=True)
class Attention:
    """One layer's softmax attention. Its input, qkv, is the heads of queries, keys and values."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Tensor  # [positions, rotary_dim]: cosines, then sines. A rotary_dim of 0 rotates nothing.
    scale: float
    window: int | None = None  # how many keys a query sees up to its own, which is included
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    gated: bool = False  # qkv ends with one more head for each query's, whose sigmoid scales the output
    cache_format: CacheFormat = "16-bit"  # one of the back end's `cache_formats`
    # [rotary_dim / 2] of int32: the axis of `Batch.positions` that each frequency follows. None is the first.
    rope_axes: Tensor | None = None
    # Dimension i turns with i + head_dim / 2, not with i + rotary_dim / 2. This is "proportional" RoPE.
    rope_spread: bool = False
    query_scales: Tensor | None = None  # [positions]: a positive factor on `scale`, by a query's place
    sinks: Tensor | None = None  # [heads]: a score that joins each softmax as it is, and has no value
    value_norm: Norm | None = None
    keys_as_values: bool = False  # qkv has no values: they are the keys, before their norm and rotation
    queries_only: bool = False  # qkv has no keys or values: an earlier layer has put this step's in the cache

    @property
    def qkv_heads(self) -> tuple[int, int, int, int]:
        """How many heads of queries, keys, values and gates qkv has."""
        keys = 0 if self.queries_only else self.kv_heads
        return self.heads, keys, 0 if self.keys_as_values else keys, self.heads if self.gated else 0

    @property
    def norm_eps(self) -> float:
        """Of its norms. Raises ValueError if they differ in it."""
        values = {norm.eps for norm in (self.query_norm, self.key_norm, self.value_norm) if norm}
        if len(values) > 1:
            raise ValueError("the norms of one attention layer must have the same eps")
        return max(values, default=0.0)


@dataclass(frozen=True)
class DeltaRule:
    """Linear attention. Its input is queries, keys, values, output gates, betas and steps.

    For each token, a head's state is multiplied by exp(decay * softplus(step + step_bias)). What it holds for
    the token's key then moves towards the token's value, by the share sigmoid(beta).
    The query reads the result.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv: Tensor  # [taps, the width of queries, keys and values]
    decay: Tensor  # [value_heads], negative
    step_bias: Tensor  # [value_heads]
    norm: Norm
    # Value heads that share a key head are neighbours. If tiled, they take the key heads in turn instead.
    tiled: bool = False


@dataclass(frozen=True)
class ClampedGate:
    """gate * sigmoid(alpha * gate) * (up + 1), with the gate cut off above `limit`, and up on both sides."""

    limit: float
    alpha: float


@dataclass(frozen=True, eq=False)
class Experts:
    """One layer's mixture of gated MLPs, of which each row uses the `active` ones with the largest logits."""

    gate_ups: tuple[Matrix, ...]
    downs: tuple[Matrix, ...]
    active: int
    renormalise: bool  # the softmax is over the active experts, not over all
    shared: bool  # the last expert serves every row, weighted by the sigmoid of its logit
    read_count: Tensor  # [1] of int32; rises by the number of routed experts that a call reads
    scales: Tensor | None = None  # [routed]: a factor on each expert's weight, after the softmax
    clamp: ClampedGate | None = None  # takes the place of the gate that the gate_ups were packed with

    @property
    def routed(self) -> int:
        """How many experts a row chooses among, which is all but the shared one."""
        return len(self.downs) - 1 if self.shared else len(self.downs)


@dataclass(frozen=True)
class Batch:
    """One step's tokens, as int32. Sequence i has the rows from starts[i] to starts[i + 1].

    An asynchronous back end also takes padding: sequences with no rows, and rows after the last sequence.
    """

    tokens: Tensor  # [rows]
    starts: Tensor  # [sequences + 1]
    lengths: Tensor  # [sequences], with this step's tokens
    # [sequences, any]. Pages wholly behind the window of a sequence's first row may be any in the cache.
    page_table: Tensor
    sample_rows: Tensor  # the rows that need logits
    load_slots: Tensor  # [sequences]: where each one's recurrent state is, or -1 at its start
    save_slots: Tensor  # [rows]: where to leave the state after each, or -1; never -1 for a sequence's last
    # [rows]: the last position of its sequence that each row sees. It is at least the row's own, is less than
    # the sequence's length, and never falls within a sequence. None is causal: each row's own position.
    horizons: Tensor | None = None
    # [rows, axes]: the positions to rotate by. Cache slots and masks follow a row's place in its sequence
    # all the same. None rotates by that place too.
    positions: Tensor | None = None
    # [sequences, any]: for a model to put in the place of `page_table`, in its layers that have a window.
    window_table: Tensor | None = None


class Sampling(NamedTuple):
    """Applied in this order. Tokens that tie at a cut-off are all kept."""

    temperature: float  # 0 picks the largest logit
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    draw: float  # uniform in [0, 1)


GREEDY = Sampling(temperature=0, top_k=0, top_p=1, min_p=0, draw=0)


def check_activation(matrix: Matrix, activation: Activation | None) -> None:
    if activation and matrix.gate:
        raise ValueError("a gated matrix takes no other activation")


class Kernels(ABC):
    """The operations of a forward pass, on one device. `ReferenceKernels` defines their results.

    A matrix, a cache or a set of states is in the layout of the back end that made it.
    A layer's operation returns nothing: it writes to `out`, which the caller allocates on `device`.
    """

    device = "cpu"
    dtype = torch.float32  # of activations. Logits and small parameters, such as norms, are always f32.
    asynchronous = False  # calls return before their work is done; only `sample` and `synchronize` wait
    instruction_set: str
    threads: int
    cache_formats: tuple[CacheFormat, ...] = ("16-bit",)
    cache_step_bytes = 0  # what the cache keeps beside the numbers of each head's key, and of its value
    layout: str | None = None  # names the bytes that `export` gives; None if it gives none

    @abstractmethod
    def pack(
        self,
        weight: Weight | Sequence[Weight],
        bias: Tensor | None = None,
        gate: Gate | None = None,
        quantize: Quantization | None = None,
    ) -> Matrix:
        """Prepare an [outputs, inputs] weight, or several whose outputs follow one another.

        With a gate, the first half of the outputs gates the second. The parts may differ in format, as
        `runs_of` allows. Blocks stay as they are, and `quantize` applies to the floats. A back end may refuse
        to add the product of a gated matrix whose halves differ.
        """

    def bits_per_weight(self, format: str) -> float:
        """The memory that `pack` takes for weights of a float, block or quantised format."""
        if format in QUANTIZED_BITS:
            return QUANTIZED_BITS[format]
        weights, nbytes = block_size(format)
        return 8 * nbytes / weights

    def tables(self, matrix: Matrix) -> list[Table]:
        """For reading its weights back. Its bias is in the order of these tables' rows."""
        return [Table(matrix, torch.arange(matrix.outputs))]

    def export(self, matrix: Matrix) -> Tensor:
        """The bytes of an int8 or int4 matrix of one part, on the CPU, without its bias. Needs a `layout`."""
        raise NotImplementedError

    def restore(
        self,
        data: Tensor,
        format: Quantization,
        outputs: int,
        inputs: int,
        bias: Tensor | None,
        gate: Gate | None,
    ) -> Matrix:
        """The matrix that a back end of the same `layout` exported. Raises ValueError for a wrong size."""
        raise NotImplementedError

    @abstractmethod
    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        """Make one layer's KV cache, pages first."""

    @abstractmethod
    def new_states(self, rule: DeltaRule, slots: int) -> Tensor:
        """Make one layer's recurrent states, slots first."""

    @abstractmethod
    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, scale: float = 1.0) -> None:
        """out = scale * table[tokens]"""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        *,
        rows: Tensor | None = None,
        norm: Norm | None = None,
        scale: float = 1.0,
        add: bool = False,
        activation: Activation | None = None,
    ) -> None:
        """out = scale * f(norm(x[rows]) @ matrix.T + bias), or out += that.

        f is the matrix's gate or the activation, if there is either. Raises ValueError if there are both.
        """

    @abstractmethod
    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch, out: Tensor) -> None:
        """Rotate, cache the new keys and values, and attend up to each row's horizon. May overwrite qkv."""

    @abstractmethod
    def recur(self, projected: Tensor, rule: DeltaRule, states: Tensor, batch: Batch, out: Tensor) -> None:
        """Convolve, apply the gated delta rule, then normalise and gate each head.

        A slot that is both loaded and saved must be its sequence's alone.
        """

    @abstractmethod
    def mix(
        self, x: Tensor, logits: Tensor, experts: Experts, out: Tensor, norm: Norm, scale: float = 1.0
    ) -> None:
        """out += scale * the weighted sum of what each row's chosen experts make of norm(x)."""

    @abstractmethod
    def add_normed(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        """out += norm(x)"""

    def layer_norm(self, x: Tensor, norm: LayerNorm, out: Tensor) -> None:
        """out = norm(x). `out` may be `x`."""
        out.copy_(functional.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.eps))

    def clear(self, out: Tensor) -> None:
        """out = 0"""
        out.zero_()

    def rescale(self, out: Tensor, scale: float) -> None:
        """out *= scale"""
        out.mul_(scale)

    def multiply(self, x: Tensor, out: Tensor) -> None:
        """out *= x, which has the same shape and may be some columns of a wider tensor."""
        out.mul_(x)

    def soft_cap(self, out: Tensor, cap: float) -> None:
        """out = cap * tanh(out / cap)"""
        out.div_(cap).tanh_().mul_(cap)

    @abstractmethod
    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> list[int]:
        """Pick a token for each row, or -1 where the logits hold NaN, +inf or nothing finite."""

    def read_memory(self, memory: Tensor) -> None:
        """Read these bytes as fast as the device can."""
        memory.view(torch.int64).sum()

    def synchronize(self) -> None:  # noqa: B027 (most back ends have nothing to wait for)
        """Wait until all calls have done their work."""

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        """Return a faster way to repeat `forward`, which must act through this interface alone.

        An asynchronous back end may also run it once.
        """
        return forward
