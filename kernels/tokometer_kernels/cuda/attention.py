"""Attention over pages, for sequences of any lengths in one launch.

A tile's rows are a few tokens of one sequence times all the query heads of one KV head, so a key is read
once for its whole group. Prefill has many large tiles. Decode has a few small ones, and so splits each
context among several programs, whose results a second kernel merges.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Attention, Batch
from .gpu import Gpu, block_for, ceil_div
from .rope import PAGE, cache_offsets, rotate_and_cache
from .sequences import find_sequence

MOST_SPLITS = tl.constexpr(32)
LOG2_E = tl.constexpr(math.log2(math.e))  # the kernel's softmax is in base 2
PROGRAMS_PER_PROCESSOR = 4
# A batch decodes if it has no more rows than these allow. Rows beyond one a sequence are mostly drafts.
DECODE_ROWS_PER_SEQUENCE = 2
DECODE_SPARE_ROWS = 32
LEAST_DOT_SIZE = 16  # tl.dot takes no shorter sum
NARROW_HEAD_DIM = 64  # up to this, prefill uses fewer warps
WIDE_HEAD_DIM = 128  # above this, tiles must shrink to fit
VERY_WIDE_HEAD_DIM = 256  # and above this, again
DEEP_PIPELINE_SHARED_BYTES = 128 << 10  # with more shared memory than this, prefill fetches further ahead


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # of the pipeline: half fetch page numbers, and the rest fetch those pages' keys and values


def decode_tile(dim: int) -> Tile:
    if dim > VERY_WIDE_HEAD_DIM:
        return Tile(rows=16, keys=16, warps=4, stages=5)
    if dim > WIDE_HEAD_DIM:
        return Tile(rows=16, keys=32, warps=4, stages=5)
    return Tile(rows=16, keys=64, warps=4, stages=5)


def prefill_tile(gpu: Gpu, dim: int) -> Tile:
    stages = 5 if gpu.shared_bytes > DEEP_PIPELINE_SHARED_BYTES else 3
    if dim > VERY_WIDE_HEAD_DIM:
        return Tile(rows=32, keys=16, warps=8, stages=stages)
    if dim > WIDE_HEAD_DIM:
        return Tile(rows=64, keys=32, warps=8, stages=stages)  # with four warps, the sums spill
    if dim > NARROW_HEAD_DIM:
        return Tile(rows=128, keys=64, warps=8, stages=stages)
    return Tile(rows=128, keys=64, warps=4, stages=stages)


@triton.jit
def absorb(
    state: tl.tuple,
    query: tl.tensor,
    positions: tl.tensor,
    newest: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold the keys from `begin` to `end` into a running softmax. Unless MASKED, every row sees them all.

    A row sees up to its `newest` key, and its window counts back from its position.
    """
    largest, total, weighted = state
    dims = tl.arange(0, query.shape[1])[None, :]
    for first in range(begin, end, TILE_KEYS):
        keys = first + tl.arange(0, TILE_KEYS)
        # The last key stands in for those after it, whose slots may hold NaN.
        read = tl.minimum(keys, end - 1) if MASKED else keys
        offsets = cache_offsets(tl.load(pages + read // PAGE), read, tl.program_id(0), KV_HEADS, DIM)
        slots = cache + offsets[:, None] + dims
        scores = tl.dot(query, tl.trans(load_heads(slots, dims, DIM)))
        if MASKED:
            visible = (keys[None, :] <= newest[:, None]) & (keys < end)[None, :]
            if WINDOW is not None:
                visible &= positions[:, None] - keys[None, :] < WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        raised = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - raised[:, None])
        rescale = tl.exp2(largest - raised)  # the sums so far were relative to the old maximum
        values = load_heads(slots + PAGE * DIM, dims, DIM)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * rescale[:, None])
        total = total * rescale + tl.sum(weights, 1)
        largest = raised
    return largest, total, weighted


