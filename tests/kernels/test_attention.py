from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from tokometer_kernels.cpu import CpuKernels
from tokometer_kernels.interface import PAGE_SIZE, Attention, Batch, Norm
from tokometer_kernels.reference import ReferenceKernels

POSITIONS = 1120
TABLE_WIDTH = POSITIONS // PAGE_SIZE
# How many tokens each of three sequences adds, step by step: chunks, decodes and a split context.
STEPS = [(1, 17, 530), (1, 1, 1), (15, 30, 571), (3, 1, 5), (1, 1, 1)]


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def make_attention(heads, kv_heads, head_dim, rotary_dim, window=None, normed=False):
    angles = torch.rand(POSITIONS, rotary_dim // 2) * 6.28
    norms = [Norm(torch.randn(head_dim), 1e-3) if normed else None for _ in range(2)]
    rope = torch.cat((angles.cos(), angles.sin()), dim=1)
    return Attention(heads, kv_heads, head_dim, rope, 1.3 * head_dim**-0.5, window, *norms, gated=normed)


def run_steps(kernels, attention):
    generator = torch.Generator().manual_seed(1)
    table = torch.randperm(3 * TABLE_WIDTH, generator=generator).int().view(3, -1)
    cache = kernels.new_cache(attention, table.numel()).fill_(torch.nan)  # what a failed request may leave
    cache = cache.float()  # so that the reference rounds nothing
    lengths, outputs = int32([0, 0, 0]), []
    for counts in STEPS:
        rows, lengths = sum(counts), lengths + int32(counts)
        batch = Batch(int32([0] * rows), int32([0, *accumulate(counts)]), lengths, table, *[int32([])] * 3)
        qkv = torch.randn(rows, sum(attention.qkv_heads) * attention.head_dim, generator=generator)
        outputs.append(torch.empty(rows, attention.heads * attention.head_dim))
        kernels.attend(qkv, attention, cache, batch, outputs[-1])
    return torch.cat(outputs)


def attend_in_steps(kernels, attention, qkv, sizes):
    """One sequence's outputs, when its rows come in steps of these sizes."""
    cache = kernels.new_cache(attention, TABLE_WIDTH).fill_(torch.nan).float()
    table = int32([range(TABLE_WIDTH)])
    out = torch.empty(len(qkv), attention.heads * attention.head_dim)
    for rows, results, length in zip(
        qkv.clone().split(sizes), out.split(sizes), accumulate(sizes), strict=True
    ):
        batch = Batch(int32([]), int32([0, len(rows)]), int32([length]), table, *[int32([])] * 3)
        kernels.attend(rows, attention, cache, batch, results)
    return out


def row_errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


SHAPES = [
    (6, 2, 64, 64),
    (1, 1, 2, 2),
    (7, 1, 24, 24, 37),
    (14, 1, 80, 20, 600, True),
    (2, 2, 256, 64, 1, True),
]
CACHE_FORMATS = ["16-bit", "int8"]


@pytest.mark.parametrize("shape", SHAPES)
def test_attention_matches_the_reference(kernels, shape):
    attention = make_attention(*shape)
    expected = run_steps(ReferenceKernels(), attention)
    torch.testing.assert_close(run_steps(kernels, attention), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_an_int8_cache_stays_close_to_the_reference(kernels, shape):
    attention = make_attention(*shape)
    expected = run_steps(ReferenceKernels(), attention)
    actual = run_steps(kernels, replace(attention, cache_format="int8"))
    assert (actual - expected).norm() / expected.norm() < 1.5e-2


def test_an_int8_cache_takes_nearly_half_the_bytes(kernels):
    attention = make_attention(6, 2, 64, 64)
    wide, narrow = (kernels.new_cache(replace(attention, cache_format=each), 3) for each in CACHE_FORMATS)
    heads = 3 * PAGE_SIZE * 2 * 2  # a key and a value for each token and KV head
    assert (wide.nbytes, narrow.nbytes) == (
        heads * (128 + kernels.cache_step_bytes),
        heads * (64 + kernels.cache_step_bytes),
    )


@pytest.mark.parametrize(("cache_format", "tolerance"), [("16-bit", 1e-3), ("int8", 2e-2)])
def test_a_large_dimension_in_keys_and_values_does_not_drown_the_others(kernels, cache_format, tolerance):
    attention = replace(make_attention(1, 1, 128, 0), cache_format=cache_format)
    qkv = torch.randn(300, 3, 128)
    qkv[:, 0, 5] = 0
    qkv[:, 1:, 5] += 15
    qkv = qkv.flatten(1)
    actual, expected = (
        attend_in_steps(each, attention, qkv, [300]) for each in (kernels, ReferenceKernels())
    )
    assert row_errors(actual[:, 6:], expected[:, 6:]).mean() < tolerance


@pytest.mark.parametrize("cache_format", CACHE_FORMATS)
@pytest.mark.parametrize("size", [0, 1e-12, 1, -1, 1e6])
@pytest.mark.parametrize("dimensions", [1, 2, 256, 512])
def test_heads_that_all_point_one_way_do_not_overflow(kernels, cache_format, size, dimensions):
    """Their products are the largest that any can have. The keys take turns at being the longer."""
    head_dim = max(256, dimensions)
    attention = replace(make_attention(1, 1, head_dim, 0), cache_format=cache_format)
    qkv = torch.zeros(600, 3, head_dim)
    qkv[:, :, :dimensions] = size
    qkv[::2, 1:] *= -0.5
    qkv = qkv.flatten(1)
    actual, expected = (
        attend_in_steps(each, attention, qkv, [600]) for each in (kernels, ReferenceKernels())
    )
    rounding = 256 * 0.5 / 65000  # a block's equal weights all round the same way
    torch.testing.assert_close(actual, expected, atol=rounding * abs(size), rtol=0)


@pytest.mark.parametrize("cache_format", CACHE_FORMATS)
@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("threads", [1, 64])
def test_a_token_does_not_depend_on_the_steps_or_the_threads(kernels, cache_format, window, threads):
    attention = replace(make_attention(6, 2, 24, 24, window), cache_format=cache_format)
    qkv = torch.randn(POSITIONS, 10 * 24)
    whole = attend_in_steps(kernels, attention, qkv, [POSITIONS])
    others = CpuKernels(threads, kernels.instruction_set)
    assert torch.equal(attend_in_steps(others, attention, qkv, [1, 254, 1, 1, 7, 500, 3, 351, 1, 1]), whole)


@pytest.mark.parametrize("cache_format", CACHE_FORMATS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(("head", "spoiled"), [(0, [270]), (1, range(270, 280)), (2, range(270, 280))])
def test_a_head_that_is_not_finite_spoils_the_tokens_that_see_it(kernels, cache_format, bad, head, spoiled):
    attention = replace(make_attention(1, 1, 16, 0, window=10), cache_format=cache_format)
    qkv = torch.randn(300, 3, 16)
    qkv[270, head, 3] = bad
    out = attend_in_steps(kernels, attention, qkv.flatten(1), [300])
    assert out.isnan().any(dim=1).nonzero().flatten().tolist() == list(spoiled)


@pytest.mark.parametrize(
    ("length", "page", "message"),
    [(1, 4, "page number"), (1, -1, "page number"), (17, 0, "length"), (0, 0, "length")],
)
def test_indices_outside_the_cache_are_refused(kernels, length, page, message):
    attention = make_attention(1, 1, 16, 16)
    batch = Batch(int32([0]), int32([0, 1]), int32([length]), int32([[page]]), *[int32([])] * 3)
    with pytest.raises(ValueError, match=message):
        kernels.attend(
            torch.randn(1, 48), attention, kernels.new_cache(attention, 4), batch, torch.empty(1, 16)
        )
