"""Which build of PyTorch `make` takes, and from where. pip is real."""

import re

import pytest

from install import machine, pytorch
from tests.install.support import index, write_wheel

VERSION = pytorch.pinned_version()
CPU_BUILD = f"{VERSION}+cpu"
SIZE = re.compile(r"CUDA build.* about \d\.\d GB")


@pytest.fixture
def configured(tmp_path):
    write_wheel(tmp_path / "configured/torch", VERSION)
    with index(tmp_path / "configured") as server:
        yield server


@pytest.fixture
def pytorchs(tmp_path):
    with index(tmp_path / "pytorch") as server:
        yield server


@pytest.fixture
def make(checkout, configured, pytorchs):
    checkout.variables |= {"PIP_INDEX_URL": configured.url, "TORCH_INDEX": pytorchs.url}
    checkout.make_environment()
    (checkout.venv / ".tools").touch()
    return lambda *arguments, **options: checkout.make(".venv/.torch", *arguments, **options)


def installed(checkout):
    found = checkout.venv.glob("lib/*/site-packages/torch-*.dist-info")
    return [path.stem.removeprefix("torch-") for path in found]


def test_a_cpu_build_that_pip_is_configured_for_serves_until_the_machine_gains_a_gpu(
    make, checkout, pytorchs, tmp_path
):
    checkout.variables["PIP_FIND_LINKS"] = str(write_wheel(tmp_path / "wheels", CPU_BUILD).parent)
    assert not SIZE.search(make())
    assert installed(checkout) == [CPU_BUILD]

    stamp = checkout.venv / ".torch"
    chosen_at = stamp.stat().st_mtime_ns
    assert "make install TORCH_BACKEND=cuda" in make(DRIVER_GPUS="1")
    assert (installed(checkout), stamp.stat().st_mtime_ns) == ([CPU_BUILD], chosen_at)

    assert SIZE.search(make("TORCH_BACKEND=cuda"))
    assert make() == ""
    assert installed(checkout) == [VERSION]
    assert stamp.stat().st_mtime_ns > chosen_at, "make must go on to NVIDIA's libraries"
    assert pytorchs.asked == []


def test_else_it_comes_from_pytorchs_index_which_is_asked_for_nothing_else(make, checkout, pytorchs):
    write_wheel(pytorchs.folder / "cpu/torch", CPU_BUILD)
    make(DRIVER_GPUS="1", DRIVER_STATUS="803")  # the driver does not match the kernel's module
    assert installed(checkout) == [CPU_BUILD]
    assert {path.rpartition("/")[0] for path in pytorchs.asked} == {"/cpu/torch"}


def test_a_gpu_gets_the_cuda_build_after_a_word_on_its_size(make, checkout, configured):
    write_wheel(configured.folder / "torch", CPU_BUILD)  # pip by itself would prefer it
    said = make(DRIVER_GPUS="1")
    assert SIZE.search(said).end() < said.index("Downloading")
    assert installed(checkout) == [VERSION]


def test_a_download_that_breaks_is_not_taken_for_a_missing_build(make, checkout, configured, pytorchs):
    write_wheel(configured.folder / "torch", CPU_BUILD).write_bytes(b"half a wheel")
    assert "invalid" in make(fails=True)
    assert (installed(checkout), pytorchs.asked) == ([], [])


@pytest.fixture
def only_cuda(monkeypatch):
    """Stands in for pip with indexes that have no labelled build, and lists what it installs."""
    taken = []

    def pip_install(requirement, *_):
        return taken.append(requirement) if "!=" in requirement else "No matching distribution\n"

    monkeypatch.setattr(pytorch, "pip_install", pip_install)
    monkeypatch.setattr(pytorch, "has_usable_gpu", lambda: False)
    return taken


@pytest.mark.parametrize(("processor", "size"), [("x86_64", "2.7 GB"), ("aarch64", "2.9 GB")])
def test_with_no_cpu_build_in_reach_it_says_the_size_of_the_other(
    only_cuda, monkeypatch, capsys, processor, size
):
    monkeypatch.setattr("platform.machine", lambda: processor)
    pytorch.install(VERSION, "auto")
    assert (len(only_cuda), size in capsys.readouterr().out) == (1, True)
    assert VERSION == "2.13.0", "measure CUDA_GIGABYTES again, and see which Pythons have wheels"


@pytest.mark.parametrize("backend", ["cpu", "cu130"])
def test_no_other_build_replaces_one_that_was_asked_for(only_cuda, backend):
    with pytest.raises(SystemExit, match=f"TORCH_BACKEND is {backend}"):
        pytorch.install(VERSION, backend)
    assert only_cuda == []


def test_a_choice_is_remembered_and_a_misspelt_one_is_not(make, checkout):
    [packages] = checkout.venv.glob("lib/*/site-packages")
    (packages / f"torch-{CPU_BUILD}.dist-info").mkdir()
    (packages / f"torch-{CPU_BUILD}.dist-info/METADATA").write_text(f"Name: torch\nVersion: {CPU_BUILD}\n")
    make("TORCH_BACKEND=cpu")
    assert "'gpu' is not auto, cpu, cuda" in make("TORCH_BACKEND=gpu", fails=True)
    assert make(DRIVER_GPUS="1") == ""


@pytest.mark.parametrize(
    ("vendor", "kind", "is_told"),
    [("0x10de", "0x030200", True), ("0x10de", "0x040300", False), ("0x1002", "0x030000", False)],
    ids=["nvidia-gpu", "nvidia-audio", "amd-gpu"],
)
def test_a_gpu_without_a_driver_is_named(only_cuda, monkeypatch, capsys, tmp_path, vendor, kind, is_told):
    device = tmp_path / "0000:01:00.0"
    device.mkdir()
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(pytorch, "has_gpu_on_bus", lambda: machine.has_gpu_on_bus(tmp_path))
    pytorch.install(VERSION, "auto")
    said = capsys.readouterr().out
    assert ("driver is missing" in said, "CPU build" in said) == (is_told, True)
