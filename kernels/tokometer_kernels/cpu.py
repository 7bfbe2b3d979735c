"""The compiled CPU kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from . import _native
from .blocks import FLOAT_FORMATS as FLOAT_FORMATS
from .blocks import Blocks, Weight, format_of, runs_of
from .interface import (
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
)
from .memory import Arena, map_bytes, round_up

PACK_ROWS = 1024  # widened to f32 at a time, which bounds the memory that loading needs
LAYOUT_VERSION = 2  # of int8 and int4, so that the bytes of an earlier one are never restored


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return _native.instruction_sets()


def packing_order(outputs: int, gated: bool) -> Tensor:
    """The source row of each packed output, in whole panels. Padding repeats the last row."""
    if not gated:
        return torch.arange(round_up(outputs, _native.PANEL)).clamp(max=outputs - 1)
    # A gated panel is half gates, and then the outputs that they gate.
    half = outputs // 2
    half_panel = _native.PANEL // 2
    gates = torch.arange(round_up(half, half_panel)).clamp(max=half - 1).view(-1, half_panel)
    return torch.cat((gates, gates + half), dim=1).flatten()


class Part(NamedTuple):
    """Rows of a matrix that have one format. A Matrix's storage is a list of these."""

    packed: _native.PackedMatrix
    memory: Tensor
    format: str
    outputs: int
    alternates: bool  # it holds both the gates and what they gate

    @property
    def order(self) -> Tensor:
        return packing_order(self.outputs, gated=self.alternates)


def assembled(parts: list[Part], inputs: int, bias: Tensor | None, gate: Gate | None) -> Matrix:
    sizes = [part.outputs for part in parts]
    if bias is not None:
        pieces = zip(parts, bias.float().split(sizes), strict=True)
        bias = torch.cat([piece[part.order] for part, piece in pieces])
    nbytes = sum(part.packed.nbytes for part in parts)
    return Matrix(parts, parts[0].format, sum(sizes), inputs, nbytes, bias, gate)


def parts_of(matrix: Matrix) -> list[Part]:
    return list(matrix.storage)


def packed_parts(matrix: Matrix) -> list[_native.PackedMatrix]:
    return [part.packed for part in parts_of(matrix)]


def packed_whole(matrix: Matrix) -> _native.PackedMatrix:
    packed, *others = packed_parts(matrix)
    if others:
        raise ValueError("an embedding, or an expert's down projection, must have one format")
    return packed


def expert_set_of(experts: Experts) -> _native.ExpertSet:
    return _native.ExpertSet(
        [packed_parts(matrix) for matrix in experts.gate_ups],
        [packed_whole(matrix) for matrix in experts.downs],
        [matrix.bias for matrix in experts.gate_ups],
        [matrix.bias for matrix in experts.downs],
    )


def weight_of(norm: Norm | None) -> Tensor | None:
    return norm.weight if norm else None


def cache_format_of(attention: Attention) -> _native.CacheFormat:
    return _native.CacheFormat.int8 if attention.cache_format == "int8" else _native.CacheFormat.int16


class Census(NamedTuple):
    """Each thread's share of some operations, before any thread helps another."""

    items: list[int]
    seconds: list[list[float]]  # for each parallel loop


