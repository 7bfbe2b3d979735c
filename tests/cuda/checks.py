"""Runs each kernel beside its reference. The tests and benchmarks/gpu.py share these, so they need no pytest.

A check returns the largest relative error of any row, which a mistake in one row cannot hide in.
"""

from dataclasses import replace
from itertools import accumulate

import torch

from tests.support.attention import with_features, without_old_pages
from tests.support.blocks import random_blocks
from tokometer.engine.self_check import probe
from tokometer_kernels.blocks import BLOCK_FORMATS, block_size
from tokometer_kernels.interface import (
    PAGE_SIZE,
    Attention,
    Batch,
    ClampedGate,
    DeltaRule,
    Experts,
    LayerNorm,
    Norm,
    Sampling,
)
from tokometer_kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
PADDING = 2  # rows and sequences that belong to no one, as in the batch of a graph
FORMATS = (None, "int8", "int4")


def tolerance(kernels):
    """A few roundings to the activations' type."""
    return 3 * torch.finfo(kernels.dtype).eps


def worst_error(actual, expected):
    errors = (actual.cpu().float() - expected).norm(dim=1) / expected.norm(dim=1)
    return float(errors.nan_to_num(torch.inf).max())


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def moved(kernels, value):
    return probe.moved(value, kernels.device)


def random_rows(kernels, rows, width):
    """The same numbers for the kernels and for the reference."""
    x = torch.randn(rows, width).to(kernels.dtype)
    return x.to(kernels.device), x.float()


def unpack(kernels, matrix):
    out = torch.empty(matrix.outputs, matrix.inputs, dtype=kernels.dtype, device=kernels.device)
    kernels.embed(matrix, moved(kernels, int32(range(matrix.outputs))), out)
    return out.cpu().float()


def random_part(format, outputs, inputs):
    if format in BLOCK_FORMATS:
        return random_blocks(format, outputs, inputs)
    return torch.randn(outputs, inputs) / inputs**0.5


