"""The gated delta rule: a short convolution, the recurrence, and a gated norm.

A slot of state is the convolution's last inputs, [taps - 1, channels], and then [value_heads, value_dim,
key_dim]. Each number in it belongs to one program, so a sequence may save to the slot that it loaded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Batch, DeltaRule
from .gpu import block_for, ceil_div

CONVOLVE_ROWS = 16
CONVOLVE_CHANNELS = 128
STATE_PER_WARP = 1024  # 32 registers a thread
RECURRENCE_WARPS = 1  # so that a token's sums need no barrier
GATED_NORM_WARPS = 8


@triton.jit
def convolve_kernel(
    projected: tl.tensor,
    conv: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    load_slots: tl.tensor,
    save_slots: tl.tensor,
    mixed: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT: tl.constexpr,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    tl.static_assert(TAPS <= TILE_ROWS, "only the first tile may read the slot, since any tile may write it")
    sequence = tl.program_id(0)
    channels = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    start, stop = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    slot = tl.load(load_slots + sequence).to(tl.int64)
    for first in range(start, stop, TILE_ROWS):
        rows = (first + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
        inside = (rows < stop) & (channels < CHANNELS)
        saves = tl.load(save_slots + rows, rows < stop, -1).to(tl.int64)
        total = tl.zeros((TILE_ROWS, TILE_CHANNELS), tl.float32)
        windows: tl.tuple = ()
        for tap in tl.static_range(TAPS):
            sources = rows - (TAPS - 1 - tap)
            new = tl.load(projected + sources * WIDTH + channels, inside & (sources >= start), 0.0)
            history = states + slot * SLOT + (rows - start + tap) * CHANNELS + channels
            window = new.to(tl.float32) + tl.load(history, inside & (sources < start) & (slot >= 0), 0.0)
            total += window * tl.load(conv + tap * CHANNELS + channels, channels < CHANNELS)
            windows += (window,)
        tl.store(mixed + rows * CHANNELS + channels, total * tl.sigmoid(total), inside)
        tl.debug_barrier()  # every thread has read the slot before any writes it
        for tap in tl.static_range(1, TAPS):
            tl.store(
                states + saves * SLOT + (tap - 1) * CHANNELS + channels, windows[tap], inside & (saves >= 0)
            )


@triton.jit
def unit_vector(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    EPS: tl.constexpr = 1e-6
    x = tl.load(at, inside, 0.0)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + EPS)


@triton.jit
def recurrence_kernel(
    projected: tl.tensor,
    mixed: tl.tensor,
    decay_rates: tl.tensor,
    step_bias: tl.tensor,
    states: tl.tensor,
    starts: tl.tensor,
    load_slots: tl.tensor,
    save_slots: tl.tensor,
    recalled: tl.tensor,
    WIDTH: tl.constexpr,
    SLOT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    TILED: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    TILE_VALUES: tl.constexpr,
) -> None:
    """One warp keeps a few rows of a head's state in registers while it walks a sequence's tokens."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    STAGES: tl.constexpr = 3  # of the pipeline that fetches the coming tokens
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    dims = tl.arange(0, KEY_BLOCK)[None, :]
    values = tl.program_id(2) * TILE_VALUES + tl.arange(0, TILE_VALUES)[:, None]
    is_key = dims < KEY_DIM
    is_value = values < VALUE_DIM
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    key_offsets = key_head * KEY_DIM + dims
    value_offsets = head * VALUE_DIM + values
    in_slot = states + (SLOT - HEADS * VALUE_DIM * KEY_DIM) + value_offsets * KEY_DIM + dims

    slot = tl.load(load_slots + sequence).to(tl.int64)
    state = tl.load(in_slot + slot * SLOT, is_key & is_value & (slot >= 0), 0.0)
    decay_rate = tl.load(decay_rates + head)
    head_bias = tl.load(step_bias + head)
    start, stop = tl.load(starts + sequence).to(tl.int64), tl.load(starts + sequence + 1).to(tl.int64)
    # The compiler fetches ahead only what is 32 bits wide, so the loop does it for these two.
    betas = projected + WIDTH - 2 * HEADS + head
    steps = projected + WIDTH - HEADS + head
    upcoming = tl.load(betas + start * WIDTH, start < stop), tl.load(steps + start * WIDTH, start < stop)
    for row in tl.range(start, stop, num_stages=STAGES):
        inputs = mixed + row * (2 * KEYS + HEADS * VALUE_DIM)
        query = unit_vector(inputs + key_offsets, is_key)
        key = unit_vector(inputs + KEYS + key_offsets, is_key)
        value = tl.load(inputs + 2 * KEYS + value_offsets, is_value, 0.0)
        beta_logit = upcoming[0].to(tl.float32)
        step = upcoming[1].to(tl.float32) + head_bias
        following = tl.minimum(row + 1, stop - 1) * WIDTH
        upcoming = tl.load(betas + following), tl.load(steps + following)
        save = tl.load(save_slots + row).to(tl.int64)

        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        decay = tl.exp(decay_rate * softplus)
        state *= decay
        error = value - tl.sum(state * key, 1, keep_dims=True)
        beta = tl.sigmoid(beta_logit)
        state += key * (error * beta)
        answer = tl.sum(state * query, 1, keep_dims=True) * KEY_DIM**-0.5
        tl.store(recalled + row * (HEADS * VALUE_DIM) + value_offsets, answer, is_value)
        tl.store(in_slot + save * SLOT, state, is_key & is_value & (save >= 0))


