import pytest
import torch

from tests.cuda.interpreter import interpreting
from tokometer_kernels.select import select_kernels


@pytest.fixture
def kernels():
    """On a GPU if there is one, and otherwise in Triton's interpreter."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        yield select_kernels(1, device="cuda")
    else:
        with interpreting() as interpreted:
            yield interpreted
