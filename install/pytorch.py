"""Installs the build of PyTorch that suits this machine, for the Python that runs this.

pip alone takes the CUDA build on any Linux. Only torch itself is installed here: its dependencies come with
Tokometer's, from the configured index, and pip then keeps the build that it finds.
"""

import argparse
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from .machine import has_gpu_on_bus, has_usable_gpu

CONSTRAINTS = Path(__file__).parent.parent / "constraints.txt"
PYTORCH_INDEX = "https://download.pytorch.org/whl"
# The wheels of torch 2.13.0 and of the NVIDIA libraries and Triton that it needs, by PyPI's sizes.
CUDA_GIGABYTES = {"x86_64": 2.7, "aarch64": 2.9}
# pip reports a missing release in the second way if it has any constraint on the package.
NOT_FOUND = re.compile(r"No matching distribution|ResolutionImpossible")
AUTO, CPU, CUDA = "auto", "cpu", "cuda"
TO_SWITCH = "make install TORCH_BACKEND=cuda"


def pinned_version() -> str:
    [version] = re.findall(r"^torch==(\S+)", CONSTRAINTS.read_text(), re.MULTILINE)
    return str(version)


def installed_backend(version: str) -> str | None:
    """None unless this version is installed. PyPI's build, which has no label, is for CUDA."""
    try:
        release, _, label = importlib.metadata.version("torch").partition("+")
    except importlib.metadata.PackageNotFoundError:
        return None
    return (label or CUDA) if release == version else None


def satisfies(installed: str | None, backend: str) -> bool:
    if installed is None:
        return False
    return backend in (AUTO, installed) or (backend == CUDA and installed != CPU)


def pip_install(requirement: str, *options: str) -> str | None:
    """Returns pip's complaint if no index has the requirement. Exits on any other failure."""
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"]
    command.append("--disable-pip-version-check")  # it would ask PyTorch's index for pip
    sys.stdout.flush()
    result = subprocess.run([*command, *options, requirement], stderr=subprocess.PIPE, text=True)
    if result.returncode == 0:
        return None
    if not NOT_FOUND.search(result.stderr):
        sys.exit(f"{result.stderr}pip could not install {requirement}.")
    return result.stderr


def install_labelled(version: str, label: str) -> bool:
    """From the configured index, or else from PyTorch's. False if neither has it."""
    requirement = f"torch=={version}+{label}"
    if pip_install(requirement) is None:
        return True
    root = os.environ.get("TORCH_INDEX") or PYTORCH_INDEX
    print(f"pip's index has no {requirement}, so it comes from PyTorch's.")
    complaint = pip_install(requirement, f"--index-url={root.rstrip('/')}/{label}", "--retries=2")
    if complaint:
        print(f"{complaint}PyTorch's index did not give {requirement} either. TORCH_INDEX may name a mirror.")
    return complaint is None


def install_cuda(version: str) -> None:
    gigabytes = CUDA_GIGABYTES.get(platform.machine(), max(CUDA_GIGABYTES.values()))
    print(f"Installing PyTorch's CUDA build. With NVIDIA's libraries, the download is about {gigabytes} GB.")
    if complaint := pip_install(f"torch=={version},!={version}+{CPU}"):
        sys.exit(f"{complaint}pip's index has no CUDA build of torch {version} for this Python and machine.")


def install_for_machine(version: str) -> None:
    if has_usable_gpu():
        print("There is an NVIDIA GPU. To do without it: make TORCH_BACKEND=cpu")
        install_cuda(version)
        return
    if has_gpu_on_bus():
        print(
            "There is an NVIDIA GPU, but CUDA cannot use it: its driver is missing or fails, or this is a "
            f"container that was not given it. Once nvidia-smi lists it: {TO_SWITCH}"
        )
    print("Installing PyTorch's CPU build, since there is no NVIDIA GPU to use.")
    if not install_labelled(version, CPU):
        print("The CUDA build runs on a CPU too, so it takes that one's place.")
        install_cuda(version)


def install_chosen(version: str, label: str) -> None:
    if label != CPU:
        print(f"Installing PyTorch's {label} build. With NVIDIA's libraries, the download is several GB.")
    if not install_labelled(version, label):
        sys.exit(f"TORCH_BACKEND is {label}, so no other build is taken. To undo: make TORCH_BACKEND=auto")


def install(version: str, backend: str) -> None:
    if backend == AUTO:
        install_for_machine(version)
    elif backend == CUDA:
        install_cuda(version)
    else:
        install_chosen(version, backend)


def backend_name(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda|cu\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, cpu, cuda or a build's label such as cu130")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", nargs="?", type=backend_name, metavar="TORCH_BACKEND")
    parser.add_argument("--stamp", type=Path, help="keeps the choice; written when it or the build changes")
    arguments = parser.parse_args()
    stamp: Path | None = arguments.stamp

    remembered = stamp.read_text().strip() if stamp and stamp.exists() else None
    backend = arguments.backend or remembered or AUTO
    version = pinned_version()
    installed = installed_backend(version)
    is_ready = satisfies(installed, backend)
    # Written first, so that make goes on to the dependencies even after an interruption.
    if stamp and (not is_ready or backend != remembered):
        stamp.write_text(f"{backend}\n")
    if not is_ready:
        install(version, backend)
    elif backend == AUTO and installed == CPU and has_usable_gpu():
        print(f"There is an NVIDIA GPU, but PyTorch's CPU build is installed. To use the GPU: {TO_SWITCH}")


if __name__ == "__main__":
    main()
