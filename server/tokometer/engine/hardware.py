"""How many cores and how much memory this process may really use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in cgroup v2 and v1. Each may set a limit."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / controllers
                group = Path(path.lstrip("/"))
                yield from (mount / part for part in (group, *group.parents))


def read_words(folder: Path, *names: str) -> list[str]:
    """The words in those of these files that exist. Callers name both the v2 file and the v1 one."""
    return [
        word for name in names if (folder / name).exists() for word in (folder / name).read_text().split()
    ]


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that the machine has available, or fewer if a control group allows fewer."""
    available = [psutil.virtual_memory().available]
    for folder in cgroup_folders(root, "memory"):
        with suppress(OSError, ValueError):  # no limit here
            [limit] = read_words(folder, "memory.max", "memory.limit_in_bytes")
            [usage] = read_words(folder, "memory.current", "memory.usage_in_bytes")
            words = read_words(folder, "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # File pages count as used, yet the kernel drops them on demand.
            files = sum(
                stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("active_file", "inactive_file")
            )
            available.append(int(limit) - int(usage) + files)
    return min(available)


def physical_cores(root: Path = Path("/"), affinity: set[int] | None = None) -> int:
    """Those within the affinity mask."""
    if affinity is None and not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cores = set()
    for cpu in affinity or os.sched_getaffinity(0):
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        siblings = tuple(read_words(topology, "thread_siblings_list"))  # the same for each thread of a core
        cores.add(siblings or cpu)
    return len(cores)


def cpu_quota(root: Path = Path("/")) -> float | None:
    """In cores: the least that any control group above this process allows."""
    quotas = []
    for folder in cgroup_folders(root, "cpu"):
        with suppress(OSError, ValueError):  # no quota here
            quota, period = map(int, read_words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
            if quota > 0:
                quotas.append(quota / period)
    return min(quotas, default=None)


def usable_cores(root: Path = Path("/"), affinity: set[int] | None = None) -> int:
    """The physical cores, but no more than a CPU quota pays for in full."""
    cores = physical_cores(root, affinity)
    quota = cpu_quota(root)
    return cores if quota is None else min(cores, max(1, int(quota)))
