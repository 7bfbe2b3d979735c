import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.checkpoints import SMOL, random_model, save
from tests.support.server import on_cpu, serving
from tokometer.heap import long_lived_objects

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# More would spin on the cores that the kernels and the other tests need.
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with long_lived_objects():
        return (yield)


@pytest.fixture(autouse=True)
def one_torch_thread():
    """An engine that a test starts in this process may have asked for more."""
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_stores(tmp_path_factory):
    """Servers under test neither fill the user's history and cache of weights, nor see their Ollama."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("assets")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def smol():
    """A server on a real model. Tests share it, so they look at differences in its counters."""
    with serving(SMOL, "--heartbeat", 0.05) as server:
        yield server


@pytest.fixture(scope="session")
def cpu_smol(smol):
    """For tests that need the CPU's precision, its pace, or the same rounding in every batch."""
    with on_cpu(smol) as twin:
        yield twin


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random model with a long context. Its token 299 makes the logits NaN."""
    model = random_model(max_position_embeddings=65536, tie_word_embeddings=False)
    model.model.embed_tokens.weight[299] = torch.nan
    model.lm_head.weight[299] = 0
    return save(model, tmp_path_factory.mktemp("tiny"))
