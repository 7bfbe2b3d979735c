"""What the operating system knows: the processes' CPU time and memory, and the processor's energy."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class ProcessReading(NamedTuple):
    """One process, as it was last read."""

    cpu_seconds: float = 0.0
    resident_bytes: int = 0


class ProcessMeter:
    """CPU seconds and resident bytes of the processes in one role. The seconds outlive a restart.

    A process that cannot be read, as when no descriptor is free, keeps its last figures until it can.
    """

    def __init__(self, pids: Callable[[], Iterable[int]]) -> None:
        self._pids = pids
        self._readings: dict[int, ProcessReading] = {}
        self.cpu_seconds = 0.0
        self.resident_bytes = 0

    def refresh(self) -> None:
        self._readings = {pid: self._readings.get(pid, ProcessReading()) for pid in self._pids()}
        for pid, before in self._readings.items():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                times = process.cpu_times()
                now = ProcessReading(times.user + times.system, process.memory_info().rss)
                self._readings[pid] = now
                self.cpu_seconds += max(0.0, now.cpu_seconds - before.cpu_seconds)
        self.resident_bytes = sum(reading.resident_bytes for reading in self._readings.values())


class EnergyMeter:
    """Joules used by the processor packages since start-up, where RAPL is readable."""

    def __init__(self, sys_root: Path = Path("/sys")) -> None:
        self._microjoules = 0
        self._readings: dict[Path, int] = {}
        for zone in sys_root.glob("class/powercap/intel-rapl:*"):
            with suppress(OSError, ValueError):
                # Other zones are parts of a package, or contain one.
                if re.fullmatch(r"package-\d+\s*", (zone / "name").read_text()):
                    self._readings[zone] = int((zone / "energy_uj").read_text())

    def joules(self) -> float | None:
        """Must be read more often than the hardware counter wraps, which takes minutes."""
        for zone, before in self._readings.items():
            now = int((zone / "energy_uj").read_text())
            self._readings[zone] = now
            wrapped = int((zone / "max_energy_range_uj").read_text()) if now < before else 0
            self._microjoules += now + wrapped - before
        return self._microjoules / 1e6 if self._readings else None
