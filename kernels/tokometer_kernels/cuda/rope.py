"""Normalises and rotates queries and keys, and writes keys and values to the cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import PAGE_SIZE, Attention, Batch
from .gpu import block_for
from .sequences import find_sequence

PAGE = tl.constexpr(PAGE_SIZE)
ROPE_WARPS = 8


@triton.jit
def cache_offsets(
    pages: tl.tensor, positions: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Where keys begin in a [pages, kv_heads, 2, PAGE, DIM] cache. Their values are PAGE * DIM further."""
    return pages.to(tl.int64) * (KV_HEADS * 2 * PAGE * DIM) + (kv_head * 2 * PAGE + positions % PAGE) * DIM


@triton.jit
def rotated(
    heads: tl.tensor,
    inside: tl.tensor,
    dims: tl.tensor,
    angles: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    APART: tl.constexpr,
) -> tl.tensor:
    """The heads that a column of pointers points to. Each dimension i < HALF turns with i + APART."""
    x = tl.load(heads + dims, inside, 0.0).to(tl.float32)
    if norm is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x *= shrink * tl.load(norm + dims, dims < DIM, 0.0)
    if HALF > 0:
        turning = dims < 2 * APART
        if APART > HALF:
            turning &= dims % APART < HALF
        partners = (dims + APART) % (2 * APART)
        partner = tl.load(heads + partners, inside & turning, 0.0).to(tl.float32)
        if norm is not None:
            partner *= shrink * tl.load(norm + partners)
        cos = tl.load(angles + dims % APART, turning, 1.0)
        sin = tl.load(angles + HALF + dims % APART, turning, 0.0)
        x = x * cos + partner * tl.where(dims < APART, -sin, sin)
    return x


@triton.jit(do_not_specialize=["sequences", "table_width"], do_not_specialize_on_alignment=["positions"])
def rope_kernel(
    qkv: tl.tensor,
    rope: tl.tensor,
    rope_axes: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    query_scales: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    page_table: tl.tensor,
    positions: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    sequences: int,
    table_width: int,
    eps: float,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    APART: tl.constexpr,
    AXES: tl.constexpr,
    CACHES: tl.constexpr,
    KEY_TO_VALUE: tl.constexpr,  # how far a value lies after its key in qkv
    HEADS_BLOCK: tl.constexpr,
    KV_HEADS_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    kv_heads = tl.arange(0, KV_HEADS_BLOCK)[:, None]
    is_query = (heads < HEADS) & (dims < DIM)
    is_key = (kv_heads < KV_HEADS) & (dims < DIM)
    query_offsets = (row * HEADS + heads) * DIM + dims

    sequence = find_sequence(starts, sequences, tl.program_id(0), TOKENS=1, SPARE=0)
    from_end = tl.load(starts + sequence + 1) - tl.program_id(0)
    position = tl.load(lengths + sequence) - from_end
    if from_end <= 0:  # rows of padding stay alike, so that they all choose the same experts
        tl.store(out + query_offsets, 0.0, is_query)
        return
    if positions is None or HALF == 0:
        angles = rope + position * (2 * HALF)
    else:  # each dimension may have a row of the table to itself
        axes = 0 if rope_axes is None else tl.load(rope_axes + dims % APART % HALF)
        angles = rope + tl.load(positions + row * AXES + axes) * (2 * HALF)

    query_heads = qkv + row * WIDTH + heads * DIM
    query = rotated(query_heads, is_query, dims, angles, query_norm, eps, DIM, HALF, APART)
    if query_scales is not None:
        query *= tl.load(query_scales + position)
    if CACHES:
        page = tl.load(page_table + sequence * table_width + position // PAGE)
        key_heads = qkv + row * WIDTH + (HEADS + kv_heads) * DIM
        key = rotated(key_heads, is_key, dims, angles, key_norm, eps, DIM, HALF, APART)
        value = rotated(key_heads + KEY_TO_VALUE, is_key, dims, angles, value_norm, eps, DIM, HALF=0, APART=0)
        slots = cache + cache_offsets(page, position, kv_heads, KV_HEADS, DIM) + dims
        tl.store(slots, key, is_key)
        tl.store(slots + PAGE * DIM, value, is_key)
    tl.store(queries + query_offsets, query, is_query)


def rotate_and_cache(qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch, out: Tensor) -> Tensor:
    """Returns the queries. Rows past the last sequence are padding, and get zeros in `out`."""
    queries = qkv.new_empty(out.shape)
    query_norm, key_norm, value_norm = attention.query_norm, attention.key_norm, attention.value_norm
    half = attention.rope.shape[1] // 2
    rope_kernel[(len(qkv),)](
        qkv,
        attention.rope,
        None if batch.positions is None else attention.rope_axes,
        query_norm.weight if query_norm else None,
        key_norm.weight if key_norm else None,
        value_norm.weight if value_norm else None,
        attention.query_scales,
        batch.starts,
        batch.lengths,
        batch.page_table,
        batch.positions,
        queries,
        cache,
        out,
        sequences=len(batch.lengths),
        table_width=batch.page_table.stride(0),
        eps=float(attention.norm_eps),
        WIDTH=qkv.shape[1],
        HEADS=attention.heads,
        KV_HEADS=attention.kv_heads,
        DIM=attention.head_dim,
        HALF=half,
        APART=attention.head_dim // 2 if attention.rope_spread else half,
        AXES=0 if batch.positions is None else batch.positions.shape[1],
        CACHES=not attention.queries_only,
        KEY_TO_VALUE=0 if attention.keys_as_values else attention.kv_heads * attention.head_dim,
        HEADS_BLOCK=block_for(attention.heads),
        KV_HEADS_BLOCK=block_for(attention.kv_heads),
        DIM_BLOCK=block_for(attention.head_dim),
        num_warps=ROPE_WARPS,
    )
    return queries
