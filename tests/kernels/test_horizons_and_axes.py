"""Attention that looks ahead of a row, and rotary positions that differ from a row's place."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from tests.kernels.test_attention import POSITIONS, TABLE_WIDTH, int32, make_attention
from tokometer_kernels.cpu import CpuKernels
from tokometer_kernels.interface import Batch
from tokometer_kernels.reference import ReferenceKernels, rotate

REFERENCE = ReferenceKernels()


def batch_of(counts, lengths=None, **fields):
    table = torch.arange(len(counts) * TABLE_WIDTH).flip(0).int().view(len(counts), -1)
    starts = int32([0, *accumulate(counts)])
    return Batch(int32([]), starts, int32(lengths or counts), table, *[int32([])] * 3, **fields)


def random_qkv(attention, rows):
    heads = (1 + attention.gated) * attention.heads + 2 * attention.kv_heads
    return torch.randn(rows, heads * attention.head_dim)


def attend(kernels, attention, qkv, *batches):
    """The rows of `qkv` go to the batches in turn."""
    cache = kernels.new_cache(attention, batches[0].page_table.numel()).fill_(torch.nan).float()
    out = torch.empty(len(qkv), attention.heads * attention.head_dim)
    sizes = [int(batch.starts[-1]) for batch in batches]
    for batch, rows, results in zip(batches, qkv.clone().split(sizes), out.split(sizes), strict=True):
        kernels.attend(rows, attention, cache, batch, results)
    return out


def by_definition(attention, qkv, visible, angles):
    """One sequence, with as many KV heads as heads."""
    query, key, value = qkv.view(len(qkv), 3, attention.heads, -1).unbind(1)
    scores = torch.einsum("qhd,khd->hqk", rotate(query, angles), rotate(key, angles)) * attention.scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value).flatten(
        1
    )


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def image_horizons(length, images):
    horizons = torch.arange(length, dtype=torch.int32)
    for first, end in images:
        horizons[first:end] = end - 1
    return horizons


@pytest.mark.parametrize("head_dim", [32, 64])
def test_each_packed_sequence_sees_all_of_itself(kernels, head_dim):
    attention, counts = make_attention(3, 3, head_dim, 0), [5, 1, 16, 257, 100, 512]
    qkv = random_qkv(attention, sum(counts))
    batch = batch_of(counts, horizons=(int32(counts) - 1).repeat_interleave(int32(counts)))
    everything = torch.tensor(True)
    parts = [by_definition(attention, rows, everything, rows[:, :0]) for rows in qkv.split(counts)]
    for each in (kernels, REFERENCE):
        assert_close(attend(each, attention, qkv, batch), torch.cat(parts))


@pytest.mark.parametrize("window", [None, 1, 40])
def test_a_window_counts_back_from_the_row_and_not_from_its_horizon(kernels, window):
    attention, horizons = make_attention(2, 2, 16, 16, window), image_horizons(330, [(3, 9), (50, 306)])
    qkv, places = random_qkv(attention, 330), torch.arange(330)
    visible = (places <= horizons[:, None]) & (places > places[:, None] - (window or POSITIONS))
    expected = by_definition(attention, qkv, visible, attention.rope[:330])
    for each in (kernels, REFERENCE):
        assert_close(attend(each, attention, qkv, batch_of([330], horizons=horizons)), expected)


@pytest.mark.parametrize("cache_format", ["16-bit", "int8"])
@pytest.mark.parametrize("window", [None, 100])
def test_an_image_does_not_depend_on_the_steps_or_the_threads(kernels, cache_format, window):
    attention = replace(make_attention(6, 2, 24, 24, window, normed=True), cache_format=cache_format)
    qkv, horizons = random_qkv(attention, 600), image_horizons(600, [(250, 260), (270, 526)])
    whole = attend(kernels, attention, qkv, batch_of([600], horizons=horizons))
    expected = attend(REFERENCE, attention, qkv, batch_of([600], horizons=horizons))
    assert (whole - expected).norm() / expected.norm() < (1.5e-2 if cache_format == "int8" else 1e-3)
    steps = [
        batch_of([250]),
        batch_of([10], [260], horizons=horizons[250:260]),
        batch_of([339], [599], horizons=horizons[260:599]),
        batch_of([1], [600]),
    ]
    assert torch.equal(attend(CpuKernels(64, kernels.instruction_set), attention, qkv, *steps), whole)


@pytest.mark.parametrize("axes", [[0, 1, 2] * 3 + [0], [2] * 4 + [1] * 6, None])
def test_each_frequency_turns_by_the_position_on_its_axis(kernels, axes):
    attention = replace(make_attention(2, 2, 24, 20), rope_axes=axes and int32(axes))
    qkv, positions = random_qkv(attention, 40), torch.randint(POSITIONS, (40, 3), dtype=torch.int32)
    columns = [attention.rope[positions[:, axis], i] for i, axis in enumerate(2 * (axes or [0] * 10))]
    expected = by_definition(attention, qkv, torch.ones(40, 40).tril().bool(), torch.stack(columns, dim=1))
    steps = batch_of([39], positions=positions[:39]), batch_of([1], [40], positions=positions[39:])
    for each in (kernels, REFERENCE):
        assert_close(attend(each, attention, qkv, *steps), expected)


def test_horizons_and_positions_that_are_the_rows_own_change_nothing(kernels):
    attention = replace(make_attention(4, 2, 16, 8, 20), rope_axes=int32([0, 1, 1, 0]))
    qkv, places = random_qkv(attention, 37), int32([*range(7), *range(30)])
    explicit = batch_of([7, 30], horizons=places, positions=places[:, None].repeat(1, 2))
    plain = attend(kernels, attention, qkv, batch_of([7, 30]))
    assert torch.equal(attend(kernels, attention, qkv, explicit), plain)


def test_a_captured_pass_reads_horizons_and_positions_anew(kernels):
    attention = make_attention(1, 1, 16, 16)
    batch = batch_of([3], horizons=int32([0, 1, 2]), positions=int32([[0], [1], [2]]))
    qkv, out, cache = random_qkv(attention, 3), torch.empty(3, 16), kernels.new_cache(attention, TABLE_WIDTH)
    replay = kernels.capture(lambda: kernels.attend(qkv, attention, cache, batch, out))
    batch.horizons.fill_(2)
    batch.positions.mul_(9)
    expected = attend(kernels, attention, qkv, batch)
    replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("fields", "axes", "message"),
    [
        ({"horizons": [0, 0, 2]}, [0, 0], "horizon is out of range"),
        ({"horizons": [0, 1, 3]}, [0, 0], "horizon is out of range"),
        ({"horizons": [2, 1, 2]}, [0, 0], "less than the one before"),
        ({"horizons": [2, 2]}, [0, 0], "needs a horizon"),
        ({"positions": [[0], [-1], [0]]}, [0, 0], "position is out of range"),
        ({"positions": [[0], [0], [POSITIONS]]}, [0, 0], "position is out of range"),
        ({"positions": [[0], [0]]}, [0, 0], "needs its positions"),
        ({"positions": [[0], [0], [0]]}, [0, 1], "axis is out of range"),
        ({"positions": [[0], [0], [0]]}, [0], "needs an axis"),
    ],
)
def test_bad_horizons_positions_and_axes_are_refused(kernels, fields, axes, message):
    attention = replace(make_attention(1, 1, 16, 4), rope_axes=int32(axes))
    batch = batch_of([3], **{name: int32(values) for name, values in fields.items()})
    with pytest.raises(ValueError, match=message):
        attend(kernels, attention, random_qkv(attention, 3), batch)
