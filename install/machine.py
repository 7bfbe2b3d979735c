"""What this machine has: the tools for a build, and an NVIDIA GPU."""

import ctypes
import importlib.util
import platform
import shlex
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

TORCH_GLIBC = (2, 28)
LLGUIDANCE_GLIBC = (2, 31)
PYTHON_WITHOUT_NETWORKX = (3, 14, 1)
CUDA_SUCCESS = 0
NVIDIA_VENDOR = "0x10de"
DISPLAY_CLASS = "0x03"  # GPUs without a display are in it too


def glibc() -> tuple[int, ...]:
    """Empty with any other C library."""
    name, version = platform.libc_ver()
    return tuple(int(part) for part in version.split(".")[:2]) if name == "glibc" else ()


def compiles_cpp20(compiler: str) -> bool:
    command = [*shlex.split(compiler), "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    try:
        return subprocess.run(command, input=b"#include <latch>\n", capture_output=True).returncode == 0
    except OSError:
        return False


def check_machine(compiler: str) -> None:
    """Exits, and says what to install, if this Python or this machine cannot install Tokometer."""
    if sys.version_info[:3] == PYTHON_WITHOUT_NETWORKX:
        sys.exit("PyTorch needs networkx, which does not run on Python 3.14.1. Install 3.14.2 or later.")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit("Not all of Tokometer's dependencies have free-threaded wheels. Use Python's usual build.")
    if glibc() < TORCH_GLIBC:
        sys.exit("Tokometer needs Linux with glibc 2.31 or later. On other systems: docker compose up")
    if glibc() < LLGUIDANCE_GLIBC:
        print("llguidance has no wheel for a glibc before 2.31, so pip will build it. That needs Rust.")
    if not compiles_cpp20(compiler):
        sys.exit(
            "Tokometer needs a C++20 compiler. "
            "Install g++ 11 or later (apt install g++, dnf install gcc-c++)."
        )
    if (
        not importlib.util.find_spec("ensurepip")
        or not Path(sysconfig.get_path("include"), "Python.h").exists()
    ):
        python = f"python{sysconfig.get_python_version()}"
        sys.exit(
            "Tokometer needs Python's venv module and headers "
            f"(apt install {python}-venv {python}-dev, dnf install {python}-devel)."
        )


def has_usable_gpu() -> bool:
    """Asks the driver, as PyTorch will. Files mislead: a container sees its host's bus, and WSL has none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    if driver.cuInit(0) != CUDA_SUCCESS or driver.cuDeviceGetCount(ctypes.byref(count)) != CUDA_SUCCESS:
        return False
    return count.value > 0


def has_gpu_on_bus(devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    """With or without a driver."""
    for device in devices.glob("*"):
        with suppress(OSError):
            is_nvidia = (device / "vendor").read_text().strip() == NVIDIA_VENDOR
            if is_nvidia and (device / "class").read_text().startswith(DISPLAY_CLASS):
                return True
    return False
