"""Sinks, scaled queries, shared keys and values, wide heads, and pages given up behind a window."""

import re
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import pytest
import torch

from tests.kernels.test_attention import (
    CACHE_FORMATS,
    attend_in_steps,
    int32,
    make_attention,
    row_errors,
)
from tests.support.attention import with_features, without_old_pages
from tokometer_kernels.cpu import CpuKernels
from tokometer_kernels.interface import PAGE_SIZE, Batch, Norm
from tokometer_kernels.reference import ReferenceKernels

FEATURES = ["sinks", "query_scales", "value_norm", "rope_spread", "keys_as_values"]
SIZES = [1, 290, 1, 5, 1]  # the last steps split their context among threads
TOKENS = sum(SIZES)
PAGES = TOKENS // PAGE_SIZE + 1


def random_qkv(attention, rows=TOKENS):
    return torch.randn(rows, sum(attention.qkv_heads) * attention.head_dim)


def attend(kernels, attention, qkv, cache, length, table):
    """One step of one sequence, recorded and then replayed."""
    batch = Batch(int32([]), int32([0, len(qkv)]), int32([length]), table, *[int32([])] * 3)
    out = torch.empty(len(qkv), attention.heads * attention.head_dim)
    kernels.capture(lambda: kernels.attend(qkv.clone(), attention, cache, batch, out))()
    return out


@pytest.mark.parametrize(("cache_format", "tolerance"), [("16-bit", 2e-3), ("int8", 5e-2)])
@pytest.mark.parametrize(
    ("shape", "features"),
    [
        *(((4, 2, 24, 8), [feature]) for feature in FEATURES),
        ((4, 2, 24, 8, 37, True), FEATURES),
        ((2, 1, 512, 128, None, True), FEATURES),
    ],
)
def test_a_variant_matches_the_reference(kernels, shape, features, cache_format, tolerance):
    attention = with_features(replace(make_attention(*shape), cache_format=cache_format), features)
    qkv = random_qkv(attention)
    expected = attend_in_steps(ReferenceKernels(), attention, qkv, [TOKENS])
    actual = attend_in_steps(kernels, attention, qkv, SIZES)
    assert row_errors(actual, expected).max() < tolerance
    alone = CpuKernels(1, kernels.instruction_set)
    assert torch.equal(attend_in_steps(alone, attention, qkv, [TOKENS]), actual)


def test_a_sink_takes_its_share_of_the_softmax(kernels):
    """Every key scores 0 and has the value 1, so n of them give n / (n + exp(sink))."""
    sinks = torch.tensor([-torch.inf, -200, 0, 3, 200])
    attention = replace(make_attention(5, 1, 16, 0), sinks=sinks)
    qkv = torch.zeros(TOKENS, 7, 16)
    qkv[:, -1] = 1
    counts = torch.arange(1, TOKENS + 1)[:, None]
    for backend in (kernels, ReferenceKernels()):
        out = attend_in_steps(backend, attention, qkv.flatten(1), SIZES)
        torch.testing.assert_close(out[:, ::16], counts / (counts + sinks.exp()), atol=1e-30, rtol=2e-3)


@pytest.mark.parametrize("cache_format", CACHE_FORMATS)
def test_a_layer_of_queries_alone_reads_the_cache_and_leaves_it(kernels, cache_format):
    owner = replace(make_attention(4, 2, 24, 8, 37, True), cache_format=cache_format)
    qkv, table = random_qkv(owner), int32([range(PAGES)])
    queries, _, _, gates = qkv.split([24 * heads for heads in owner.qkv_heads], dim=1)
    for backend in (kernels, ReferenceKernels()):
        cache = backend.new_cache(owner, PAGES).zero_()
        expected = attend(backend, owner, qkv, cache, TOKENS, table)
        written = cache.clone()
        reader = replace(owner, queries_only=True)
        assert torch.equal(
            attend(backend, reader, torch.cat((queries, gates), 1), cache, TOKENS, table), expected
        )
        assert torch.equal(cache.view(torch.uint8), written.view(torch.uint8))


@pytest.mark.parametrize("cache_format", CACHE_FORMATS)
@pytest.mark.parametrize("window", [1, 17, 128])
def test_pages_behind_the_window_may_hold_anything(kernels, cache_format, window):
    attention = replace(make_attention(4, 2, 24, 24, window), cache_format=cache_format)
    sizes = [143, 1, 1, 110, 1, 1, 14, 1, 26]
    qkv = random_qkv(attention)

    def run(backend, stand_in):
        cache = backend.new_cache(attention, PAGES + 1)
        cache.view(torch.uint8).fill_(0xFF)  # NaN in every float format
        table, outputs = int32([range(PAGES)]), []
        for rows, length in zip(qkv.split(sizes), accumulate(sizes), strict=True):
            if stand_in is not None:
                table = without_old_pages(table, int32([length - len(rows)]), window, stand_in)
            outputs.append(attend(backend, attention, rows, cache, length, table))
        return torch.cat(outputs)

    for backend in (kernels, ReferenceKernels()):
        expected = run(backend, None)
        assert torch.equal(run(backend, PAGES), expected)  # never written
        assert torch.equal(run(backend, 0), expected)  # other tokens' keys and values


@pytest.mark.parametrize(
    ("head_dim", "fields", "message"),
    [
        (528, {}, "wider than 512"),
        (16, {"sinks": torch.ones(3)}, "needs a sink"),
        (16, {"query_scales": torch.ones(3)}, "needs a query scale"),
        (16, {"value_norm": Norm(torch.ones(3), 0.1)}, "wrong size"),
        (16, {"value_norm": Norm(torch.ones(16), 0.1), "key_norm": Norm(torch.ones(16), 0.2)}, "same eps"),
    ],
)
def test_a_layer_that_does_not_fit_is_refused(kernels, head_dim, fields, message):
    attention = replace(make_attention(2, 1, head_dim, 0), **fields)
    with pytest.raises(ValueError, match=message):
        attend_in_steps(kernels, attention, random_qkv(attention, 1), [1])


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="there are no huge pages"
)
@pytest.mark.parametrize(("window", "flag"), [(None, "hg"), (128, "nh")])
def test_only_a_cache_with_no_window_asks_for_huge_pages(kernels, window, flag):
    cache = kernels.new_cache(make_attention(2, 1, 16, 0, window), PAGES)
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    [flags] = [flags for start, end, flags in mappings if int(start, 16) <= cache.data_ptr() < int(end, 16)]
    assert flag in flags.split()
