"""What NVIDIA's driver knows of a GPU, through NVML. It covers the whole GPU, other programs included.

A call into NVML can take seconds, and hangs when a GPU is in trouble. Never make one on an event loop.
"""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import pynvml

SAMPLE_SECONDS = 1  # how long a scrape waits for the driver

Sensor = Callable[[Any], float]  # of a GPU's handle


def gpu_indices() -> dict[str, int]:
    """As nvidia-smi numbers them, by their UUIDs: those that this process may open. None without a driver."""
    indices = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):
                indices[pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index))] = index
    return indices


def _used_bytes(gpu: Any) -> float:
    return float(pynvml.nvmlDeviceGetMemoryInfo(gpu).used)


def _total_bytes(gpu: Any) -> float:
    return float(pynvml.nvmlDeviceGetMemoryInfo(gpu).total)


def _utilisation(gpu: Any) -> float:
    return float(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100)


def _millijoules(gpu: Any) -> float:
    return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu))


SENSORS = (_used_bytes, _total_bytes, _utilisation, _millijoules)
Sample = dict[tuple[str, Sensor], float | None]  # by a GPU's UUID


class GpuMeter:
    """Each reading is None if the driver or the GPU does not offer it. NVML is loaded by the first one.

    A reading asks the driver there and then. Once `sample` has been called, it is from the last sample.
    """

    def __init__(self) -> None:
        self._handles: dict[str, Any] = {}
        self._millijoules_seen: dict[str, float] = {}
        self._millijoules_used: dict[str, float] = {}
        self._sample: Sample | None = None
        self._sampling: asyncio.Future[Sample] | None = None

    async def sample(self, uuids: Collection[str]) -> None:
        """Asks on a thread. A driver that is late gives no readings, and is not asked again meanwhile."""
        if not uuids:
            return
        if not self._sampling or self._sampling.done():
            self._sampling = asyncio.get_running_loop().run_in_executor(None, self._ask_all, uuids)
        done, _ = await asyncio.wait([self._sampling], timeout=SAMPLE_SECONDS)
        self._sample = done.pop().result() if done else {}

    def used_bytes(self, uuid: str) -> float | None:
        return self._read(uuid, _used_bytes)

    def total_bytes(self, uuid: str) -> float | None:
        return self._read(uuid, _total_bytes)

    def utilisation(self, uuid: str) -> float | None:
        return self._read(uuid, _utilisation)

    def joules(self, uuid: str) -> float | None:
        """Since the first reading. The driver's own count starts again when it is reloaded."""
        now = self._read(uuid, _millijoules)
        if now is None:
            return None
        before = self._millijoules_seen.get(uuid, now)
        self._millijoules_seen[uuid] = now
        self._millijoules_used[uuid] = self._millijoules_used.get(uuid, 0) + max(0, now - before)
        return self._millijoules_used[uuid] / 1000

    def _read(self, uuid: str, sensor: Sensor) -> float | None:
        return self._ask(uuid, sensor) if self._sample is None else self._sample.get((uuid, sensor))

    def _ask_all(self, uuids: Collection[str]) -> Sample:
        return {(uuid, sensor): self._ask(uuid, sensor) for uuid in uuids for sensor in SENSORS}

    def _ask(self, uuid: str, sensor: Sensor) -> float | None:
        try:
            if uuid not in self._handles:
                pynvml.nvmlInit()
                self._handles[uuid] = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            return sensor(self._handles[uuid])
        except pynvml.NVMLError:
            return None
