"""Nothing that was released has left the interface. README.md describes the lists."""

import subprocess
import sys

import pytest

from tests.release import commands, libraries, servers
from tests.release.released import LISTS, check, check_each, corrections


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return servers.survey(tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("name", servers.LISTS)
def test_a_server_offers_what_was_released(served, name):
    check(name, served[name])


def test_each_correction_is_of_a_released_field():
    assert corrections().keys() <= set((LISTS / "fields.txt").read_text().splitlines())


def test_the_commands_offer_what_was_released(tmp_path):
    check("commands", commands.survey(tmp_path))


@pytest.mark.parametrize("package", libraries.PACKAGES)
def test_a_library_offers_what_was_released(package):
    check_each(package, libraries.is_offered)


def test_the_released_import_paths_lead_to_something_to_call():
    def is_callable(path):
        """In a process of its own, since importing Ray changes logging and the module path."""
        program = f"import pkgutil; assert callable(pkgutil.resolve_name({path!r}))"
        return subprocess.run([sys.executable, "-c", program]).returncode == 0

    check_each("import_paths", is_callable)
