"""What the doctor finds of the software, the processor, the memory and the limits on a process."""

import os
import platform
import re
import resource
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from ..engine.hardware import available_memory, cpu_quota, physical_cores, usable_cores
from ..process import open_file_limit
from .findings import Finding, gigabytes

PACKAGES = ("tokometer", "torch", "triton", "transformers")
FAST_SETS = {"x86_64": "AVX2", "aarch64": "NEON with dot products"}
DEFAULT_MODEL_BYTES = 2 * 10**9  # with its cache, and the two processes around it
AMPLE_DESCRIPTORS = 4096


def software() -> Finding:
    versions = []
    for package in PACKAGES:
        with suppress(PackageNotFoundError):  # Triton comes only with PyTorch's CUDA builds
            versions.append(f"{package} {version(package)}")
    return Finding("software", ", ".join([*versions, f"Python {platform.python_version()}"]))


def system() -> Finding:
    parts = [f"{platform.system()} {platform.release()}", " ".join(platform.libc_ver()).strip()]
    with suppress(OSError):
        parts.insert(0, platform.freedesktop_os_release()["PRETTY_NAME"])
    return Finding("system", ", ".join(filter(None, parts)))


def processor_name(root: Path) -> str:
    """Arm's kernels give no name."""
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", (root / "proc/cpuinfo").read_text(), re.MULTILINE):
            return f"{found[1]} ({platform.machine()})"
    return platform.machine()


def processor(root: Path = Path("/")) -> Finding:
    name = processor_name(root)
    try:
        from tokometer_kernels.cpu import instruction_sets  # puts off PyTorch
    except Exception as error:  # a broken install raises many kinds
        text = f"{name}; the compiled kernels do not load: {error}"
        return Finding("processor", text, "warn", "Build them again, with: make clean serve")
    fastest, *others = instruction_sets()
    text = f"{name}, instruction set {fastest}"
    if not others:
        wanted = FAST_SETS.get(platform.machine(), "AVX2 or NEON")
        advice = f"The fast kernels need {wanted}. In a virtual machine, choose the host's CPU type."
        return Finding("processor", text, "warn", advice)
    return Finding("processor", f"{text} (it also runs {', '.join(others)})")


def cores(threads: int | None, root: Path = Path("/")) -> Finding:
    physical = physical_cores(root)
    quota = cpu_quota(root)
    usable = usable_cores(root)
    limit = "no CPU quota" if quota is None else f"a CPU quota of {quota:g}"
    text = f"{physical} physical for this process, of {os.cpu_count()} CPUs, and {limit}"
    text += f"; kernel threads: {threads or usable}"
    if threads and threads > usable:
        return Finding("cores", text, "warn", f"More than {usable} only slow it down. Leave --threads out.")
    if quota is not None and quota < 1:
        return Finding("cores", text, "warn", "Steps will be throttled. Raise the CPU limit to 1 or more.")
    return Finding("cores", text)


def memory(root: Path = Path("/")) -> Finding:
    whole = psutil.virtual_memory()
    available = available_memory(root)
    text = f"{gigabytes(available)} available, of {gigabytes(whole.total)}"
    if available < DEFAULT_MODEL_BYTES:
        advice = "Free some, or raise the container's limit. Or serve a smaller model, with --quantize int8."
        return Finding("memory", text, "warn", advice)
    return Finding("memory", text)


def descriptors() -> Finding:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = open_file_limit()
    text = f"a server may open {limit:,}" + (
        f" (it raises the soft limit of {soft:,})" if soft < limit else ""
    )
    if limit < AMPLE_DESCRIPTORS:
        advice = (
            "Each connection takes one. Raise the hard limit: ulimit -Hn, LimitNOFILE or --ulimit nofile."
        )
        return Finding("descriptors", text, "warn", advice)
    return Finding("descriptors", text)
