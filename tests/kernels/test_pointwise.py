import pytest
import torch

from tokometer_kernels.reference import ReferenceKernels

SPECIAL = [0, torch.nan, torch.inf, -torch.inf, 1e30]


@pytest.mark.parametrize("shape", [(0, 5), (1, 5), (7, 37), (2, 20001)])
@pytest.mark.parametrize("name", ["clear", "rescale", "multiply", "soft_cap"])
def test_a_recorded_operation_matches_the_reference(kernels, name, shape):
    rows, width = shape
    out, factors = torch.zeros(shape), torch.randn(rows, 3 * width)[:, width : 2 * width]
    expected = 40 * torch.randn(shape)
    expected[:, : len(SPECIAL)] = torch.tensor(SPECIAL)

    def apply(backend, to):
        arguments = {"clear": (to,), "rescale": (to, -0.3), "multiply": (factors, to), "soft_cap": (to, 30)}
        getattr(backend, name)(*arguments[name])

    replay = kernels.capture(lambda: apply(kernels, out))
    out.copy_(expected)
    replay()
    apply(ReferenceKernels(), expected)
    torch.testing.assert_close(out, expected, atol=1e-4 if name == "soft_cap" else 0, rtol=0, equal_nan=True)


def test_arguments_that_do_not_fit_are_refused(kernels):
    out = torch.ones(2, 4)
    with pytest.raises(ValueError, match="disagree"):
        kernels.multiply(torch.ones(2, 3), out)
    with pytest.raises(ValueError, match="neighbours"):
        kernels.multiply(torch.ones(2, 8)[:, ::2], out)
    with pytest.raises(ValueError, match="positive"):
        kernels.soft_cap(out, 0)
