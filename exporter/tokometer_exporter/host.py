"""What the operating system knows: the processes' CPU time and memory, and the processor's energy."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil


class ProcessMeter:
    """CPU seconds and resident bytes of the processes in one role. The seconds outlive a restart."""

    def __init__(self, pids: Callable[[], Iterable[int]]) -> None:
        self._pids = pids
        self._processes: dict[int, psutil.Process] = {}
        self._seconds_seen: dict[int, float] = {}
        self.cpu_seconds = 0.0
        self.resident_bytes = 0

    def refresh(self) -> None:
        processes = {}
        seen = {}
        self.resident_bytes = 0
        for pid in self._pids():
            with suppress(psutil.Error):
                process = self._processes.get(pid) or psutil.Process(pid)
                times = process.cpu_times()
                memory = process.memory_info()
                processes[pid] = process
                seen[pid] = times.user + times.system
                self.cpu_seconds += max(0.0, seen[pid] - self._seconds_seen.get(pid, 0.0))
                self.resident_bytes += memory.rss
        self._processes = processes
        self._seconds_seen = seen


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
