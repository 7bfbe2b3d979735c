"""Which Python `make` takes, when it makes .venv again, and its words to a machine that lacks something."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from install.machine import check_machine


@pytest.fixture
def other_python(tmp_path):
    """A second installation: a copy of the program, beside links to the rest."""
    base, other = Path(sys.base_prefix), tmp_path / "other"
    library = Path(sysconfig.get_path("stdlib")).relative_to(base)
    (other / library).mkdir(parents=True)
    for path in (base / "include", *(base / "lib").glob("lib*.so*"), *(base / library).iterdir()):
        (other / path.relative_to(base)).parent.mkdir(exist_ok=True)
        (other / path.relative_to(base)).symlink_to(path)
    (other / "bin").mkdir()
    return Path(shutil.copy(Path(sys.executable).resolve(), other / "bin/python3"))


def python_of(checkout):
    return (checkout.venv / "bin/python").resolve()


def finish(checkout):
    (checkout.venv / ".installed").touch()
    (checkout.folder / "build/kernels").mkdir(parents=True)


def is_untouched(checkout):
    return (checkout.venv / ".installed").exists(), (checkout.folder / "build/kernels").exists()


@pytest.mark.parametrize("version", [(3, 10, 13), (3, 15, 0)])
def test_a_python_without_wheels_is_refused_at_once(checkout, version):
    Path(checkout.variables["PYTHONPATH"], "sitecustomize.py").write_text(
        f"import sys; sys.version_info = {version}"
    )
    assert "needs Python 3.11 to 3.14" in checkout.make(
        ".venv/.tools", f"PYTHON={sys.executable}", fails=True
    )
    assert not checkout.venv.exists()


def test_another_python_makes_a_new_environment_which_later_runs_keep(checkout, other_python):
    checkout.make_environment()
    finish(checkout)
    assert "Making a new .venv" in checkout.make_environment(other_python)
    assert (python_of(checkout), is_untouched(checkout)) == (other_python, (False, False))

    finish(checkout)
    made_at = (checkout.venv / ".python").stat().st_mtime_ns
    assert checkout.make(".venv/.python") == ""
    assert "Keeping .venv" in checkout.make(".venv/.python", PYTHON=sys.executable)
    assert checkout.make(".venv/.python", PYTHON="missing") == ""
    assert "is not one of them" in checkout.make(".venv/.python", "PYTHON=missing", fails=True)
    assert (python_of(checkout), is_untouched(checkout)) == (other_python, (True, True))
    assert (checkout.venv / ".python").stat().st_mtime_ns == made_at


def test_a_retry_may_name_its_python_in_a_variable_and_by_a_name_that_the_environment_has_too(
    checkout, other_python
):
    checkout.make_environment()
    checkout.make(
        ".venv/.python", PYTHON="python3", PATH=f"{other_python.parent}:{checkout.variables['PATH']}"
    )
    assert python_of(checkout) == other_python


def test_an_earlier_releases_environment_is_kept(checkout):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", checkout.venv], check=True)
    finish(checkout)
    assert checkout.make(".venv/.python") == ""
    assert is_untouched(checkout) == (True, True)


@pytest.mark.parametrize("lost", [["bin/python"], ["lib"], ["bin", "pyvenv.cfg", ".python"]], ids=str)
def test_a_half_made_or_broken_environment_is_made_again(checkout, lost):
    checkout.make_environment()
    subprocess.run(["rm", "-r", *lost], cwd=checkout.venv, check=True)
    assert "Making a new .venv" in checkout.make(".venv/.python")
    assert all((checkout.venv / name).exists() for name in lost)


def test_a_folder_that_is_no_environment_is_not_emptied(checkout):
    checkout.venv.mkdir()
    (checkout.venv / "notes.txt").touch()
    assert "left alone" in checkout.make(".venv/.python", f"PYTHON={sys.executable}", fails=True)
    assert (checkout.venv / "notes.txt").exists()


def test_make_says_to_install_a_compiler(checkout):
    assert "Install g++" in checkout.make(
        ".venv/.tools", f"PYTHON={sys.executable}", "CXX=missing", fails=True
    )
    assert not checkout.venv.exists()


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("sys.version_info", (3, 14, 1), "3.14.2 or later"),
        ("sysconfig.get_config_var", lambda _: 1, "free-threaded"),
        ("platform.libc_ver", lambda: ("glibc", "2.17"), "glibc 2.31"),
        ("platform.libc_ver", lambda: ("", ""), "glibc 2.31"),
        ("sysconfig.get_path", lambda _: "/missing", r"python3\.\d+-dev"),
    ],
)
def test_what_else_is_lacking_is_named(monkeypatch, name, value, said):
    with monkeypatch.context() as patched:
        patched.setattr(name, value)
        with pytest.raises(SystemExit, match=said):
            check_machine("true")
