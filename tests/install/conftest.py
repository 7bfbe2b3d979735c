import os
import shutil
import subprocess
from pathlib import Path

import pip
import pytest

from tests.install.support import ROOT, Checkout

DRIVER = """
#include <cstdlib>
extern "C" int cuInit(unsigned) { return std::atoi(std::getenv("DRIVER_STATUS")); }
extern "C" int cuDeviceGetCount(int* count) { *count = std::atoi(std::getenv("DRIVER_GPUS")); return 0; }
"""


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """A folder with a stand-in for NVIDIA's library, which also hides a real one."""
    folder = tmp_path_factory.mktemp("driver")
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return folder


@pytest.fixture
def checkout(tmp_path, driver):
    folder = tmp_path / "a checkout"
    shutil.copytree(ROOT / "install", folder / "install")
    for name in ("Makefile", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    for name in ("kernels", "tests"):
        (folder / name).mkdir()
    lent = tmp_path / "lent"  # installing pip into each environment would take seconds
    lent.mkdir()
    (lent / "pip").symlink_to(Path(pip.__file__).parent)
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "PYTHONPATH": str(lent),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(driver), os.environ.get("LD_LIBRARY_PATH")])),
        "DRIVER_STATUS": "0",
        "DRIVER_GPUS": "0",
        "CXX": "true",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_CACHE_DIR": "1",
    }
    return Checkout(folder, variables)
