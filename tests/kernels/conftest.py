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


@pytest.fixture(autouse=True)
def one_torch_thread():
    """More would spin on the cores that the kernels and the other tests need."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
