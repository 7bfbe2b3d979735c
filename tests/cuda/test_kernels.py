import pytest
import torch

from tests.cuda.checks import CHECKS, FULL_SIZE_CHECKS, moved, random_experts, tolerance, unpack
from tokometer_kernels.cuda.backend import CudaKernels
from tokometer_kernels.interface import Norm, Sampling

RUNNABLE = CHECKS | FULL_SIZE_CHECKS if torch.cuda.is_available() else CHECKS


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_kernel_matches_the_reference(kernels, name):
    assert RUNNABLE[name](kernels) < tolerance(kernels)


@pytest.mark.parametrize(
    "name",
    [
        "fused_product-int8-gelu_tanh",
        "attention-7-1-24-0-37",
        "delta_rule-1-1-18-5-1",
        "mixture-int4-1-True-False",
    ],
)
def test_fp16_is_as_much_closer_as_it_is_finer(kernels, name):
    finer = CudaKernels(kernels.gpu, torch.float16)
    assert CHECKS[name](finer) < tolerance(finer)


@pytest.mark.parametrize(("quantize", "bits", "error"), [("int8", 8.25, 0.007), ("int4", 4.25, 0.095)])
def test_quantised_weights_stay_close(kernels, quantize, bits, error):
    weight = torch.randn(64, 256) * 0.05
    weight[3] = 0
    matrix = kernels.pack(weight, quantize=quantize)
    stored = unpack(kernels, matrix)
    assert matrix.nbytes * 8 / weight.numel() == bits
    assert (stored - weight).norm() / weight.norm() < error
    assert not stored[3].any()


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_an_exported_matrix_is_restored(kernels, quantize):
    bias = torch.randn(22)
    matrix = kernels.pack(torch.randn(22, 300), bias, "silu", quantize)
    data = kernels.export(matrix)
    assert (data.device.type, data.dtype, data.shape) == ("cpu", torch.uint8, (matrix.nbytes,))
    restored = kernels.restore(data, quantize, 22, 300, bias, "silu")
    data.zero_()  # the matrix has a copy of its own
    assert torch.equal(unpack(kernels, restored), unpack(kernels, matrix))
    assert torch.equal(restored.bias, matrix.bias)
    assert (restored.format, restored.nbytes, restored.gate) == (quantize, matrix.nbytes, "silu")
    with pytest.raises(ValueError, match="wrong size"):
        kernels.restore(data[:-1], quantize, 22, 300, bias, "silu")


def test_scales_of_another_type_have_another_layout(kernels):
    assert len({kernels.layout, CudaKernels(kernels.gpu, torch.float16).layout, None}) == 3


def test_floats_of_several_types_make_one_matrix(kernels):
    parts = [torch.randn(3, 40), torch.randn(2, 40).half(), torch.randn(4, 40).bfloat16()]
    expected = torch.cat([part.to(kernels.dtype) for part in parts]).float()
    assert torch.equal(unpack(kernels, kernels.pack(parts)), expected)


def test_a_row_of_nan_spoils_only_itself_among_experts(kernels):
    experts, _ = random_experts(kernels, None, [4] * 5, 4, 2, True, False)
    logits, out = (torch.randn(3, width).to(kernels.device, kernels.dtype) for width in (5, 4))
    logits[1] = torch.nan
    kernels.mix(out, logits, experts, out, moved(kernels, Norm(torch.ones(4), 1e-6)))
    assert out.isnan().any(dim=1).tolist() == [False, True, False]


def test_a_known_distribution(kernels):
    logits = torch.tensor([[0.1, 0.5, 0.0, 0.3, 0.1]]).log().repeat(4, 1)
    rows = [Sampling(1, 0, 0.75, 0, draw) for draw in (0, 0.62, 0.63, 1 - 2**-53)]
    assert kernels.sample(moved(kernels, logits), rows) == [1, 1, 3, 3]


def test_the_first_of_equal_logits_wins(kernels):
    logits = torch.zeros(1, 20000)
    logits[0, [21, 32, 8192 + 3, 8192 + 21]] = 1
    assert kernels.sample(moved(kernels, logits), [Sampling(0, 0, 1, 0, 0)]) == [21]


@pytest.mark.parametrize("temperature", [0, 1e-42, 1e-30, 1])
def test_rows_with_no_distribution_are_flagged(kernels, temperature):
    logits = torch.full((5, 50), -torch.inf)
    logits[[0, 1, 2, 4], 7] = 1
    logits[0, 49], logits[1, 3], logits[4, 9] = torch.nan, torch.inf, torch.finfo().max
    settings = [Sampling(temperature, 3, 0.9, 0, 0.5)] * 5
    assert kernels.sample(moved(kernels, logits), settings) == [-1, -1, 7, -1, 9]
