"""Each kernel in plain PyTorch: the definition that the fast ones are tested against."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from .blocks import BLOCK_FORMATS, Blocks, Weight, runs_of
from .interface import (
    PAGE_SIZE,
    Activation,
    Attention,
    Batch,
    ClampedGate,
    DeltaRule,
    Experts,
    Gate,
    Kernels,
    Matrix,
    Norm,
    Quantization,
    Sampling,
    check_activation,
)

UNIT_VECTOR_EPS = 1e-6


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Apply RoPE to [tokens, heads, head_dim]."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = x[..., : angles.shape[-1]].chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin, x[..., angles.shape[-1] :]), -1)


def rotate_spread(x: Tensor, angles: Tensor) -> Tensor:
    """As `rotate`, but the pairs lie half a head apart. Those past the table's turn by no angle."""
    cos, sin = angles.chunk(2, dim=-1)
    still = (0, (x.shape[-1] - angles.shape[-1]) // 2)
    return rotate(x, torch.cat((functional.pad(cos, still, value=1), functional.pad(sin, still)), -1))


def angles_at(attention: Attention, positions: Tensor) -> Tensor:
    """The cosines and sines for [tokens, axes] positions, with each frequency at its own axis's position."""
    if attention.rope_axes is None:
        return attention.rope[positions[:, 0]]
    return attention.rope.gather(0, positions[:, attention.rope_axes.repeat(2)].long())


def weighted_values(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, attention: Attention
) -> Tensor:
    """Softmax attention of [heads, tokens, head_dim] queries over [kv_heads, keys, head_dim]."""
    mask = visible
    if attention.sinks is not None:  # one more key and value of zeros, whose score the mask supplies
        key = functional.pad(key, (0, 0, 0, 1))
        value = functional.pad(value, (0, 0, 0, 1))
        mask = functional.pad(torch.where(visible, 0, -torch.inf), (0, 1)).repeat(attention.heads, 1, 1)
        mask[..., -1] = attention.sinks[:, None]
    return functional.scaled_dot_product_attention(
        query, key, value, mask, scale=attention.scale, enable_gqa=True
    )


def clamped_gate(gates_and_ups: Tensor, clamp: ClampedGate) -> Tensor:
    gate, up = gates_and_ups.chunk(2, dim=-1)
    gate = gate.clamp(max=clamp.limit)
    return gate * (clamp.alpha * gate).sigmoid() * (up.clamp(-clamp.limit, clamp.limit) + 1)


def unit_vectors(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + UNIT_VECTOR_EPS).rsqrt()


def kept_weights(logits: Tensor, sampling: Sampling) -> Tensor:
    """The unnormalised distribution that a row is drawn from."""
    weights = ((logits - logits.max()).double() / sampling.temperature).exp()
    ranked = weights.sort(descending=True).values
    if sampling.top_k:
        ranked = ranked[ranked >= ranked[: sampling.top_k][-1]]
    if sampling.top_p < 1:
        short_of_top_p = ranked.cumsum(0) < sampling.top_p * ranked.sum()
        ranked = ranked[: int(short_of_top_p.sum()) + 1]
    return weights * (weights >= max(float(ranked[-1]), sampling.min_p))


class ReferenceKernels(Kernels):
    """Computes in f32 on the CPU, and needs nothing compiled. It widens blocks, and cannot quantise."""

    instruction_set = "reference"

    def __init__(self) -> None:
        self.threads = torch.get_num_threads()

    def pack(
        self,
        weight: Weight | Sequence[Weight],
        bias: Tensor | None = None,
        gate: Gate | None = None,
        quantize: Quantization | None = None,
    ) -> Matrix:
        if quantize:
            raise ValueError(f"{quantize} weights need the compiled kernels")
        runs = runs_of(weight, gated=gate is not None)
        values = torch.cat([run.float() if isinstance(run, Blocks) else run for run in runs])
        outputs, inputs = values.shape
        bias = None if bias is None else bias.float()
        return Matrix(values, "f32", outputs, inputs, values.nbytes, bias, gate)

    def bits_per_weight(self, format: str) -> float:
        return super().bits_per_weight("f32" if format in BLOCK_FORMATS else format)

    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        return torch.empty(pages, PAGE_SIZE, 2, attention.kv_heads, attention.head_dim, dtype=torch.float16)

    def new_states(self, rule: DeltaRule, slots: int) -> Tensor:
        return torch.empty(slots, rule.conv[1:].numel() + rule.value_heads * rule.key_dim * rule.value_dim)

    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, scale: float = 1.0) -> None:
        out.copy_(table.storage[tokens].float() * scale)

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
        if rows is not None:
            x = x[rows]
        y = functional.linear(rms_norm(x, norm), matrix.storage.float(), matrix.bias)
        if matrix.gate:
            gate, up = y.chunk(2, dim=-1)
            if matrix.gate == "silu":
                y = up * functional.silu(gate)
            else:
                y = up * functional.gelu(gate, approximate="tanh")
        if activation:
            y = functional.gelu(y, approximate="tanh" if activation == "gelu_tanh" else "none")
        out.copy_(out + y * scale if add else y * scale)

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch, out: Tensor) -> None:
        heads = qkv.unflatten(1, (-1, attention.head_dim))
        queries, keys, values, gates = heads.split(attention.qkv_heads, dim=1)
        values = rms_norm(keys if attention.keys_as_values else values, attention.value_norm)
        turn = rotate_spread if attention.rope_spread else rotate
        slots = cache.flatten(0, 1)
        largest = torch.finfo(cache.dtype).max
        starts = batch.starts.tolist()
        for index, length in enumerate(batch.lengths.tolist()):
            rows = slice(starts[index], starts[index + 1])
            cached = length - (rows.stop - rows.start)
            window = attention.window or length
            new = torch.arange(cached, length)  # the positions of its rows
            oldest = max(0, cached + 1 - window)
            seen = torch.arange(oldest, length)  # and of the tokens that any of them sees
            where = batch.page_table[index, seen // PAGE_SIZE] * PAGE_SIZE + seen % PAGE_SIZE
            if batch.positions is None:
                angles = attention.rope[new]
            else:
                angles = angles_at(attention, batch.positions[rows])
            query = turn(rms_norm(queries[rows], attention.query_norm), angles)
            if attention.query_scales is not None:
                query = query * attention.query_scales[new, None, None]
            if not attention.queries_only:
                key = turn(rms_norm(keys[rows], attention.key_norm), angles)
                pairs = torch.stack((key, values[rows]), dim=1)
                slots[where[new - oldest]] = pairs.clamp(-largest, largest).to(cache.dtype)
            key, value = slots[where].float().permute(1, 2, 0, 3)
            horizons = new if batch.horizons is None else batch.horizons[rows]
            visible = (seen <= horizons[:, None]) & (new[:, None] - seen < window)
            attended = weighted_values(query.transpose(0, 1), key, value, visible, attention)
            out[rows] = attended.transpose(0, 1).flatten(1)
        if attention.gated:
            out *= gates.flatten(1).sigmoid()

    def recur(self, projected: Tensor, rule: DeltaRule, states: Tensor, batch: Batch, out: Tensor) -> None:
        taps, channels = rule.conv.shape
        heads = rule.value_heads
        numbers = torch.arange(heads)
        key_heads = numbers % rule.key_heads if rule.tiled else numbers // (heads // rule.key_heads)
        key_width = rule.key_heads * rule.key_dim
        value_width = heads * rule.value_dim
        inputs, gates, beta_logits, steps = projected.split((channels, value_width, heads, heads), dim=1)
        decays = (rule.decay * functional.softplus(steps + rule.step_bias)).exp()
        spans = pairwise(batch.starts.tolist())
        for slot, (start, end) in zip(batch.load_slots.tolist(), spans, strict=True):
            loaded = states[slot].clone() if slot >= 0 else torch.zeros(states.shape[1])
            history = loaded[: (taps - 1) * channels].view(-1, channels)
            state = loaded[history.numel() :].view(heads, rule.key_dim, rule.value_dim)
            for row in range(start, end):
                window = torch.cat((history, inputs[row, None]))  # [taps, channels]
                history = window[1:]
                mixed = functional.silu((window * rule.conv).sum(0))
                query_and_key = mixed[: 2 * key_width].view(2, rule.key_heads, 1, rule.key_dim)
                query, key = unit_vectors(query_and_key[:, key_heads])  # [heads, 1, key_dim]
                value = mixed[2 * key_width :].view(heads, 1, rule.value_dim)

                beta = beta_logits[row, :, None, None].sigmoid()
                state = state * decays[row, :, None, None]
                correction = (value - key @ state) * beta
                state = state + key.mT @ correction
                recalled = query @ state / rule.key_dim**0.5
                out[row] = rms_norm(recalled, rule.norm).flatten() * functional.silu(gates[row])
                if batch.save_slots[row] >= 0:
                    states[int(batch.save_slots[row])] = torch.cat((history.flatten(), state.flatten()))

    def mix(
        self, x: Tensor, logits: Tensor, experts: Experts, out: Tensor, norm: Norm, scale: float = 1.0
    ) -> None:
        routed = experts.routed
        chances, chosen = logits[:, :routed].softmax(-1).topk(experts.active)
        if experts.renormalise:
            chances = chances / chances.sum(-1, keepdim=True)
        if experts.scales is not None:
            chances = chances * experts.scales[chosen]
        weights = torch.zeros_like(logits).scatter(1, chosen, chances)
        weights[:, routed:] = logits[:, routed:].sigmoid()
        experts.read_count.add_(len(chosen.unique()))
        normed = rms_norm(x, norm)
        for gate_up, down, weight in zip(experts.gate_ups, experts.downs, weights.T, strict=True):
            [rows] = weight.nonzero(as_tuple=True)
            inner = torch.empty(len(rows), down.inputs)
            result = torch.empty(len(rows), down.outputs)
            if experts.clamp:
                gates_and_ups = torch.empty(len(rows), gate_up.outputs)
                self.linear(normed, replace(gate_up, gate=None), gates_and_ups, rows=rows)
                inner = clamped_gate(gates_and_ups, experts.clamp)
            else:
                self.linear(normed, gate_up, inner, rows=rows)
            self.linear(inner, down, result, scale=scale)
            out[rows] += result * weight[rows, None]

    def add_normed(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        out += rms_norm(x, norm)

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> list[int]:
        return [self._sample_row(row, sampling) for row, sampling in zip(logits, settings, strict=True)]

    def _sample_row(self, logits: Tensor, sampling: Sampling) -> int:
        if not logits.max().isfinite():
            return -1
        if sampling.temperature == 0:
            return int(logits.argmax())
        running = kept_weights(logits, sampling).cumsum(0)
        return int(torch.searchsorted(running, sampling.draw * running[-1], right=True))
