import pytest
import torch

from tokometer_kernels.interface import LayerNorm
from tokometer_kernels.reference import ReferenceKernels


def random_norm(width):
    return LayerNorm(torch.randn(width), torch.randn(width), 1e-3)


def normed(x, norm):
    centred = x.double() - x.double().mean(1, keepdim=True)
    return (
        centred * (centred.square().mean(1, keepdim=True) + norm.eps).rsqrt() * norm.weight + norm.bias
    ).float()


@pytest.mark.parametrize("shape", [(1, 1), (3, 37), (50, 384)])
def test_a_layer_norm_matches_its_definition(kernels, shape):
    x, norm = torch.randn(shape) + 2, random_norm(shape[1])
    for each in (kernels, ReferenceKernels()):
        out = torch.full(shape, torch.nan)
        each.layer_norm(x, norm, out)
        torch.testing.assert_close(out, normed(x, norm))


def test_a_large_mean_does_not_drown_the_variance(kernels):
    x, norm, out = torch.randn(4, 100) + 1000, random_norm(100), torch.empty(4, 100)
    kernels.layer_norm(x, norm, out)
    torch.testing.assert_close(out, normed(x, norm), atol=1e-3, rtol=0)


def test_a_captured_layer_norm_works_in_place(kernels):
    x, norm = torch.empty(20, 37), random_norm(37)
    replay = kernels.capture(lambda: kernels.layer_norm(x, norm, x))
    for _ in range(2):
        expected = normed(x.normal_(), norm)
        replay()
        torch.testing.assert_close(x, expected)


@pytest.mark.parametrize(("bias", "out"), [(4, (2, 5)), (5, (3, 5)), (5, (2, 4))])
def test_shapes_that_disagree_are_refused(kernels, bias, out):
    with pytest.raises(ValueError, match="disagree"):
        kernels.layer_norm(torch.ones(2, 5), LayerNorm(torch.ones(5), torch.ones(bias), 0), torch.empty(out))
