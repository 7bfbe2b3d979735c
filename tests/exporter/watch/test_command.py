"""`tokometer-exporter`: its package, and its options."""

import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tokometer.cli
from tests.support.watching import Watcher, free_port
from tokometer_exporter import __version__
from tokometer_exporter.commands.main import main

ROOT = Path(__file__).parents[3]
UNIX_ONLY = {"fcntl", "grp", "pwd", "resource", "termios"}


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def test_the_wheel_is_pure_and_has_the_page(tmp_path):
    command = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "--no-index"]
    subprocess.run([*command, "--wheel-dir", tmp_path, ROOT / "exporter"], check=True, capture_output=True)
    with zipfile.ZipFile(tmp_path / f"tokometer_exporter-{__version__}-py3-none-any.whl") as wheel:
        names = wheel.namelist()
    assert {"tokometer_exporter/live/index.html", "tokometer_exporter/py.typed"} <= set(names)


def test_it_declares_what_its_commands_import_and_the_server_has_it_all():
    alone = project(ROOT / "exporter")
    graph = grimp.build_graph("tokometer_exporter", include_external_packages=True, cache_dir=None)
    imported = {name.partition(".")[0] for name in graph.find_upstream_modules("tokometer_exporter.__main__")}
    outside = imported - sys.stdlib_module_names - {"tokometer_exporter"}
    owners = packages_distributions()
    needed = {canonicalize_name(owners[name][0]) for name in outside}
    assert needed == {Requirement(each).name for each in alone["dependencies"]}
    assert not imported & UNIX_ONLY

    whole = project(ROOT)
    assert set(alone["dependencies"]) <= set(whole["dependencies"])
    assert (alone["scripts"].items() <= whole["scripts"].items(), whole["version"]) == (True, __version__)
    assert main.commands.items() <= tokometer.cli.main.commands.items()
    assert sorted(main.commands) == ["explain", "report", "stats", "watch"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give the engine's URL"),
        (["--proxy"], "give the engine's URL"),
        (["localhost:1", "--proxy", "--log", "-"], "not both"),
        (["localhost:1", "--api-key", "sk-secret"], "--api-key is for the clients of --proxy"),
        (["ftp://localhost"], "expected an address"),
        (["http://me:sk-secret@localhost:1"], "a key goes in --engine-key"),
        (["http://localhost:1/?key=sk-secret"], "a key goes in --engine-key"),
        (["localhost:1", "--interval", "0"], "--interval"),
    ],
)
def test_a_mistake_gets_a_message_that_repeats_no_key(arguments, message):
    result = CliRunner().invoke(main, ["watch", *arguments])
    assert (result.exit_code, message in result.output, "sk-secret" in result.output) == (2, True, False)


def test_it_will_not_watch_itself():
    port = free_port()
    with Watcher(f"localhost:{port}", "--proxy", "--port", port) as watcher:
        assert "the watcher's own address" in watcher.line("Cannot start")