@triton.jit(do_not_specialize=["sequences"])
def gated_norm_kernel(
    recalled: tl.tensor,
    projected: tl.tensor,
    weight: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    sequences: int,
    eps: float,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    columns = heads * DIM + dims
    inside = (heads < HEADS) & (dims < DIM)
    live = inside & (row < tl.load(starts + sequences))  # rows of padding get zeros
    x = tl.load(recalled + row * (HEADS * DIM) + columns, live, 0.0)
    gate = tl.load(projected + row * WIDTH + CHANNELS + columns, live, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps) * tl.load(weight + dims, dims < DIM, 0.0)
    tl.store(out + row * (HEADS * DIM) + columns, x * gate * tl.sigmoid(gate), inside)


def recur(projected: Tensor, rule: DeltaRule, states: Tensor, batch: Batch, out: Tensor) -> None:
    rows, width = projected.shape
    taps, channels = rule.conv.shape
    sequences = len(batch.load_slots)
    slot_floats = states.shape[1]

    mixed = states.new_empty(rows, channels)
    convolve_kernel[sequences, ceil_div(channels, CONVOLVE_CHANNELS)](
        projected,
        rule.conv,
        states,
        batch.starts,
        batch.load_slots,
        batch.save_slots,
        mixed,
        WIDTH=width,
        SLOT=slot_floats,
        TAPS=taps,
        CHANNELS=channels,
        TILE_ROWS=CONVOLVE_ROWS,
        TILE_CHANNELS=CONVOLVE_CHANNELS,
    )

    recalled = torch.empty_like(out, dtype=torch.float32)
    key_block = block_for(rule.key_dim)
    value_block = block_for(rule.value_dim)
    tile_values = min(value_block, ceil_div(STATE_PER_WARP, key_block))
    recurrence_kernel[sequences, rule.value_heads, ceil_div(rule.value_dim, tile_values)](
        projected,
        mixed,
        rule.decay,
        rule.step_bias,
        states,
        batch.starts,
        batch.load_slots,
        batch.save_slots,
        recalled,
        WIDTH=width,
        SLOT=slot_floats,
        KEY_HEADS=rule.key_heads,
        HEADS=rule.value_heads,
        TILED=rule.tiled,
        KEY_DIM=rule.key_dim,
        VALUE_DIM=rule.value_dim,
        KEY_BLOCK=key_block,
        TILE_VALUES=tile_values,
        num_warps=RECURRENCE_WARPS,
    )

    gated_norm_kernel[(rows,)](
        recalled,
        projected,
        rule.norm.weight,
        batch.starts,
        out,
        sequences=sequences,
        eps=float(rule.norm.eps),
        WIDTH=width,
        CHANNELS=channels,
        HEADS=rule.value_heads,
        DIM=rule.value_dim,
        HEADS_BLOCK=block_for(rule.value_heads),
        DIM_BLOCK=value_block,
        num_warps=GATED_NORM_WARPS,
    )
