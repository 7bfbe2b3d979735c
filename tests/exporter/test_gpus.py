import asyncio
import threading
from types import SimpleNamespace

import httpx
import pynvml
import pytest

from tests.support.server import parse_metrics
from tokometer_exporter import gpus
from tokometer_exporter.books import ModelFacts
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.metrics import Sources
from tokometer_exporter.prometheus import LedgerCollector
from tokometer_exporter.routes import create_app
from tokometer_exporter.stats import stats

UUID = "GPU-00000000-1111-2222-3333-444444444444"


@pytest.fixture
def ledger():
    """Two models that share a GPU."""
    ledger = Ledger(["a", "b"])
    for books, vram_bytes in zip(ledger.books.values(), (300, 40), strict=True):
        books.facts = ModelFacts(
            ctx=9, vram_bytes=vram_bytes, gpu_name="X", gpu_uuid=UUID, gpu_total_bytes=900
        )
        books.loaded = True
    return ledger


def gpu_metrics(sources):
    page = parse_metrics(LedgerCollector(sources).render()[0].decode())
    return {name.removeprefix("tokometer_gpu_"): v for (name, *labels), v in page.items() if labels == [UUID]}


def test_stats_name_the_gpu_once_and_sum_what_the_loaded_models_hold(ledger):
    assert stats(ledger)["gpus"] == [{"index": 0, "name": "X", "uuid": UUID, "total_bytes": 900}]
    assert (stats(ledger)["vram_bytes"], stats(ledger)["models"]["b"]["vram_bytes"]) == (340, 40)
    ledger.books["a"].loaded = False
    assert stats(ledger)["vram_bytes"] == 40


def test_metrics_follow_the_driver_and_leave_out_what_it_lacks(ledger, monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    millijoules = iter([7000, 9500, 100, 1100])  # the driver is reloaded on the way
    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": {UUID: "handle"}.__getitem__,
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(used=500, total=900),
        "nvmlDeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=25),
        "nvmlDeviceGetTotalEnergyConsumption": lambda _: next(millijoules),
    }.items():
        monkeypatch.setattr(pynvml, name, answer)
    sources, memory = Sources(ledger, "1"), {"memory_used_bytes": 500, "memory_capacity_bytes": 900}
    assert gpu_metrics(sources) == memory | {"utilization_ratio": 0.25, "energy_joules_total": 0}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", unsupported)
    for joules in (2.5, 2.5, 3.5):
        assert gpu_metrics(sources) == memory | {"energy_joules_total": joules}


def test_a_gpu_that_nvml_cannot_find_has_no_metrics(ledger):
    assert gpu_metrics(Sources(ledger, "1")) == {}


def test_a_driver_that_hangs_holds_up_no_route_and_is_asked_once(ledger, monkeypatch):
    asking_threads = []
    recovered = threading.Event()

    def hanging_init():
        asking_threads.append(threading.current_thread())
        recovered.wait(60)

    monkeypatch.setattr(pynvml, "nvmlInit", hanging_init)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(used=500, total=900))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda _: SimpleNamespace(gpu=25))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: 0)
    monkeypatch.setattr(gpus, "SAMPLE_SECONDS", 0.01)
    used = ("tokometer_gpu_memory_used_bytes", UUID)

    async def scrape():
        transport = httpx.ASGITransport(create_app(ledger))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            for _ in range(3):
                page = parse_metrics((await http.get("/metrics")).raise_for_status().text)
                assert ("tokometer_model_loaded",) in page
                assert used not in page
            recovered.set()
            monkeypatch.setattr(gpus, "SAMPLE_SECONDS", 60)
            assert parse_metrics((await http.get("/metrics")).text)[used] == 500

    asyncio.run(scrape())
    [thread] = asking_threads
    assert thread is not threading.current_thread()
