"""The tests' own choice of a device for their servers, on a machine that is made to seem to have a GPU."""

import sys

import pytest

from tests.support import devices
from tests.support.devices import ON_CPU, with_device
from tests.support.server import Server, on_cpu

SAYS_ITS_DEVICE = "import os, sys; sys.exit('device ' + os.environ['TOKOMETER_DEVICE'])"


def pretend(monkeypatch, has_gpu):
    monkeypatch.setattr(devices, "has_gpu", lambda: has_gpu)


@pytest.mark.parametrize(
    ("has_gpu", "given", "expected"),
    [
        (False, {}, ON_CPU),
        (False, {"TOKOMETER_DEVICE": "auto"}, {"TOKOMETER_DEVICE": "auto"}),
        (True, ON_CPU, ON_CPU),
        (True, {}, {"TOKOMETER_DEVICE": "cuda", "TOKOMETER_KV_CACHE_TOKENS": "65536"}),
        (
            True,
            {"TOKOMETER_DEVICE": "auto", "TOKOMETER_KV_CACHE_TOKENS": "512"},
            {"TOKOMETER_DEVICE": "auto", "TOKOMETER_KV_CACHE_TOKENS": "512"},
        ),
    ],
)
def test_a_server_gets_the_gpu_unless_its_test_says_otherwise(monkeypatch, has_gpu, given, expected):
    pretend(monkeypatch, has_gpu)
    assert with_device(given) == expected


def test_a_server_on_the_gpu_has_a_twin_on_the_cpu(monkeypatch, tiny_folder):
    pretend(monkeypatch, True)
    with (
        Server(tiny_folder, "--context", 99, command=(sys.executable, "-c", SAYS_ITS_DEVICE)) as server,
        on_cpu(server) as twin,
        on_cpu(twin) as same,
    ):
        assert server.line("device") == "device cuda"
        assert all(fact in twin.line("Loaded") for fact in ("device cpu", "context 99"))
        assert same is twin
