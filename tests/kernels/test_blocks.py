"""GGML's block types, against the gguf package."""

import gguf
import pytest
import torch

from tests.kernels.test_linear import product, relative_error, unpack
from tests.support.blocks import random_blocks
from tokometer_kernels.blocks import BLOCK_FORMATS, Blocks, block_size
from tokometer_kernels.interface import Experts, Norm
from tokometer_kernels.reference import ReferenceKernels

TOLERANCE = 1.5e-2  # activations are rounded to 8 bits


def compare(kernels, parts, rows, bias=None, gate=None, **options):
    x = torch.randn(rows, parts[0].shape[1])
    reference = ReferenceKernels()
    whole = torch.cat([part.float() for part in parts])
    actual = product(kernels, x, kernels.pack(parts, bias, gate), **options)
    expected = product(reference, x, reference.pack(whole, bias, gate), **options)
    assert relative_error(actual, expected) < TOLERANCE * (2 if gate else 1)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_blocks_decode_exactly_as_the_gguf_package_does(kernels, format):
    blocks = random_blocks(format, 77, 768)
    expected = gguf.dequantize(blocks.data.numpy(), gguf.GGMLQuantizationType[format.upper()])
    assert torch.equal(unpack(kernels, kernels.pack(blocks)), torch.from_numpy(expected))


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_blocks_take_the_memory_that_they_take_in_a_file(kernels, format):
    blocks = random_blocks(format, 128, 512)
    matrix = kernels.pack(blocks, quantize="int4")
    assert (matrix.format, matrix.nbytes) == (format, blocks.data.nbytes)
    assert kernels.bits_per_weight(format) == 8 * blocks.data.nbytes / (128 * 512)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_products_match_the_reference_on_odd_shapes(kernels, format):
    size, _ = block_size(format)
    for outputs, count in [(33, 1), (95, 3), (1056, 2)]:
        blocks = random_blocks(format, outputs, count * size)
        for rows in [*range(1, 10), 25, 131]:
            compare(kernels, [blocks], rows)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_levels_and_activations_do_not_saturate(kernels, format, byte):
    blocks = random_blocks(format, 8, 256, fill=byte)
    x = torch.ones(4, 256) * torch.tensor([[1.0], [-1.0], [3.0], [-3.0]])
    for rows in (x[:2], x, x.repeat(4, 1)):  # few rows stream the blocks, and many unpack them
        expected = rows @ blocks.float().T
        torch.testing.assert_close(
            product(kernels, rows, kernels.pack(blocks)), expected, atol=1e-3, rtol=1e-3
        )


@pytest.mark.parametrize("format", BLOCK_FORMATS)
@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_activations_of_any_mix_of_signs_do_not_saturate(kernels, format, byte):
    """A 16-bit sum that overflowed would be off by far more than rounding can explain."""
    blocks = random_blocks(format, 8, 256, fill=byte)
    positive_shares = torch.linspace(0, 1, 200)[:, None]
    x = (1 - torch.rand(200, 256) ** 4) * torch.where(torch.rand(200, 256) < positive_shares, 1, -1)
    errors = product(kernels, x, kernels.pack(blocks)) - x @ blocks.float().T
    assert (errors.abs() <= 3e-2 * blocks.float().norm(dim=1)).all()


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_a_row_does_not_depend_on_the_rest_of_the_batch(kernels, format):
    matrix = kernels.pack(random_blocks(format, 70, 512))
    x = torch.randn(29, 512)
    x[5, 9] = torch.nan
    together = product(kernels, x, matrix)
    for count in range(1, 14):
        assert torch.equal(together[11 : 11 + count], product(kernels, x[11 : 11 + count], matrix))
    assert together.isnan().all(dim=1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize(
    ("formats", "sizes", "gate"),
    [
        (("q4_k", "q4_k", "q6_k"), (70, 21, 21), None),
        (("q5_0", "bf16", "q8_0", "f32"), (33, 5, 64, 3), None),
        (("q4_k", "q4_k"), (43, 43), "silu"),
        (("iq4_xs", "q5_k"), (43, 43), "silu"),
        (("f16", "mxfp4"), (130, 130), "gelu_tanh"),
    ],
)
def test_the_parts_of_a_matrix_may_differ_in_format(kernels, rows, formats, sizes, gate):
    dtypes = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
    parts = [
        (torch.randn(size, 256) / 16).to(dtypes[format])
        if format in dtypes
        else random_blocks(format, size, 256)
        for format, size in zip(formats, sizes, strict=True)
    ]
    norm = Norm(torch.randn(256), 1e-2)
    compare(kernels, parts, rows, torch.randn(sum(sizes)), gate, norm=norm, scale=0.7, add=not gate)


@pytest.mark.parametrize("rows", [1, 40])
def test_experts_may_differ_in_format(kernels, rows):
    gate_ups = [[random_blocks(format, 96, 256) for format in ("q4_k", up)] for up in ["q4_k"] * 4 + ["q6_k"]]
    downs = [random_blocks(format, 256, 96) for format in ["mxfp4"] * 4 + ["q8_0"]]
    x = torch.randn(rows, 256)
    logits = torch.randn(rows, 5)

    def run(backend):
        experts = Experts(
            gate_ups=tuple(backend.pack(parts, gate="silu") for parts in gate_ups),
            downs=tuple(map(backend.pack, downs)),
            active=2,
            renormalise=True,
            shared=True,
            read_count=torch.zeros(1, dtype=torch.int32),
        )
        out = torch.zeros_like(x)
        backend.mix(x, logits, experts, out, Norm(torch.ones(256), 1e-3))
        return out

    assert relative_error(run(kernels), run(ReferenceKernels())) < 2 * TOLERANCE


def test_parts_that_cannot_be_one_matrix_are_refused(kernels):
    q8 = random_blocks("q8_0", 8, 256)
    with pytest.raises(ValueError, match="same inputs"):
        kernels.pack([q8, random_blocks("q4_0", 8, 32)])
    with pytest.raises(ValueError, match="only between its halves"):
        kernels.pack([q8, random_blocks("q4_0", 4, 256)], gate="silu")
    gated = kernels.pack([q8, random_blocks("q4_0", 8, 256)], gate="silu")
    with pytest.raises(ValueError, match="cannot add"):
        product(kernels, torch.randn(1, 256), gated, add=True)
    with pytest.raises(ValueError, match="no kernels for iq2_xs"):
        kernels.pack(random_blocks("iq2_xs", 8, 256))


def test_rounding_to_q8_0_loses_half_a_step_at_most():
    weight = torch.randn(9, 96)
    weight[4] = 0
    steps = weight.view(9, 3, 32).abs().amax(-1, keepdim=True) / 127
    assert ((Blocks.rounded(weight).float() - weight).view(9, 3, 32).abs() <= 0.501 * steps).all()
