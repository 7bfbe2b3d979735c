import pytest

from tests.support.rig import Reader


@pytest.fixture(scope="module")
def reader(tiny_folder):
    return Reader(tiny_folder)
