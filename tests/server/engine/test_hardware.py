from types import SimpleNamespace

import pytest

from tests.support.engines import NO_WINDOW
from tokometer.engine.hardware import available_memory, usable_cores
from tokometer.engine.sizing import fit
from tokometer.errors import StartupError
from tokometer.settings import EngineSettings

V2 = {"proc/self/cgroup": "0::/pod/app"}
V1 = {"proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc"}
SIBLINGS = {
    f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
}


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("files", "affinity", "cores"),
    [
        ({}, range(8), 4),
        ({}, {0, 4, 1}, 2),
        (
            V2
            | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000", "sys/fs/cgroup/pod/cpu.max": "250000 100000"},
            range(8),
            2,
        ),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, range(8), 1),
        (
            V1
            | {
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 300,
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100,
            },
            range(8),
            3,
        ),
        (
            V1
            | {
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1,
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100,
            },
            range(8),
            4,
        ),
    ],
)
def test_threads_follow_cores_affinity_and_quota(tmp_path, files, affinity, cores):
    assert usable_cores(machine(tmp_path, SIBLINGS | files), set(affinity)) == cores


@pytest.mark.parametrize(
    ("groups", "folder", "limit", "usage"),
    [
        (V2, "pod", "memory.max", "memory.current"),
        (V1, "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_memory_follows_a_containers_limit(tmp_path, groups, folder, limit, usage):
    files = {limit: 1000, usage: 700, "memory.stat": "anon 500\ninactive_file 150\nactive_file 50"}
    assert (
        available_memory(
            machine(tmp_path, groups | {f"sys/fs/cgroup/{folder}/{k}": v for k, v in files.items()})
        )
        == 500
    )


def test_the_kv_cache_is_sized_from_what_the_weights_leave():
    config, gigabyte = (
        SimpleNamespace(kv_bytes_per_token=1 << 16, state_bytes=0, positions=8192, **NO_WINDOW),
        1 << 30,
    )
    sizes = [16 * fit(config, EngineSettings(), 3 * gigabyte // 4, n * gigabyte).pages for n in (2, 5, 64)]
    assert sizes == [8192, 32768, 65536]
    with pytest.raises(StartupError, match=r"needs 4\.6 GB of memory and 2\.1 GB is available"):
        fit(config, EngineSettings(), 4 * gigabyte, 2 * gigabyte)
    with pytest.raises(StartupError, match="--kv-cache-tokens 99999 does not fit"):
        fit(config, EngineSettings(kv_cache_tokens=99999), gigabyte, 2 * gigabyte)


def test_recurrent_states_get_a_share_of_the_memory():
    config, gigabyte = (
        SimpleNamespace(kv_bytes_per_token=1 << 14, state_bytes=1 << 26, positions=8192, **NO_WINDOW),
        1 << 30,
    )
    sizes = {n: fit(config, EngineSettings(), 3 * gigabyte // 4, n * gigabyte // 2) for n in (3, 10, 128)}
    assert [size.state_slots for size in sizes.values()] == [4, 16, 96]
    assert all(size.nbytes < n * gigabyte // 2 for n, size in sizes.items())
