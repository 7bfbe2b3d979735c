import pytest

from tests.support.gguf import smol_q8_0


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    return smol_q8_0().save(tmp_path_factory.mktemp("models") / "smol.gguf")
