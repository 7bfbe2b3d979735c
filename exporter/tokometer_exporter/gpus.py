"""What NVIDIA's driver knows of a GPU, through NVML. It covers the whole GPU, other programs included."""

from collections.abc import Callable
from typing import Any

import pynvml


class GpuMeter:
    """Each reading is None if the driver or the GPU does not offer it. NVML is loaded by the first one."""

    def __init__(self) -> None:
        self._handles: dict[str, Any] = {}
        self._millijoules_seen: dict[str, float] = {}
        self._millijoules_used: dict[str, float] = {}

    def used_bytes(self, uuid: str) -> float | None:
        return self._read(uuid, lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used)

    def total_bytes(self, uuid: str) -> float | None:
        return self._read(uuid, lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total)

    def utilisation(self, uuid: str) -> float | None:
        return self._read(uuid, lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100)

    def joules(self, uuid: str) -> float | None:
        """Since the first reading. The driver's own count starts again when it is reloaded."""
        now = self._read(uuid, pynvml.nvmlDeviceGetTotalEnergyConsumption)
        if now is None:
            return None
        before = self._millijoules_seen.get(uuid, now)
        self._millijoules_seen[uuid] = now
        self._millijoules_used[uuid] = self._millijoules_used.get(uuid, 0) + max(0, now - before)
        return self._millijoules_used[uuid] / 1000

    def _read(self, uuid: str, sensor: Callable[[Any], float]) -> float | None:
        try:
            if uuid not in self._handles:
                pynvml.nvmlInit()
                self._handles[uuid] = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            return sensor(self._handles[uuid])
        except pynvml.NVMLError:
            return None