def random_matrix(kernels, outputs, inputs, format, bias=None, gate=None):
    """The reference gets floats as they were stored, and blocks as the gguf package decodes them.

    A format is one of FORMATS, a block type, or those of equal parts, such as "q4_k+f32".
    """
    if format not in FORMATS:
        formats = format.split("+")
        parts = [random_part(each, outputs // len(formats), inputs) for each in formats]
        return kernels.pack(parts, bias, gate), REFERENCE.pack(parts, bias, gate)
    matrix = kernels.pack(random_part("f32", outputs, inputs), bias, gate, quantize=format)
    return matrix, REFERENCE.pack(unpack(kernels, matrix), bias, gate)


def embedding(kernels):
    (weight, exact), tokens = random_rows(kernels, 45, 200), torch.randint(45, (19,), dtype=torch.int32)
    out = weight.new_empty(19, 200)
    kernels.embed(kernels.pack(weight), moved(kernels, tokens), out, 1.7)
    return worst_error(out, exact[tokens] * 1.7)


def odd_width(format):
    """Several steps of whole blocks. The last step is not full, if the blocks are small enough for that."""
    weights, _ = block_size(format)
    return weights + 256


def decoding(kernels, format):
    """Infinite unless every weight is the gguf package's, rounded once."""
    blocks = random_blocks(format, 19, odd_width(format))
    exact = torch.equal(unpack(kernels, kernels.pack(blocks)), blocks.float().to(kernels.dtype).float())
    return 0.0 if exact else torch.inf


def product(kernels, format, rows, outputs, inputs, add=False):
    matrix, exact_matrix = random_matrix(kernels, outputs, inputs, format)
    (x, exact_x), (out, expected) = random_rows(kernels, rows, inputs), random_rows(kernels, rows, outputs)
    kernels.linear(x, matrix, out if add else out.fill_(torch.nan), scale=0.7, add=add)
    REFERENCE.linear(exact_x, exact_matrix, expected, scale=0.7, add=add)
    return worst_error(out, expected)


def block_product(kernels, format):
    return product(kernels, format, 3, 70, odd_width(format))


def fused_product(kernels, format, gate, inputs=300):
    matrix, exact_matrix = random_matrix(kernels, 86, inputs, format, torch.randn(86), gate)
    (x, exact_x), expected = random_rows(kernels, 19, inputs), torch.randn(4, 43 if gate else 86)
    out, rows, norm = moved(kernels, expected.clone()), int32([18, 0, 7, 7]), Norm(torch.randn(inputs), 0.1)
    kernels.linear(x, matrix, out, rows=moved(kernels, rows), norm=moved(kernels, norm), scale=3, add=True)
    REFERENCE.linear(exact_x, exact_matrix, expected, rows=rows, norm=norm, scale=3, add=True)
    return worst_error(out, expected)


def normed_addition(kernels):
    (x, exact_x), (out, expected) = random_rows(kernels, 5, 37), random_rows(kernels, 5, 37)
    norm = Norm(torch.randn(37), 0.1)
    kernels.add_normed(x, moved(kernels, norm), out)
    REFERENCE.add_normed(exact_x, norm, expected)
    return worst_error(out, expected)


def activated_product(kernels, format, activation, biased):
    matrix, exact_matrix = random_matrix(kernels, 86, 288, format, torch.randn(86) if biased else None)
    (x, exact_x), (out, expected) = random_rows(kernels, 4, 288), random_rows(kernels, 4, 86)
    kernels.linear(x, matrix, out, scale=3, add=True, activation=activation)
    REFERENCE.linear(exact_x, exact_matrix, expected, scale=3, add=True, activation=activation)
    return worst_error(out, expected)


def layer_norm(kernels):
    x = (torch.randn(5, 37) + 3).to(kernels.dtype)
    norm, expected = LayerNorm(torch.randn(37), torch.randn(37), 0.1), torch.empty(5, 37)
    REFERENCE.layer_norm(x, norm, expected)
    x = moved(kernels, x)
    kernels.layer_norm(x, moved(kernels, norm), x)
    return worst_error(x, expected)


def pointwise(kernels):
    """Each operation in turn, on rows of more than one block. What is cleared may have held NaN."""
    (x, exact_x), (out, expected) = random_rows(kernels, 3, 1500), random_rows(kernels, 3, 1100)
    for backend, factors, rows in [(kernels, x, out), (REFERENCE, exact_x, expected)]:
        backend.rescale(rows, 1.7)
        backend.multiply(factors[:, 301:1401], rows)
        backend.soft_cap(rows, 2.5)
    kernels.clear(x.fill_(torch.nan))
    return torch.inf if x.any() else worst_error(out, expected)


def padded(batch, skip):
    def extend(tensor, value):
        return torch.cat((tensor, int32([value] * PADDING)))

    return replace(
        batch,
        starts=extend(batch.starts, int(batch.starts[-1])),
        lengths=extend(batch.lengths, 0),
        page_table=batch.page_table + skip,
        load_slots=extend(batch.load_slots, -1),
        save_slots=extend(batch.save_slots, -1),
    )


def run_padded(kernels, method, layer, memories, batch, widths, skip=0):
    """One step of `attend` or `recur`. Padding comes in as NaN and must go out as zeros."""
    rows = int(batch.starts[-1])
    (x, exact_x), expected = random_rows(kernels, rows + PADDING, widths[0]), torch.empty(rows, widths[1])
    x[rows:], out = torch.nan, x.new_full((rows + PADDING, widths[1]), torch.nan)
    getattr(kernels, method)(x, moved(kernels, layer), memories[0], moved(kernels, padded(batch, skip)), out)
    getattr(REFERENCE, method)(exact_x[:rows], layer, memories[1], batch, expected)
    return torch.inf if out[rows:].any() else worst_error(out[:rows], expected)


def span_horizons(counts, lengths, span):
    return int32(
        [
            min(position // span * span + span, length) - 1
            for count, length in zip(counts, lengths, strict=True)
            for position in range(length - count, length)
        ]
    )


def attention(
    kernels,
    steps,
    heads,
    kv_heads,
    head_dim,
    rotary_dim,
    window=None,
    gated=False,
    span=None,
    axes=None,
    skip=0,
    features=(),
):
    """Each step says how many tokens each sequence adds. The kernels' first `skip` pages go unused.

    Rows see to the end of their `span` of positions, and are rotated by random positions on `axes` axes.
    `features` are as `with_features` takes them. With "queries_only", a second layer reads the first's cache.
    Pages behind the window are exchanged for one of NaN.
    """
    sequences, pages = len(steps[0]), max(map(sum, zip(*steps, strict=True))) // PAGE_SIZE + 1
    angles = torch.rand(pages * PAGE_SIZE, rotary_dim // 2) * 6.28
    norms = [Norm(torch.randn(head_dim), 0.1) if gated else None for _ in range(2)]
    rope = torch.cat((angles.cos(), angles.sin()), dim=1)
    layer = Attention(heads, kv_heads, head_dim, rope, 0.9 * head_dim**-0.5, window, *norms, gated)
    if axes and axes > 1:
        layer = replace(layer, rope_axes=torch.randint(axes, (rotary_dim // 2,), dtype=torch.int32))
    layer = with_features(layer, set(features) - {"queries_only"})
    layers = [layer, replace(layer, queries_only=True)] if "queries_only" in features else [layer]
    table = torch.randperm(sequences * pages).int().view(sequences, pages)
    unwritten = table.numel()  # the last page
    # NaN is what a failed request may leave.
    caches = [kernels.new_cache(layer, skip + unwritten + 1), REFERENCE.new_cache(layer, unwritten + 1)]
    for cache in caches:
        cache[-unwritten - 1 :] = torch.nan
    lengths, errors, unused = int32([0] * sequences), [], int32([])
    for counts in steps:
        if window:
            table = without_old_pages(table, lengths, window, unwritten)
        lengths = lengths + int32(counts)
        batch = Batch(unused, int32([0, *accumulate(counts)]), lengths, table, unused, unused, unused)
        if span:
            batch = replace(batch, horizons=span_horizons(counts, lengths.tolist(), span))
        if axes:
            batch = replace(batch, positions=torch.randint(len(rope), (sum(counts), axes), dtype=torch.int32))
        for each in layers:
            widths = sum(each.qkv_heads) * head_dim, heads * head_dim
            errors.append(run_padded(kernels, "attend", each, caches, batch, widths, skip))
    return max(errors)


# For each sequence of each step: the slot to load, and the slot to save after each row.
DELTA_STEPS = [
    [(-1, [-1] * 16 + [3, -1, 0]), (-1, [1])],  # a checkpoint on the way
    [(0, [0]), (1, [1, 4, 5]), (3, [-1, 2])],  # in place; drafts; from the checkpoint
    [(4, [4]), (0, [1, 0]), (2, [2])],
]


def delta_rule(kernels, key_heads, value_heads, key_dim, value_dim, taps, tiled=False):
    conv = torch.randn(taps, 2 * key_heads * key_dim + value_heads * value_dim)
    rates = -torch.rand(value_heads) / 4, torch.randn(value_heads)
    rule = DeltaRule(
        key_heads, value_heads, key_dim, value_dim, conv, *rates, Norm(torch.randn(value_dim), 1e-3), tiled
    )
    states = [each.new_states(rule, 6).fill_(torch.nan) for each in (kernels, REFERENCE)]
    widths, errors = (conv.shape[1] + value_heads * (value_dim + 2), value_heads * value_dim), []
    for step in DELTA_STEPS:
        loads, saves = zip(*step, strict=True)
        starts, all_saves = int32([0, *accumulate(map(len, saves))]), [slot for row in saves for slot in row]
        batch = Batch(int32([]), starts, *[int32([])] * 3, int32(loads), int32(all_saves))
        errors.append(run_padded(kernels, "recur", rule, states, batch, widths))
    return max(errors)


def random_experts(kernels, format, inners, width, *options, biased=()):
    """The experts whose numbers are in `biased` have biases."""

    def matrix(expert, outputs, inputs, gate=None):
        bias = torch.randn(outputs) if expert in biased else None
        return random_matrix(kernels, outputs, inputs, format, bias, gate)

    gate_ups = [matrix(expert, 2 * inner, width, "silu") for expert, inner in enumerate(inners)]
    downs = [matrix(expert, width, inner) for expert, inner in enumerate(inners)]
    ours, exact = (
        Experts(*matrices, *options, int32([0]))
        for matrices in zip(zip(*gate_ups, strict=True), zip(*downs, strict=True), strict=True)
    )
    return moved(kernels, ours), exact


def mixture(kernels, format, rows, renormalise, shared, routed=5, inner=21, width=140, shared_inner=50):
    inners = [inner] * routed + [shared_inner] * shared
    ours, exact = random_experts(kernels, format, inners, width, 3, renormalise, shared)
    return mixing_error(kernels, ours, exact, rows)


def clamped_mixture(kernels, format, rows, shared, routed=5, inner=32, width=160):
    """All but one of the experts have biases, and each has a scale."""
    inners = [inner] * (routed + shared)
    pair = random_experts(kernels, format, inners, width, 3, True, shared, biased=range(1, len(inners)))
    scales, clamp = torch.rand(routed) + 0.5, ClampedGate(limit=0.8, alpha=1.702)
    ours, exact = (replace(each, scales=scales, clamp=clamp) for each in pair)
    return mixing_error(kernels, moved(kernels, ours), exact, rows)


def mixing_error(kernels, ours, exact, rows):
    width = exact.downs[0].outputs
    (x, exact_x), norm = random_rows(kernels, rows, width), Norm(torch.randn(width), 1e-3)
    logits = (torch.rand(rows, len(exact.downs)).argsort() - 2) / 2  # exact in 16 bits, with no ties
    out, expected = torch.zeros_like(x), torch.zeros_like(exact_x)
    kernels.mix(x, logits.to(x), ours, out, moved(kernels, norm), 0.7)
    REFERENCE.mix(exact_x, logits, exact, expected, norm, 0.7)
    return worst_error(out, expected) if int(ours.read_count) == int(exact.read_count) else torch.inf


FILTERS = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 5, 1, 0), (1.5, 0, 0.8, 0), (1, 0, 1, 0.1), (2, 20, 0.9, 0.3)]


def sampling(kernels, vocabulary, draws):
    """The share of tokens that differ. The logits are rounded as a GPU's are, so some of them tie."""
    settings = [Sampling(*each, draw) for each in [*FILTERS, (1, 2**40, 0, 0)] for draw in draws]
    logits = (torch.randn(len(settings), vocabulary) * 3).bfloat16().float()
    ours, expected = kernels.sample(moved(kernels, logits), settings), REFERENCE.sample(logits, settings)
    return sum(a != b for a, b in zip(ours, expected, strict=True)) / len(settings)


def check(function, *arguments, **options):
    name = "-".join(
        map(str, [function.__name__, *(each for each in arguments if not isinstance(each, list))])
    )
    return name, lambda kernels: function(kernels, *arguments, **options)


# Prefill from nothing, decode, prefill beside decodes, drafts. The longest context is split in decode.
STEPS = [(1, 17, 70), (1, 1, 1), (1, 1, 66), (3, 1, 5)]
SHARED_KEY_FEATURES = ["value_norm", "rope_spread", "keys_as_values", "queries_only"]
CHECKS = dict(
    [
        check(embedding),
        check(normed_addition),
        check(layer_norm),
        check(pointwise),
        *(
            check(product, each, *shape)
            for each in FORMATS
            for shape in [(1, 7, 3), (17, 95, 700), (259, 130, 256)]
        ),
        *(check(product, each, 3, 70, 640, True) for each in FORMATS),
        *(check(fused_product, each, gate) for each in FORMATS for gate in (None, "silu", "gelu_tanh")),
        check(activated_product, None, "gelu", False),
        check(activated_product, "int8", "gelu_tanh", True),
        check(activated_product, "int4", "gelu", True),
        check(attention, STEPS, 8, 2, 64, 64),
        check(attention, STEPS, 7, 1, 24, 0, 37),
        check(attention, STEPS, 3, 1, 160, 20, None, True),
        check(attention, [(45, 2), (1, 1)], 1, 1, 2, 2, 1, True),
        check(attention, [(40,), (1,)], 2, 1, 16, 16, skip=2**31 // 512),  # past what int32 can index
        check(attention, [(1,) * 131], 1, 1, 16, 16),
        check(attention, [(5, 150, 64)], 1, 1, 32, 0, None, False, 512),  # an encoder
        check(attention, [(9, 20)], 2, 2, 32, 0, None, False, 512, 1),  # few enough rows to be split
        check(attention, [(3, 90), (20, 1)], 4, 1, 16, 16, 11, False, 40, 1),
        check(attention, [(3, 90), (2, 1)], 4, 1, 24, 20, None, True, 70, 3),
        check(attention, [(2, 50), (1, 3)], 4, 2, 16, 16, 9, features=["sinks", "query_scales"]),
        check(attention, [(70,), (1,)], 2, 1, 16, 4, features=["sinks", "value_norm", "rope_spread"]),
        check(attention, [(36,), (1,)], 2, 1, 512, 128, None, True, features=SHARED_KEY_FEATURES),
        check(delta_rule, 2, 4, 16, 16, 4),
        check(delta_rule, 2, 6, 8, 8, 2, True),
        check(delta_rule, 1, 3, 70, 13, 2),
        check(delta_rule, 1, 1, 18, 5, 1),
        *(check(mixture, each, *case) for each in FORMATS for case in [(1, True, False), (26, False, True)]),
        check(mixture, "int8", 130, True, True),
        check(clamped_mixture, None, 3, True),
        check(sampling, 1, [0.5]),
        check(sampling, 37, [0.0, 0.2, 0.5, 0.9]),
        check(sampling, 9001, [0.3, 0.97]),
    ]
)

# Too slow for the interpreter: real models' shapes, which fill the tiles, the splits and the pipelines.
LONG_STEPS = [(1, 700, 2100), (1, 1, 1), (1, 300, 1), (12, 1, 5)]
FULL_SIZE_CHECKS = dict(
    [
        *(check(product, each, rows, 6144, 4096, True) for each in FORMATS for rows in (1, 100, 700)),
        check(attention, LONG_STEPS, 32, 8, 128, 128),
        check(attention, LONG_STEPS, 16, 2, 256, 64, 1024, True),
        check(attention, [(5, 512, 130, 256)], 12, 12, 32, 0, None, False, 512),
        check(attention, LONG_STEPS, 8, 4, 256, 256, 1024, False, 256, 3),
        check(attention, LONG_STEPS, 64, 8, 64, 64, 128, features=["sinks"]),
        check(attention, LONG_STEPS, 16, 2, 512, 128, features=SHARED_KEY_FEATURES),
        check(delta_rule, 16, 32, 128, 128, 4),
        *(
            check(mixture, each, rows, True, True, 16, 512, 2048)
            for each in (None, "int4")
            for rows in (3, 1500)
        ),
        check(sampling, 128256, [0.1, 0.5, 0.9]),
    ]
)

# These need the gguf package, or without_gguf.py in its place.
BLOCK_CHECKS = dict(
    [
        *(check(decoding, each) for each in BLOCK_FORMATS),
        *(check(block_product, each) for each in BLOCK_FORMATS),
        check(product, "q4_k+f32+q6_k", 17, 105, 768, True),
        check(product, "f32+q5_0+q8_0", 259, 135, 160),
        check(fused_product, "q4_k", "silu", 256),
        check(fused_product, "iq4_nl+q5_1", "gelu_tanh", 288),
        check(activated_product, "q8_0+f32", "gelu", True),
        check(mixture, "mxfp4", 1, True, False, inner=32, width=160),
        check(mixture, "q4_1+q8_0", 26, False, True, inner=32, width=160, shared_inner=64),
        check(mixture, "q5_k+iq4_xs", 2, True, False, routed=4, inner=256, width=256),
        check(clamped_mixture, "q8_0+mxfp4", 2, False),
    ]
)
FULL_SIZE_BLOCK_CHECKS = dict(
    [
        *(check(product, each, rows, 1024, 4096) for each in BLOCK_FORMATS for rows in (1, 700)),
        *(check(product, "q4_k+q6_k", rows, 6144, 4096, True) for rows in (1, 100, 700)),
        *(check(mixture, "q4_k+q6_k", rows, True, False, 16, 512, 2048) for rows in (3, 1500)),
        *(check(clamped_mixture, "mxfp4", rows, False, 8, 2880, 2880) for rows in (3, 700)),
    ]
)
