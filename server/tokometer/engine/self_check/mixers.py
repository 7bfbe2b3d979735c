"""Compares the operations that carry a sequence from step to step. Each returns its worst relative error.

A layer keeps its shape and its options, but gets random parameters. A trained layer's norms can make the
softmax so sharp that the rounding to 16 bits would pass for a fault.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from tokometer_kernels.interface import PAGE_SIZE, Attention, Batch, DeltaRule

from ..sequence import NO_SLOT, pages_for
from .probe import Probe, moved, relative_error

LONG_PROMPT = 150  # more than a tile of queries, and than gpt-oss's window
SHORT_PROMPT = 3
PADDING = 2  # rows and sequences that belong to no one, as in the batch of a graph

Mixer = Callable[..., None]  # `attend` or `recur`, bound to a layer and its cache


def steps_within(max_rows: int) -> list[tuple[int, int]]:
    """The rows that two sequences add in each step: a prefill, and then a token and a token with a draft."""
    return [(max(1, min(LONG_PROMPT, max_rows - SHORT_PROMPT)), SHORT_PROMPT), (1, 2)]


def int32(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def batch_of(step: tuple[int, int], lengths: Tensor, page_table: Tensor) -> Batch:
    """Each sequence keeps its state in the slot of its own number."""
    starts = int32(0, *accumulate(step))
    save_slots = torch.full((sum(step),), NO_SLOT, dtype=torch.int32)
    slots = torch.arange(len(step), dtype=torch.int32)
    save_slots[starts[1:] - 1] = slots
    return Batch(
        tokens=torch.zeros_like(save_slots),
        starts=starts,
        lengths=lengths,
        page_table=page_table,
        sample_rows=int32(),
        load_slots=torch.where(lengths > int32(*step), slots, NO_SLOT),
        save_slots=save_slots,
    )


def padded(batch: Batch) -> Batch:
    def extended(tensor: Tensor) -> Tensor:
        return torch.cat((tensor, torch.zeros_like(tensor[:1]).expand(PADDING, *tensor.shape[1:])))

    no_slots = int32(*[NO_SLOT] * PADDING)
    return replace(
        batch,
        tokens=extended(batch.tokens),
        starts=torch.cat((batch.starts, batch.starts[-1:].expand(PADDING))),
        lengths=extended(batch.lengths),
        page_table=extended(batch.page_table),
        load_slots=torch.cat((batch.load_slots, no_slots)),
        save_slots=torch.cat((batch.save_slots, no_slots)),
        horizons=None if batch.horizons is None else extended(batch.horizons),
        positions=None if batch.positions is None else extended(batch.positions),
    )


def step_error(probe: Probe, ours: Mixer, exact: Mixer, batch: Batch, inputs: int, outputs: int) -> float:
    """An asynchronous back end gets padding too."""
    rows = len(batch.tokens)
    own_batch = padded(batch) if probe.kernels.asynchronous else batch
    x = probe.random_rows(len(own_batch.tokens), inputs)
    out = probe.filled(len(own_batch.tokens), outputs, torch.nan)
    expected = torch.empty(rows, outputs)
    exact(x.exact[:rows], batch=batch, out=expected)
    ours(x.ours, batch=probe.to_device(own_batch), out=out)
    return relative_error(out[:rows], expected)


def random_attention(probe: Probe, like: Attention, positions: int) -> Attention:
    angles = 2 * torch.pi * probe.uniform(positions, like.rope.shape[1] // 2)
    return replace(
        like,
        rope=torch.cat((angles.cos(), angles.sin()), dim=1),
        rope_axes=moved(like.rope_axes, "cpu"),
        scale=like.head_dim**-0.5,
        query_norm=like.query_norm and probe.random_norm(like.query_norm),
        key_norm=like.key_norm and probe.random_norm(like.key_norm),
        value_norm=like.value_norm and probe.random_norm(like.value_norm),
        query_scales=None if like.query_scales is None else 0.5 + probe.uniform(positions),
        sinks=None if like.sinks is None else probe.normal(like.heads),
    )


def compare_attention(probe: Probe, like: Attention, sees_ahead: bool, axes: int) -> float:
    """With `sees_ahead`, a row sees all of its step. With `axes`, it has that many positions."""
    steps = steps_within(max(probe.row_counts))
    pages = pages_for(sum(max(step) for step in steps))
    positions = pages * PAGE_SIZE
    attention = random_attention(probe, like, positions)
    # A layer that reads another's cache needs that other one before it.
    layers = [replace(attention, queries_only=False), attention] if attention.queries_only else [attention]
    page_table = torch.randperm(2 * pages, generator=probe.generator).int().view(2, pages)
    cache = probe.kernels.new_cache(probe.to_device(attention), page_table.numel())
    exact_cache = probe.reference.new_cache(attention, page_table.numel())

    lengths = int32(0, 0)
    errors = []
    for step in steps:
        rows = sum(step)
        lengths = lengths + int32(*step)
        batch = batch_of(step, lengths, page_table)
        if sees_ahead:
            batch = replace(batch, horizons=(lengths - 1).repeat_interleave(int32(*step)))
        if axes:
            batch = replace(batch, positions=probe.integers(positions, rows, axes))
        for layer in layers:
            ours = partial(probe.kernels.attend, attention=probe.to_device(layer), cache=cache)
            exact = partial(probe.reference.attend, attention=layer, cache=exact_cache)
            inputs = sum(layer.qkv_heads) * layer.head_dim
            errors.append(step_error(probe, ours, exact, batch, inputs, layer.heads * layer.head_dim))
    return max(errors)


def compare_delta_rule(probe: Probe, like: DeltaRule) -> float:
    heads = like.value_heads
    rule = replace(
        like,
        conv=probe.normal(*like.conv.shape),
        decay=-probe.uniform(heads) / 4,
        step_bias=probe.normal(heads),
        norm=probe.random_norm(like.norm),
    )
    on_device = probe.to_device(rule)
    ours = partial(probe.kernels.recur, rule=on_device, states=probe.kernels.new_states(on_device, slots=2))
    exact = partial(probe.reference.recur, rule=rule, states=probe.reference.new_states(rule, slots=2))
    outputs = heads * rule.value_dim
    inputs = rule.conv.shape[1] + outputs + 2 * heads

    lengths = int32(0, 0)
    errors = []
    for step in steps_within(max(probe.row_counts)):
        lengths = lengths + int32(*step)
        batch = batch_of(step, lengths, page_table=torch.zeros(2, 1, dtype=torch.int32))
        errors.append(step_error(probe, ours, exact, batch, inputs, outputs))
    return max(errors)
