"""The kernel interface on an NVIDIA GPU."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..blocks import FLOAT_FORMATS, Weight, runs_of
from ..interface import (
    PAGE_SIZE,
    Activation,
    Attention,
    Batch,
    DeltaRule,
    Experts,
    Gate,
    Kernels,
    LayerNorm,
    Matrix,
    Norm,
    Quantization,
    Sampling,
    Table,
    check_activation,
)
from .attention import attend
from .block_layout import layout_of
from .delta import recur
from .experts import Bank, bank_of, mix
from .gpu import Gpu
from .graphs import Recorder
from .linear import multiply
from .matrices import assembled, export_part, floats_joined, pack_part, parts_of, restore_part
from .pointwise import pointwise
from .rowwise import layer_norm, normalise
from .sampling import sample
from .weights import embed


class CudaKernels(Kernels):
    """Queues each operation on one GPU, and returns before it has run.

    Activations, the KV cache and unquantised weights are all `dtype`. Sums are taken in f32.
    Tensors must be contiguous. Indices are not checked, since that would make the host wait.
    """

    asynchronous = True
    threads = 1

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        self.gpu = gpu
        self.device = gpu.device
        self.instruction_set = gpu.architecture
        self.dtype = dtype
        self.layout = f"cuda-{FLOAT_FORMATS[dtype]}"  # the scales' type
        self._banks = WeakKeyDictionary[Experts, tuple[Bank, Bank]]()
        self._recorder = Recorder() if gpu.device == "cuda" else None

    def pack(
        self,
        weight: Weight | Sequence[Weight],
        bias: Tensor | None = None,
        gate: Gate | None = None,
        quantize: Quantization | None = None,
    ) -> Matrix:
        runs = floats_joined(runs_of(weight, gated=gate is not None))
        return assembled([pack_part(run, quantize, self.dtype, self.device) for run in runs], bias, gate)

    def bits_per_weight(self, format: str) -> float:
        if format in FLOAT_FORMATS.values():
            return self.dtype.itemsize * 8
        layout = layout_of(format)
        return layout.bits_per_weight if layout else super().bits_per_weight(format)

    def tables(self, matrix: Matrix) -> list[Table]:
        parts = parts_of(matrix)
        rows = torch.arange(matrix.outputs).split([part.outputs for part in parts])
        return list(map(Table, parts, rows))

    def export(self, matrix: Matrix) -> Tensor:
        return export_part(matrix)

    def restore(
        self,
        data: Tensor,
        format: Quantization,
        outputs: int,
        inputs: int,
        bias: Tensor | None,
        gate: Gate | None,
    ) -> Matrix:
        return assembled([restore_part(data, format, outputs, inputs, self.device)], bias, gate)

    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        shape = pages, attention.kv_heads, 2, PAGE_SIZE, attention.head_dim
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def new_states(self, rule: DeltaRule, slots: int) -> Tensor:
        floats = rule.conv[1:].numel() + rule.value_heads * rule.value_dim * rule.key_dim
        return torch.empty(slots, floats, device=self.device)

    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, scale: float = 1.0) -> None:
        embed(table, tokens, out, scale)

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
        check_activation(matrix, activation)
        if not len(out):
            return
        if norm or rows is not None:
            normed = x.new_empty(len(out), matrix.inputs)
            normalise(x, norm, normed, rows)
            x = normed
        multiply(self.gpu, x, matrix, out, scale, add, activation)

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch, out: Tensor) -> None:
        attend(self.gpu, qkv, attention, cache, batch, out)

    def recur(self, projected: Tensor, rule: DeltaRule, states: Tensor, batch: Batch, out: Tensor) -> None:
        recur(projected, rule, states, batch, out)

    def mix(
        self, x: Tensor, logits: Tensor, experts: Experts, out: Tensor, norm: Norm, scale: float = 1.0
    ) -> None:
        if experts not in self._banks:
            routed = experts.routed
            self._banks[experts] = bank_of(experts.gate_ups[:routed]), bank_of(experts.downs[:routed])
        normed = torch.empty_like(x)
        normalise(x, norm, normed)
        mix(self.gpu, normed, logits, experts, self._banks[experts], out, scale)

    def add_normed(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        normalise(x, norm, out, add=True)

    def layer_norm(self, x: Tensor, norm: LayerNorm, out: Tensor) -> None:
        layer_norm(x, norm, out)

    def clear(self, out: Tensor) -> None:
        pointwise("clear", out)

    def rescale(self, out: Tensor, scale: float) -> None:
        pointwise("rescale", out, constant=scale)

    def multiply(self, x: Tensor, out: Tensor) -> None:
        pointwise("multiply", out, x)

    def soft_cap(self, out: Tensor, cap: float) -> None:
        pointwise("soft_cap", out, constant=cap)

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> list[int]:
        return sample(logits, settings).tolist()

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        return self._recorder.record(forward) if self._recorder else forward
