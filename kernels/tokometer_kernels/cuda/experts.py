"""A mixture of experts, grouped on the device: the host never learns which ones were chosen.

A pair is a row and one of its choices, numbered row * active + choice.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Experts, Matrix
from .block_layout import layout_of
from .gpu import WARP_THREADS, Gpu, block_for, ceil_div
from .linear import multiply, multiply_tile, tile_for
from .matrices import parts_of
from .rowwise import finish
from .steps import STEP

ROUTE_WARPS = 1
COMBINE_BLOCK = 512


class Bank(NamedTuple):
    """Matrices of one shape and the same formats, left where they were packed."""

    first: Matrix
    offsets: Tensor  # [parts * experts, 2]: the elements from the first's values and scales to each one's
    biases: Tensor | None = None  # [experts, outputs]


class Routes(NamedTuple):
    counts: Tensor  # [experts]
    members: Tensor  # [experts, rows]: each one's pairs, in any order
    weights: Tensor  # [rows, active]


def stacked_biases(matrices: Sequence[Matrix]) -> Tensor | None:
    present = [matrix.bias for matrix in matrices if matrix.bias is not None]
    if not present:
        return None
    zeros = torch.zeros_like(present[0])
    return torch.stack([zeros if matrix.bias is None else matrix.bias for matrix in matrices])


def bank_of(matrices: Sequence[Matrix]) -> Bank:
    def offset(tensor: Tensor | None, first: Tensor) -> int:
        return 0 if tensor is None else (tensor.data_ptr() - first.data_ptr()) // first.itemsize

    if len({tuple((part.format, part.outputs) for part in parts_of(each)) for each in matrices}) > 1:
        raise ValueError("the CUDA kernels do not run a layer whose routed experts differ in format")
    offsets = []
    for same_parts in zip(*map(parts_of, matrices), strict=True):
        values, scales, _ = same_parts[0].storage
        offsets += [
            (offset(each.storage.values, values), offset(each.storage.scales, scales)) for each in same_parts
        ]
    return Bank(matrices[0], torch.tensor(offsets, device=values.device), stacked_biases(matrices))


@triton.jit
def route_kernel(
    logits: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    weights: tl.tensor,
    read_count: tl.tensor,
    scales: tl.tensor,
    LOGITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    RENORMALISE: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    experts = tl.arange(0, EXPERTS_BLOCK)
    scores = tl.load(logits + row * LOGITS + experts, experts < EXPERTS, -float("inf")).to(tl.float32)
    chances = tl.exp(scores - tl.max(scores))
    # A row of NaN must still choose distinct experts that exist. Its weights carry the NaN on.
    left = tl.where(experts < EXPERTS, tl.where(chances >= 0, chances, 0.0), -1.0)
    choices = tl.full((EXPERTS_BLOCK,), -1, tl.int32)
    for choice in range(ACTIVE):
        best = experts == tl.argmax(left, 0)
        choices = tl.where(best, choice, choices)
        left = tl.where(best, -1.0, left)
    chosen = choices >= 0
    pairs = row * ACTIVE + choices
    total = tl.sum(tl.where(chosen, chances, 0.0) if RENORMALISE else chances)
    if scales is not None:
        chances *= tl.load(scales + experts, chosen, 0.0)
    tl.store(weights + pairs, chances / total, chosen)
    places = tl.atomic_add(counts + experts, 1, chosen, sem="relaxed")
    tl.store(members + experts * tl.num_programs(0) + places, pairs, chosen)
    tl.atomic_add(read_count, tl.sum((chosen & (places == 0)).to(tl.int32)), sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def grouped_kernel(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    biases: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    rows: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    LAYOUT: tl.constexpr = None,
    OTHER_OUTPUTS: tl.constexpr = 0,  # of the matrix's other parts, which share the rows of the result
) -> None:
    """The experts' pairs are cut into tiles, one expert after another. Programs past the last tile leave."""
    tile = tl.program_id(1)
    experts = tl.arange(0, EXPERTS_BLOCK)
    tiles = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), TILE_ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    count = tl.load(counts + expert)
    places = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    pairs = tl.load(members + expert * rows + tl.minimum(places, count - 1))
    # Allocations are aligned. Told so, the compiler fetches 16 bytes at a time.
    values += tl.multiple_of(tl.load(offsets + 2 * expert), 16)
    if scales is not None:
        scales += tl.multiple_of(tl.load(offsets + 2 * expert + 1), 4)

    outputs = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    total = multiply_tile(
        x, pairs // PAIRS_PER_INPUT, values, scales, outputs, 0, STEPS, OUTPUTS, INPUTS, BITS, LAYOUT
    )
    if biases is not None:
        total += tl.load(biases + expert * (OUTPUTS + OTHER_OUTPUTS) + outputs, outputs < OUTPUTS)[:, None]
    at = out + pairs.to(tl.int64)[None, :] * (OUTPUTS + OTHER_OUTPUTS) + outputs[:, None]
    tl.store(at, total, (places < count)[None, :] & (outputs < OUTPUTS)[:, None])