class CpuKernels(Kernels):
    """Runs each operation on its own pool of threads, and returns when it is done. Activations are f32.

    A wrong shape or an index out of range raises ValueError. Inside `capture`, operations are only recorded.
    """

    cache_formats = ("16-bit", "int8")
    cache_step_bytes = torch.float32.itemsize

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        self.threads = threads
        self.instruction_set = instruction_set or instruction_sets()[0]
        self._runtime = _native.Runtime(self.instruction_set, threads)
        self.layout = f"{self.instruction_set}-{LAYOUT_VERSION}"
        self._arena = Arena()
        self._expert_sets = WeakKeyDictionary[Experts, _native.ExpertSet]()
        self._recording: _native.Program | None = None

    def pack(
        self,
        weight: Weight | Sequence[Weight],
        bias: Tensor | None = None,
        gate: Gate | None = None,
        quantize: Quantization | None = None,
    ) -> Matrix:
        runs = runs_of(weight, gated=gate is not None)
        alternates = gate is not None and len(runs) == 1
        parts = [self._pack_part(run, alternates, quantize) for run in runs]
        return assembled(parts, runs[0].shape[1], bias, gate)

    def bits_per_weight(self, format: str) -> float:
        inputs = 1024  # whole blocks of every format
        nbytes = self._runtime.packed_bytes(self._native_format(format), _native.PANEL, inputs)
        return 8 * nbytes / (_native.PANEL * inputs)

    def tables(self, matrix: Matrix) -> list[Table]:
        tables = []
        first = 0
        for part in parts_of(matrix):
            tables.append(Table(assembled([part], matrix.inputs, bias=None, gate=None), first + part.order))
            first += part.outputs
        return tables

    def export(self, matrix: Matrix) -> Tensor:
        [part] = parts_of(matrix)
        return part.memory

    def restore(
        self,
        data: Tensor,
        format: Quantization,
        outputs: int,
        inputs: int,
        bias: Tensor | None,
        gate: Gate | None,
    ) -> Matrix:
        part = self._new_part(format, outputs, inputs, alternates=gate is not None)
        if data.shape != part.memory.shape:
            raise ValueError("the data has the wrong size for this matrix")
        part.memory.copy_(data)
        return assembled([part], inputs, bias, gate)

    def _native_format(self, format: str) -> _native.Format:
        # Expanding takes a byte shuffle, which the portable build lacks.
        compact = format == "bf16" and self.instruction_set != "portable"
        return _native.Format["compact_bf16" if compact else format]

    def _new_part(self, format: str, outputs: int, inputs: int, alternates: bool) -> Part:
        packed_outputs = round_up(outputs, _native.PANEL) if alternates else outputs
        shape = (self._native_format(format), packed_outputs, inputs)
        memory = self._arena.take(self._runtime.packed_bytes(*shape))
        return Part(self._runtime.matrix(memory, *shape), memory, format, outputs, alternates)

    def _pack_part(self, weight: Weight, alternates: bool, quantize: Quantization | None) -> Part:
        outputs, inputs = weight.shape
        format = weight.format if isinstance(weight, Blocks) else quantize or format_of(weight)
        part = self._new_part(format, outputs, inputs, alternates)
        order = part.order if alternates else part.order[:outputs]
        for first in range(0, len(order), PACK_ROWS):
            rows = order[first : first + PACK_ROWS]
            if isinstance(weight, Blocks):
                self._runtime.pack_blocks(part.packed, first, weight.data.index_select(0, rows))
            else:
                self._runtime.pack(part.packed, first, weight.index_select(0, rows).float())
        return part

    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        width = round_up(attention.head_dim, PAGE_SIZE)
        page_bytes = _native.page_bytes(cache_format_of(attention), width)
        # A window uses so few pages that a huge one would be mostly waste.
        memory = map_bytes(pages * attention.kv_heads * page_bytes, huge_pages=not attention.window)
        return memory.view(torch.float32).view(
            pages, attention.kv_heads, page_bytes // torch.float32.itemsize
        )

    def new_states(self, rule: DeltaRule, slots: int) -> Tensor:
        head = rule.key_dim * round_up(rule.value_dim, PAGE_SIZE)
        floats = rule.conv[1:].numel() + rule.value_heads * head
        return map_bytes(slots * floats * torch.float32.itemsize).view(torch.float32).view(slots, floats)

    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, scale: float = 1.0) -> None:
        with self._program() as program:
            program.embed(packed_whole(table), tokens, scale, out)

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
        with self._program() as program:
            program.linear(
                x=x,
                rows=rows,
                norm=weight_of(norm),
                eps=norm.eps if norm else 0.0,
                matrix=packed_parts(matrix),
                bias=matrix.bias,
                gate=_native.Gate[matrix.gate or "none"],
                scale=scale,
                add=add,
                out=out,
                activation=_native.Activation[activation or "none"],
            )

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch, out: Tensor) -> None:
        _, key_heads, value_heads, _ = attention.qkv_heads
        with self._program() as program:
            program.attention(
                qkv=qkv,
                gated=attention.gated,
                heads=attention.heads,
                rope=attention.rope,
                query_norm=weight_of(attention.query_norm),
                key_norm=weight_of(attention.key_norm),
                eps=attention.norm_eps,
                scale=attention.scale,
                window=attention.window or len(attention.rope),
                cache_format=cache_format_of(attention),
                cache=cache,
                starts=batch.starts,
                lengths=batch.lengths,
                page_table=batch.page_table,
                out=out,
                horizons=batch.horizons,
                positions=batch.positions,
                rope_axes=attention.rope_axes,
                rope_spread=attention.rope_spread,
                kv_parts=(key_heads + value_heads) // attention.kv_heads,
                value_norm=weight_of(attention.value_norm),
                query_scales=attention.query_scales,
                sinks=attention.sinks,
            )

    def recur(self, projected: Tensor, rule: DeltaRule, states: Tensor, batch: Batch, out: Tensor) -> None:
        with self._program() as program:
            program.delta(
                projected=projected,
                key_heads=rule.key_heads,
                key_dim=rule.key_dim,
                tiled=rule.tiled,
                conv=rule.conv,
                decay=rule.decay,
                step_bias=rule.step_bias,
                norm=rule.norm.weight,
                eps=rule.norm.eps,
                states=states,
                starts=batch.starts,
                load_slots=batch.load_slots,
                save_slots=batch.save_slots,
                out=out,
            )

    def mix(
        self, x: Tensor, logits: Tensor, experts: Experts, out: Tensor, norm: Norm, scale: float = 1.0
    ) -> None:
        if experts not in self._expert_sets:
            self._expert_sets[experts] = expert_set_of(experts)
        clamp = experts.clamp
        with self._program() as program:
            program.experts(
                x=x,
                norm=norm.weight,
                eps=norm.eps,
                logits=logits,
                matrices=self._expert_sets[experts],
                active=experts.active,
                renormalise=experts.renormalise,
                shared=experts.shared,
                gate=_native.Gate[experts.gate_ups[0].gate or "none"],
                scale=scale,
                out=out,
                read_count=experts.read_count,
                scales=experts.scales,
                clamp=(clamp.limit, clamp.alpha) if clamp else None,
            )

    def add_normed(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        with self._program() as program:
            program.add_normed(x, norm.weight, norm.eps, out)

    def layer_norm(self, x: Tensor, norm: LayerNorm, out: Tensor) -> None:
        with self._program() as program:
            program.layer_norm(x, norm.weight, norm.bias, norm.eps, out)

    def clear(self, out: Tensor) -> None:
        with self._program() as program:
            program.pointwise(_native.Pointwise.clear, None, 0.0, out)

    def rescale(self, out: Tensor, scale: float) -> None:
        with self._program() as program:
            program.pointwise(_native.Pointwise.rescale, None, scale, out)

    def multiply(self, x: Tensor, out: Tensor) -> None:
        with self._program() as program:
            program.pointwise(_native.Pointwise.multiply, x, 0.0, out)

    def soft_cap(self, out: Tensor, cap: float) -> None:
        with self._program() as program:
            program.pointwise(_native.Pointwise.soft_cap, None, cap, out)

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> list[int]:
        return self._runtime.sample(logits, settings)

    def read_memory(self, memory: Tensor) -> None:
        self._runtime.read_memory(memory)

    def census(self, work: Callable[[], object]) -> Census:
        """Run `work` one share at a time, which shows the balance of more threads than there are cores."""
        return Census(*self._runtime.census(work))

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        program = _native.Program()
        self._recording = program
        try:
            forward()
        finally:
            self._recording = None
        return partial(self._runtime.run, program)

    @contextmanager
    def _program(self) -> Iterator[_native.Program]:
        """The program being recorded, or else one that runs at once."""
        program = self._recording or _native.Program()
        yield program
        if program is not self._recording:
            self._runtime.run(program)
