import pytest
import torch

from tokometer_kernels.cpu import CpuKernels, instruction_sets


@pytest.fixture(params=instruction_sets(), scope="module")
def kernels(request):
    # Three threads share no shape evenly.
    return CpuKernels(threads=3, instruction_set=request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
