import pytest
import torch

from tokometer_kernels.cpu import CpuKernels
from tokometer_kernels.interface import Norm
from tokometer_kernels.reference import ReferenceKernels

# A format's dtype, quantisation, and the relative error that rounding its activations may cause.
FORMATS = {
    "f32": (torch.float32, None, 1e-5),
    "f16": (torch.float16, None, 1e-5),
    "bf16": (torch.bfloat16, None, 4e-3),
    "int8": (torch.float32, "int8", 1.5e-2),
    "int4": (torch.float32, "int4", 1.5e-2),
}


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def unpack(kernels, matrix):
    out = torch.empty(matrix.outputs, matrix.inputs)
    kernels.embed(matrix, torch.arange(matrix.outputs, dtype=torch.int32), out)
    return out


def product(kernels, x, matrix, **options):
    rows = len(options.get("rows", x))
    out = torch.full((rows, matrix.outputs // (2 if matrix.gate else 1)), 0.5)
    kernels.linear(x, matrix, out, **options)
    return out


def compare(kernels, name, shape, bias=None, gate=None, **options):
    (rows, outputs, inputs), (dtype, quantize, tolerance) = shape, FORMATS[name]
    weight, x = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(rows, inputs)
    reference, stored = ReferenceKernels(), unpack(kernels, kernels.pack(weight, quantize=quantize))
    actual = product(kernels, x, kernels.pack(weight, bias, gate, quantize), **options)
    expected = product(reference, x, reference.pack(stored, bias, gate), **options)
    assert relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("name", FORMATS)
def test_product_matches_the_reference_on_odd_shapes(kernels, name):
    for rows in [*range(1, 18), 25, 211]:
        for outputs, inputs in [(7, 3), (33, 65), (95, 200), (1056, 128), (40, 1100)]:
            compare(kernels, name, (rows, outputs, inputs))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("gate", [None, "silu", "gelu_tanh"])
def test_fused_operations_match_the_reference(kernels, name, gate):
    rows, norm = torch.tensor([18, 0, 7, 7], dtype=torch.int32), Norm(torch.randn(75), 1e-2)
    compare(kernels, name, (19, 86, 75), torch.randn(86), gate, rows=rows, norm=norm, scale=0.7, add=True)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_an_activation_matches_the_reference(kernels, name, activation):
    compare(kernels, name, (19, 86, 75), torch.randn(86), activation=activation, scale=0.7, add=True)
    compare(kernels, name, (3, 33, 1100), activation=activation)


@pytest.mark.parametrize(("activation", "approximate"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_an_activation_is_accurate_everywhere(kernels, activation, approximate):
    x = torch.cat((torch.linspace(-12, 12, 4001), torch.tensor([-1e10, -1e3, 1e3, 1e10, torch.nan])))[:, None]
    expected = torch.nn.functional.gelu(x.double(), approximate=approximate).float()
    for each in (kernels, ReferenceKernels()):
        actual = product(each, x, each.pack(torch.ones(1, 1)), activation=activation)
        torch.testing.assert_close(actual, expected, atol=2e-6, rtol=2e-7, equal_nan=True)


def test_an_activation_reaches_every_part_of_a_matrix(kernels):
    parts, bias, x = [torch.randn(35, 20), torch.randn(9, 20).half()], torch.randn(44), torch.randn(3, 20)
    expected = torch.nn.functional.gelu(x @ torch.cat(parts).T + bias)
    torch.testing.assert_close(product(kernels, x, kernels.pack(parts, bias), activation="gelu"), expected)


def test_a_gated_matrix_refuses_an_activation(kernels):
    for each in (kernels, ReferenceKernels()):
        with pytest.raises(ValueError, match="no other activation"):
            product(each, torch.randn(2, 5), each.pack(torch.randn(8, 5), gate="silu"), activation="gelu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_float_weights_are_stored_exactly(kernels, dtype):
    weight = (torch.randn(45, 70) * torch.logspace(-8, 3, 70)).to(dtype)
    assert torch.equal(unpack(kernels, kernels.pack(weight)), weight.float())


def test_bf16_weights_are_compacted_without_loss(kernels):
    weight = (torch.randn(256, 512) * 0.05).bfloat16()
    weight[7, 3:9] = torch.tensor([1e30, -1e-30, 0.0, -0.0, 1e-12, 77.0])  # exceptions, within one block
    matrix = kernels.pack(weight)
    assert torch.equal(unpack(kernels, matrix).view(torch.int32), weight.float().view(torch.int32))
    assert matrix.nbytes * 8 / weight.numel() == (16 if kernels.instruction_set == "portable" else 12.25)


@pytest.mark.parametrize(("quantize", "bits", "error"), [("int8", 8.25, 0.007), ("int4", 4.5, 0.08)])
def test_quantised_weights_stay_close(kernels, quantize, bits, error):
    weight = torch.randn(64, 256) * 0.05
    weight[3] = 0
    matrix = kernels.pack(weight, quantize=quantize)
    assert matrix.nbytes * 8 / weight.numel() == bits
    assert relative_error(unpack(kernels, matrix), weight) < error
    assert not unpack(kernels, matrix)[3].any()


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_does_not_depend_on_the_rest_of_the_batch(kernels, name):
    dtype, quantize, _ = FORMATS[name]
    matrix, x = kernels.pack(torch.randn(70, 130).to(dtype), quantize=quantize), torch.randn(29, 130)
    x[5, 9] = torch.nan
    together = product(kernels, x, matrix)
    for count in range(1, 14):
        assert torch.equal(together[11 : 11 + count], product(kernels, x[11 : 11 + count], matrix))
    assert together.isnan().all(dim=1).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("gate", [None, "silu"])
def test_a_product_does_not_depend_on_how_many_threads_share_its_inputs(kernels, name, gate):
    dtype, quantize, _ = FORMATS[name]
    matrix = kernels.pack(torch.randn(70, 1700).to(dtype), torch.randn(70), gate, quantize)
    one, many = (CpuKernels(threads, kernels.instruction_set) for threads in (1, 64))
    for rows in (1, 13, 200):
        x = torch.randn(rows, 1700)
        assert torch.equal(product(many, x, matrix, add=True), product(one, x, matrix, add=True))


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_sums_of_like_signs_do_not_saturate(kernels, quantize):
    """int8 rotates both sides, and so makes a whole group of like signs out of one weight."""
    signs = torch.tensor([[1.0], [-1.0]])
    weight = torch.cat((signs * torch.ones(64), signs * torch.eye(64)[0], 1 - 2.2 * torch.eye(64)[:1]))
    matrix = kernels.pack(weight, quantize=quantize)
    for x in (weight[:4], weight[:4].repeat(4, 1)):
        torch.testing.assert_close(
            product(kernels, x, matrix), x @ unpack(kernels, matrix).T, atol=1e-2, rtol=1e-3
        )


def test_a_captured_pass_reads_its_tensors_anew(kernels):
    weight, tokens, out = torch.randn(9, 5), torch.zeros(1, dtype=torch.int32), torch.empty(1, 5)
    table = kernels.pack(weight)
    replay = kernels.capture(lambda: kernels.embed(table, tokens, out, scale=2))
    for token in (4, 8):
        tokens[0] = token
        replay()
        assert torch.equal(out[0], weight[token] * 2)


def test_bad_indices_and_shapes_are_refused(kernels):
    matrix = kernels.pack(torch.randn(9, 5))
    for token in (-1, 9):
        with pytest.raises(ValueError, match="token id is out of range"):
            kernels.embed(matrix, torch.tensor([token], dtype=torch.int32), torch.empty(1, 5))
    with pytest.raises(ValueError, match="row index is out of range"):
        product(kernels, torch.randn(2, 5), matrix, rows=torch.tensor([2], dtype=torch.int32))
    with pytest.raises(ValueError, match="wrong width"):
        product(kernels, torch.randn(2, 6), matrix)


@pytest.mark.parametrize("name", FORMATS)
def test_the_memory_of_a_format_is_known_before_it_is_packed(kernels, name):
    dtype, quantize, _ = FORMATS[name]
    weight = (torch.randn(256, 512) * 0.05).to(dtype)
    packed = kernels.pack(weight, quantize=quantize)
    assert kernels.bits_per_weight(name) == packed.nbytes * 8 / weight.numel()


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("gate", [None, "silu"])
def test_an_exported_matrix_is_restored_exactly(kernels, quantize, gate):
    bias, x = torch.randn(86), torch.randn(3, 75)
    matrix = kernels.pack(torch.randn(86, 75), bias, gate, quantize)
    data = kernels.export(matrix).clone()
    restored = kernels.restore(data, quantize, 86, 75, bias, gate)
    assert torch.equal(product(kernels, x, restored), product(kernels, x, matrix))
    with pytest.raises(ValueError, match="wrong size"):
        kernels.restore(data[:-1], quantize, 86, 75, bias, gate)
