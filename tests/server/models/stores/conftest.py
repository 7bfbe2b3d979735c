import pytest
from huggingface_hub import constants

from tests.server.models.stores.machine import Machine
from tests.support.hub import Hub


@pytest.fixture
def hub():
    with Hub() as hub:
        yield hub


@pytest.fixture
def machine(hub, tmp_path, monkeypatch):
    """Its commands reach the `hub`. This process sees the same stores, and is offline."""
    machine = Machine(tmp_path / "home", hub)
    machine.home.mkdir()
    monkeypatch.chdir(machine.home)
    monkeypatch.setenv("HOME", str(machine.home))
    monkeypatch.setenv("OLLAMA_MODELS", str(machine.ollama))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(machine.cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return machine