@triton.jit
def load_heads(at: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(at) if dims.shape[1] == DIM else tl.load(at, dims < DIM, 0.0)


@triton.jit
def newest_seen(horizons: tl.tensor, rows: tl.tensor, to_position: tl.tensor) -> tl.tensor:
    return rows + to_position if horizons is None else tl.load(horizons + rows)


@triton.jit(do_not_specialize=["sequences", "table_width"], do_not_specialize_on_alignment=["horizons"])
def attention_kernel(
    queries: tl.tensor,
    cache: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    page_table: tl.tensor,
    horizons: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    sequences: int,
    table_width: int,
    scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
) -> None:
    """The grid is (KV heads, tiles, splits). With `log_totals`, `out` is [rows, heads, splits, DIM]."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = TILE_ROWS // GROUP
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # late tokens see the most keys, so they start first
    sequence = find_sequence(starts, sequences, tile, TOKENS=TOKENS, SPARE=1)
    start, stop = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    to_position = tl.load(lengths + sequence) - stop
    first_row = start + (tile - start // TOKENS - sequence) * TOKENS
    if first_row >= stop:
        return
    last_row = tl.minimum(first_row + TOKENS, stop) - 1

    lanes = tl.arange(0, TILE_ROWS)
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    rows = tl.minimum(first_row + lanes // GROUP, last_row)
    heads = tl.program_id(0) * GROUP + lanes % GROUP
    row_heads = rows.to(tl.int64) * HEADS + heads
    positions = rows + to_position
    newest = newest_seen(horizons, rows, to_position)
    query = load_heads(queries + row_heads[:, None] * DIM + dims, dims, DIM)
    pages = page_table + sequence * table_width

    # A finite floor keeps NaN out of the rows that see none of a split's keys.
    largest = tl.full((TILE_ROWS,), -1e30, tl.float32)
    total = tl.zeros((TILE_ROWS,), tl.float32)
    if sinks is not None:  # the first split starts as if it had seen one key, whose value is zero
        has_sink = tl.program_id(2) == 0
        largest = tl.where(has_sink, tl.maximum(largest, tl.load(sinks + heads) * LOG2_E), largest)
        total = tl.where(has_sink, 1.0, total)
    state = largest, total, tl.zeros((TILE_ROWS, DIM_BLOCK), tl.float32)
    begin, end = 0, newest_seen(horizons, last_row, to_position) + 1
    if WINDOW is not None:
        begin = tl.maximum(first_row + to_position + 1 - WINDOW, 0)
    if log_totals is not None:
        span = tl.cdiv(end - begin, tl.num_programs(2) * TILE_KEYS) * TILE_KEYS
        begin += tl.program_id(2) * span
        end = tl.minimum(end, begin + span)
    elif WINDOW is None:
        begin = newest_seen(horizons, first_row, to_position) // TILE_KEYS * TILE_KEYS
        state = absorb(
            state,
            query,
            positions,
            newest,
            cache,
            pages,
            0,
            begin,
            scale,
            KV_HEADS,
            DIM,
            WINDOW,
            TILE_KEYS,
            False,
        )
    largest, total, weighted = absorb(
        state,
        query,
        positions,
        newest,
        cache,
        pages,
        begin,
        end,
        scale,
        KV_HEADS,
        DIM,
        WINDOW,
        TILE_KEYS,
        True,
    )

    attended = weighted * (1 / tl.where(total == 0, 1.0, total))[:, None]
    if gates is not None:
        at = gates + (rows.to(tl.int64) * GATES_STRIDE + heads * DIM)[:, None] + dims
        attended *= tl.sigmoid(load_heads(at, dims, DIM).to(tl.float32))
    live = first_row + lanes // GROUP <= last_row
    if log_totals is not None:
        row_heads = row_heads * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_totals + row_heads, largest + tl.log2(total), live)
    tl.store(out + row_heads[:, None] * DIM + dims, attended, live[:, None] & (dims < DIM))


@triton.jit(do_not_specialize=["sequences", "splits"])
def merge_kernel(
    parts: tl.tensor,
    log_totals: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    sequences: int,
    splits: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    row_head = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1)
    numbers = tl.arange(0, MOST_SPLITS)[:, None]
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    at = row_head * splits + numbers
    logs = tl.load(log_totals + at, numbers < splits, -float("inf"))
    attended = tl.load(parts + at * DIM + dims, (numbers < splits) & (dims < DIM), 0.0)
    is_padding = tl.program_id(0) >= tl.load(starts + sequences)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(attended * weights, 0, keep_dims=True) / tl.sum(weights)
    tl.store(out + row_head * DIM + dims, merged, (dims < DIM) & ~is_padding)


def attend(gpu: Gpu, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch, out: Tensor) -> None:
    queries = rotate_and_cache(qkv, attention, cache, batch, out)
    gates = qkv[:, -out.shape[1] :] if attention.gated else None
    attend_cached(gpu, queries, gates, attention, cache, batch, out)


def attend_cached(
    gpu: Gpu,
    queries: Tensor,
    gates: Tensor | None,
    attention: Attention,
    cache: Tensor,
    batch: Batch,
    out: Tensor,
) -> None:
    rows = len(queries)
    sequences = len(batch.lengths)
    heads, kv_heads, dim = attention.heads, attention.kv_heads, attention.head_dim
    group = heads // kv_heads
    dim_block = max(LEAST_DOT_SIZE, block_for(dim))

    if rows <= DECODE_ROWS_PER_SEQUENCE * sequences + DECODE_SPARE_ROWS:
        tile = decode_tile(dim)
        wanted_programs = PROGRAMS_PER_PROCESSOR * gpu.processors
        splits = min(MOST_SPLITS.value, ceil_div(wanted_programs, sequences * kv_heads))
        parts = out.new_empty(rows, heads, splits, dim, dtype=torch.float32)
        log_totals = parts.new_empty(rows, heads, splits)
    else:
        tile = prefill_tile(gpu, dim)
        splits = 1
        parts = out
        log_totals = None

    tile_rows = max(tile.rows, block_for(group))
    tile_tokens = tile_rows // group
    most_tiles = rows // tile_tokens + sequences  # each sequence may end in a tile that is not full
    attention_kernel[kv_heads, most_tiles, splits](
        queries,
        cache,
        batch.starts,
        batch.lengths,
        batch.page_table,
        batch.horizons,
        gates,
        attention.sinks,
        parts,
        log_totals,
        sequences=sequences,
        table_width=batch.page_table.stride(0),
        scale=attention.scale * LOG2_E.value,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        DIM_BLOCK=dim_block,
        WINDOW=attention.window,
        TILE_ROWS=tile_rows,
        TILE_KEYS=tile.keys,
        GATES_STRIDE=0 if gates is None else gates.stride(0),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if log_totals is not None:
        merge_kernel[rows, heads](
            parts,
            log_totals,
            batch.starts,
            out,
            sequences=sequences,
            splits=splits,
            HEADS=heads,
            DIM=dim,
            DIM_BLOCK=dim_block,
        )
