"""The time for which work was ready and had no core: to other programs, to a quota, or to a hypervisor."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from .host import ProcessMeter

NANOSECONDS = 1e9
# The line of a control group's cpu.stat in cgroup v2 and in v1, and how many of its units make a second.
THROTTLED_UNITS = {"throttled_usec": 1e6, "throttled_time": NANOSECONDS}


class EngineMeter(ProcessMeter):
    """A model's engine processes, which also have the seconds that their threads waited in a run queue.

    `wait_seconds` is None where the kernel does not tell. Like the CPU seconds, it outlives a restart, and a
    thread that cannot be read catches up when it can.
    """

    def __init__(self, pids: Callable[[], Iterable[int]], proc_root: Path = Path("/proc")) -> None:
        super().__init__(pids)
        self._proc_root = proc_root
        self._waits_seen: dict[int, dict[str, int]] = {}  # nanoseconds, by process and thread
        self._waited = 0
        self._readable = (proc_root / "self/schedstat").exists()

    @property
    def wait_seconds(self) -> float | None:
        return self._waited / NANOSECONDS if self._readable else None

    def refresh(self) -> None:
        super().refresh()
        self._waits_seen = {pid: self._waits_seen.get(pid, {}) for pid in self._pids()}
        for pid, seen in self._waits_seen.items():
            with suppress(OSError):
                self._waits_seen[pid] = self._read_threads(pid, seen)

    def _read_threads(self, pid: int, seen: dict[str, int]) -> dict[str, int]:
        threads = list((self._proc_root / f"{pid}/task").iterdir())
        waits = {}
        for thread in threads:
            before = seen.get(thread.name, 0)
            try:
                _running, waiting, _slices = map(int, (thread / "schedstat").read_bytes().split())
            except (OSError, ValueError):
                waiting = before
            waits[thread.name] = waiting
            self._waited += max(0, waiting - before)
        return waits


class ThrottleMeter:
    """Seconds for which a CPU quota held back these control groups: the server's own, and those above it."""

    def __init__(self, cgroups: Iterable[Path] = ()) -> None:
        self._files = []
        for folder in cgroups:
            with suppress(OSError, ValueError):
                if throttled_seconds(folder / "cpu.stat") is not None:
                    self._files.append(folder / "cpu.stat")

    def seconds(self) -> float | None:
        """Each group counts only what its own quota did. None if no group can have one."""
        return sum(throttled_seconds(file) or 0.0 for file in self._files) if self._files else None


def throttled_seconds(cpu_stat: Path) -> float | None:
    for line in cpu_stat.read_text().splitlines():
        name, _, value = line.partition(" ")
        if name in THROTTLED_UNITS:
            return int(value) / THROTTLED_UNITS[name]
    return None


def stolen_seconds() -> float | None:
    """Seconds for which a hypervisor ran something else, as the mean of this machine's CPUs."""
    stolen = [times.steal for times in psutil.cpu_times(percpu=True) if hasattr(times, "steal")]
    return sum(stolen) / len(stolen) if stolen else None
