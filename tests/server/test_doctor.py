import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pynvml
import pytest

from tests.support import gpu_faults
from tests.support.history import past
from tokometer.doctor import folders, machine
from tokometer.doctor.examination import examine
from tokometer.doctor.gpu import gpu_findings
from tokometer.doctor.trial import try_models
from tokometer.settings import EngineSettings, Settings
from tokometer_exporter.settings import AccessSettings


def doctor(*arguments, env=None, **options):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("TOKOMETER_")}
    command = [sys.executable, "-m", "tokometer", "doctor", *map(str, arguments)]
    return subprocess.run(command, env=ours | (env or {}), capture_output=True, text=True, **options)


def test_it_reports_on_this_machine_and_leaves_nothing_behind(tmp_path):
    places = {name: str(tmp_path / name) for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE", "XDG_STATE_HOME")}
    result = doctor(env=places, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 512)))
    assert (result.returncode, result.stderr) == (0, "")
    report = " ".join(result.stdout.split())
    for expected in [
        "instruction set",
        "ok memory",
        "warn descriptors a server may open 512 (it raises the soft limit of 256) -> Each connection",
        *places.values(),
        "ok kernels' check",
        "7 operations match the reference",
    ]:
        assert expected in report
    assert report.endswith("This machine can serve.")
    assert not list(tmp_path.iterdir())


def test_it_tries_each_model_of_a_config_file_and_fails_if_one_cannot_be_served(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path / "old-driver")
    (tmp_path / "config.toml").write_text('models = ["./old-driver", "./missing"]')
    result = doctor("--json", "--config", tmp_path / "config.toml", env=gpu_faults.environment(tmp_path))
    report = json.loads(result.stdout)
    assert (result.returncode, report["can_serve"]) == (1, False)
    warning, check, served, missing = report["findings"][-4:]
    assert [each["status"] for each in (warning, check, served, missing)] == ["warn", "ok", "ok", "fail"]
    assert "too old" in warning["text"]
    assert "Update the driver" in warning["advice"]
    assert "device cpu" in served["text"]
    assert "./missing cannot be served" in missing["text"]


@pytest.mark.parametrize("kind", ["OSError", "RuntimeError"])
def test_a_pytorch_that_does_not_load_is_a_finding(tmp_path, kind):
    (tmp_path / "torch.py").write_text(f"raise {kind}('libcudnn.so.9: cannot open shared object file')")
    result = doctor("--json", env={"PYTHONPATH": str(tmp_path)})
    last = json.loads(result.stdout)["findings"][-1]
    assert (result.returncode, last["status"]) == (1, "fail")
    assert "libcudnn.so.9" in last["text"]


@pytest.mark.parametrize(
    ("options", "said"),
    [({"api_key": ""}, "--api-key must be"), ({"allow_origin": ("foo",)}, "--allow-origin")],
)
def test_access_options_that_would_stop_a_server_fail(options, said):
    findings = examine(Settings(access=AccessSettings(**options)), own_models=False)
    finding = next(each for each in findings if each.subject == "access")
    assert (finding.status, said in finding.text) == ("fail", True)


def test_a_temporary_folder_that_cannot_be_written_is_a_finding(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    *_, last = try_models(Settings(), own_models=False)
    assert (last.status, "TMPDIR" in last.advice) == ("fail", True)


def limited(root, **files):
    (root / "proc/self").mkdir(parents=True)
    (root / "proc/self/cgroup").write_text("0::/\n")
    (root / "sys/fs/cgroup").mkdir(parents=True)
    for name, text in files.items():
        (root / "sys/fs/cgroup" / name.replace("_", ".")).write_text(text)
    return root


def test_a_small_container_is_told_its_limits(tmp_path):
    root = limited(tmp_path, cpu_max="50000 100000", memory_max=str(10**9), memory_current="0")
    cores, memory = machine.cores(None, root), machine.memory(root)
    assert (cores.status, memory.status) == ("warn", "warn")
    assert "a CPU quota of 0.5; kernel threads: 1" in cores.text
    assert memory.text.startswith("1.0 GB available")
    assert "Leave --threads out" in machine.cores(2, root).advice


def test_a_folder_that_cannot_be_made_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    _, cache = folders.caches(EngineSettings(quantize_cache=str(tmp_path / "file/cache")))
    history = folders.history(str(tmp_path / "file/history.db"))
    for finding in (cache, history):
        assert (finding.status, finding.text.split(": ")[-1]) == ("warn", "Not a directory")


def test_a_cache_in_a_home_that_does_not_exist_is_a_warning():
    _, cache = folders.caches(EngineSettings(quantize_cache="~no-such-user/cache"))
    assert (cache.status, "home folder" in cache.text) == ("warn", True)


def test_a_history_is_examined_and_left_as_it_is(tmp_path):
    path = tmp_path / "history.db"
    with past(path):
        pass
    before = path.read_bytes()
    assert folders.history(str(path)).status == "ok"
    assert path.read_bytes() == before
    path.write_text("some notes")
    assert "is no history" in folders.history(str(path)).text


def failing(code):
    def fail(*_):
        raise pynvml.NVMLError(code)

    return fail


def test_the_driver_and_each_gpu_are_named(monkeypatch):
    def memory_of(index):
        return (
            SimpleNamespace(free=2e9, total=24e9)
            if index == 0
            else failing(pynvml.NVML_ERROR_NOT_SUPPORTED)()
        )

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "570.86",
        "nvmlSystemGetCudaDriverVersion": lambda: 12080,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetName": ["RTX 4090", "GB10"].__getitem__,
        "nvmlDeviceGetCudaComputeCapability": [(8, 9), (12, 1)].__getitem__,
        "nvmlDeviceGetMemoryInfo": memory_of,
    }.items():
        monkeypatch.setattr(pynvml, name, answer)
    assert [finding.text for finding in gpu_findings()] == [
        "NVIDIA 570.86, for CUDA 12.8 and earlier; CUDA_VISIBLE_DEVICES is '1'",
        "RTX 4090, sm_89, 2.0 GB free of 24.0 GB",
        "GB10, sm_121",
    ]


@pytest.mark.parametrize(
    ("code", "status"),
    [(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "ok"), (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "warn")],
)
def test_having_no_driver_is_fine_and_a_broken_one_is_not(monkeypatch, code, status):
    monkeypatch.setattr(pynvml, "nvmlInit", failing(code))
    assert [finding.status for finding in gpu_findings()] == [status]
