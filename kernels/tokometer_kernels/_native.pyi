from collections.abc import Callable, Sequence
from enum import Enum

from torch import Tensor

PANEL: int

def instruction_sets() -> list[str]: ...

class Format(Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    compact_bf16 = 3
    int8 = 4
    int4 = 5
    q8_0 = 6
    q4_0 = 7
    q4_1 = 8
    q5_0 = 9
    q5_1 = 10
    q2_k = 11
    q3_k = 12
    q4_k = 13
    q5_k = 14
    q6_k = 15
    iq4_nl = 16
    iq4_xs = 17
    mxfp4 = 18

class Gate(Enum):
    none = 0
    silu = 1
    gelu_tanh = 2

class Activation(Enum):
    none = 0
    gelu = 1
    gelu_tanh = 2

class Pointwise(Enum):
    clear = 0
    rescale = 1
    multiply = 2
    soft_cap = 3

class CacheFormat(Enum):
    int16 = 0
    int8 = 1

def page_bytes(format: CacheFormat, width: int, /) -> int: ...

class PackedMatrix:
    @property
    def nbytes(self) -> int: ...

class ExpertSet:
    def __init__(
        self,
        gate_ups: Sequence[Sequence[PackedMatrix]],
        downs: Sequence[PackedMatrix],
        gate_up_biases: Sequence[Tensor | None],
        down_biases: Sequence[Tensor | None],
        /,
    ) -> None: ...

class Program:
    def embed(self, table: PackedMatrix, tokens: Tensor, scale: float, out: Tensor) -> None: ...
    def linear(
        self,
        x: Tensor,
        rows: Tensor | None,
        norm: Tensor | None,
        eps: float,
        matrix: Sequence[PackedMatrix],
        bias: Tensor | None,
        gate: Gate,
        scale: float,
        add: bool,
        out: Tensor,
        activation: Activation = ...,
    ) -> None: ...
    def add_normed(self, x: Tensor, norm: Tensor, eps: float, out: Tensor) -> None: ...
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor) -> None: ...
    def pointwise(self, kind: Pointwise, x: Tensor | None, constant: float, out: Tensor) -> None: ...
    def experts(
        self,
        x: Tensor,
        norm: Tensor | None,
        eps: float,
        logits: Tensor,
        matrices: ExpertSet,
        active: int,
        renormalise: bool,
        shared: bool,
        gate: Gate,
        scale: float,
        out: Tensor,
        read_count: Tensor,
        scales: Tensor | None,
        clamp: tuple[float, float] | None,
    ) -> None: ...
    def delta(
        self,
        projected: Tensor,
        key_heads: int,
        key_dim: int,
        tiled: bool,
        conv: Tensor,
        decay: Tensor,
        step_bias: Tensor,
        norm: Tensor,
        eps: float,
        states: Tensor,
        starts: Tensor,
        load_slots: Tensor,
        save_slots: Tensor,
        out: Tensor,
    ) -> None: ...
    def attention(
        self,
        qkv: Tensor,
        gated: bool,
        heads: int,
        rope: Tensor,
        query_norm: Tensor | None,
        key_norm: Tensor | None,
        eps: float,
        scale: float,
        window: int,
        cache_format: CacheFormat,
        cache: Tensor,
        starts: Tensor,
        lengths: Tensor,
        page_table: Tensor,
        out: Tensor,
        horizons: Tensor | None = None,
        positions: Tensor | None = None,
        rope_axes: Tensor | None = None,
        rope_spread: bool = False,
        kv_parts: int = 2,
        value_norm: Tensor | None = None,
        query_scales: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None: ...

class Runtime:
    def __init__(self, isa: str, threads: int, /) -> None: ...
    def packed_bytes(self, format: Format, outputs: int, inputs: int, /) -> int: ...
    def matrix(self, storage: Tensor, format: Format, outputs: int, inputs: int, /) -> PackedMatrix: ...
    def pack(self, matrix: PackedMatrix, first_output: int, weights: Tensor, /) -> None: ...
    def pack_blocks(self, matrix: PackedMatrix, first_output: int, rows: Tensor, /) -> None: ...
    def run(self, program: Program, /) -> None: ...
    def census(self, work: Callable[[], object], /) -> tuple[list[int], list[list[float]]]: ...
    def sample(
        self, logits: Tensor, settings: Sequence[tuple[float, int, float, float, float]], /
    ) -> list[int]: ...
    def read_memory(self, memory: Tensor, /) -> None: ...