@triton.jit
def combine_kernel(
    results: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    logits: tl.tensor,
    out: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    LOGITS: tl.constexpr,
    ACTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(ACTIVE):
        pair = row * ACTIVE + choice
        total += tl.load(weights + pair) * tl.load(results + pair * WIDTH + columns, inside).to(tl.float32)
    if shared is not None:
        weight = tl.sigmoid(tl.load(logits + row * LOGITS + LOGITS - 1).to(tl.float32))
        total += weight * tl.load(shared + row * WIDTH + columns, inside).to(tl.float32)
    at = out + row * WIDTH + columns
    tl.store(at, tl.load(at, inside).to(tl.float32) + scale * total, inside)


def route(logits: Tensor, experts: Experts) -> Routes:
    rows = len(logits)
    routed = experts.routed
    routes = Routes(
        counts=logits.new_zeros(routed, dtype=torch.int32),
        members=logits.new_empty(routed, rows, dtype=torch.int32),
        weights=logits.new_empty(rows, experts.active, dtype=torch.float32),
    )
    route_kernel[(rows,)](
        logits,
        routes.counts,
        routes.members,
        routes.weights,
        experts.read_count,
        experts.scales,
        LOGITS=logits.shape[1],
        EXPERTS=routed,
        ACTIVE=experts.active,
        RENORMALISE=experts.renormalise,
        EXPERTS_BLOCK=max(WARP_THREADS, block_for(routed)),
        num_warps=ROUTE_WARPS,
    )
    return routes


def grouped_product(gpu: Gpu, x: Tensor, bank: Bank, routes: Routes, pairs_per_input: int) -> Tensor:
    """[pairs, outputs]: each pair's row of x times its expert's matrix, plus its bias."""
    matrix = bank.first
    routed, rows = routes.members.shape
    pairs = routes.weights.numel()
    tile = tile_for(gpu, rows=ceil_div(pairs, routed))
    out = x.new_empty(pairs, matrix.outputs)
    most_tiles = min(pairs, routed + pairs // tile.rows)  # each expert may end in a tile that is not full
    parts = parts_of(matrix)
    first = 0
    for part, offsets in zip(parts, bank.offsets.split(routed), strict=True):
        columns = slice(first, first + part.outputs)
        first = columns.stop
        values, scales, bits = part.storage
        layout = layout_of(part.format)
        grouped_kernel[ceil_div(part.outputs, tile.outputs), most_tiles](
            x,
            values,
            scales,
            offsets,
            None if bank.biases is None else bank.biases[:, columns],
            routes.counts,
            routes.members,
            out[:, columns],
            rows=rows,
            OUTPUTS=part.outputs,
            INPUTS=matrix.inputs,
            BITS=bits,
            PAIRS_PER_INPUT=pairs_per_input,
            EXPERTS=routed,
            EXPERTS_BLOCK=block_for(routed),
            TILE_ROWS=tile.rows,
            TILE_OUTPUTS=tile.outputs,
            LAYOUT=layout,
            OTHER_OUTPUTS=matrix.outputs - part.outputs,
            num_warps=tile.warps,
            num_stages=tile.stages(gpu, bits, layout),
        )
    return out


def mix(
    gpu: Gpu, x: Tensor, logits: Tensor, experts: Experts, banks: tuple[Bank, Bank], out: Tensor, scale: float
) -> None:
    rows, width = x.shape
    gate_ups, downs = banks
    routes = route(logits, experts)

    inner = x.new_empty(rows * experts.active, downs.first.inputs)
    projected = grouped_product(gpu, x, gate_ups, routes, pairs_per_input=experts.active)
    finish(projected[:, None], replace(gate_ups.first, bias=None), inner, clamp=experts.clamp)
    del projected  # the next product may have its memory
    results = grouped_product(gpu, inner, downs, routes, pairs_per_input=1)

    shared = None
    if experts.shared:
        inner = x.new_empty(rows, experts.downs[-1].inputs)
        shared = x.new_empty(rows, width)
        multiply(gpu, x, experts.gate_ups[-1], inner, clamp=experts.clamp)
        multiply(gpu, inner, experts.downs[-1], shared)

    combine_kernel[rows, ceil_div(width, COMBINE_BLOCK)](
        results,
        routes.weights,
        shared,
        logits,
        out,
        scale=float(scale),
        WIDTH=width,
        LOGITS=logits.shape[1],
        ACTIVE=experts.active,
        BLOCK=COMBINE_BLOCK,
    )
