from dataclasses import replace

import pytest
import torch

from tests.cuda.checks import (
    BLOCK_CHECKS,
    FULL_SIZE_BLOCK_CHECKS,
    REFERENCE,
    moved,
    random_experts,
    random_rows,
    tolerance,
    unpack,
    worst_error,
)
from tests.cuda.without_gguf import decoded
from tests.support.blocks import random_blocks
from tokometer_kernels.blocks import BLOCK_FORMATS, block_size, ggml_type
from tokometer_kernels.cuda import block_layout
from tokometer_kernels.cuda.backend import CudaKernels
from tokometer_kernels.interface import Norm

gguf = pytest.importorskip("gguf", reason="the gguf package, which defines the block types, is not installed")

RUNNABLE = BLOCK_CHECKS | FULL_SIZE_BLOCK_CHECKS if torch.cuda.is_available() else BLOCK_CHECKS


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_kernel_matches_the_gguf_package(kernels, name):
    assert RUNNABLE[name](kernels) < tolerance(kernels)


@pytest.mark.parametrize("name", ["decoding-q6_k", "decoding-q5_1", "block_product-q4_k"])
def test_fp16_is_as_much_closer_as_it_is_finer(kernels, name):
    finer = CudaKernels(kernels.gpu, torch.float16)
    assert BLOCK_CHECKS[name](finer) < tolerance(finer)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_blocks_stay_near_their_size_even_with_quantize(kernels, format):
    blocks = random_blocks(format, 5, 512)
    matrix = kernels.pack(blocks, quantize="int8")
    held = sum(tensor.untyped_storage().nbytes() for tensor in matrix.storage[:2])
    assert matrix.format == format
    assert held == matrix.nbytes == 5 * 512 * kernels.bits_per_weight(format) / 8
    assert held <= 1.1 * blocks.data.nbytes


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_sizes_and_weights_are_the_same_without_the_gguf_package(format):
    assert block_size(format) == gguf.GGML_QUANT_SIZES[ggml_type(format)]
    blocks = random_blocks(format, 64, 1024)
    assert torch.equal(decoded(blocks), blocks.float())


def test_every_exponent_of_mxfp4(kernels):
    """The last, 255, is a number to GGML. The largest overflow, here as there."""
    blocks = random_blocks("mxfp4", 32, 256)
    blocks.data.view(256, -1)[:, 0] = torch.arange(256)
    with pytest.warns(RuntimeWarning, match="overflow"):
        expected = blocks.float().to(kernels.dtype).float()
    assert torch.equal(unpack(kernels, kernels.pack(blocks)), expected)


def test_a_large_matrix_is_repacked_in_pieces(kernels, monkeypatch):
    monkeypatch.setattr(block_layout, "REPACK_WEIGHTS", 3 * 512)
    blocks = random_blocks("q5_k", 8, 512)
    assert torch.equal(unpack(kernels, kernels.pack(blocks)), blocks.float().to(kernels.dtype).float())


def test_quantize_applies_to_the_floats_among_blocks(kernels):
    blocks = random_blocks("q4_0", 9, 128)
    floats = torch.randn(7, 128) / 128**0.5
    matrix = kernels.pack([blocks, floats], quantize="int4")
    alone = kernels.pack(floats, quantize="int4")
    assert (matrix.format, matrix.outputs, matrix.nbytes) == ("q4_0", 16, blocks.data.nbytes + alone.nbytes)

    x, exact_x = random_rows(kernels, 2, 128)
    out = x.new_empty(2, 16)
    expected = torch.empty(2, 16)
    kernels.linear(x, matrix, out)
    REFERENCE.linear(exact_x, REFERENCE.pack([blocks, unpack(kernels, alone)]), expected)
    assert worst_error(out, expected) < tolerance(kernels)


def test_an_embedding_of_several_formats_is_refused(kernels):
    table = kernels.pack([random_blocks("q4_0", 2, 32), random_blocks("q8_0", 2, 32)])
    with pytest.raises(ValueError, match="must have one format"):
        unpack(kernels, table)


def test_routed_experts_of_several_formats_are_refused(kernels):
    """Q4_0 and IQ4_NL have the same sizes, so one would be read as the other without an error."""
    experts, _ = random_experts(kernels, "q4_0", [32] * 2, 32, 1, True, False)
    experts = replace(experts, downs=(experts.downs[0], kernels.pack(random_blocks("iq4_nl", 32, 32))))
    x, _ = random_rows(kernels, 1, 32)
    logits, _ = random_rows(kernels, 1, 2)
    with pytest.raises(ValueError, match="routed experts differ in format"):
        kernels.mix(x, logits, experts, x, moved(kernels, Norm(torch.ones(32), 1e-6)))
