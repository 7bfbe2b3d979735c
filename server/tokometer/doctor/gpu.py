"""What the doctor finds of NVIDIA's driver and its GPUs. Whether one can serve is for the trial to show."""

import os
from collections.abc import Iterator
from contextlib import suppress

import pynvml

from .findings import Finding, gigabytes


def driver() -> Finding:
    major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)  # 12080 is 12.8
    text = f"NVIDIA {pynvml.nvmlSystemGetDriverVersion()}, for CUDA {major}.{rest // 10} and earlier"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        text += f"; CUDA_VISIBLE_DEVICES is {visible!r}"
    return Finding("driver", text)


def gpu(index: int) -> Finding:
    subject = f"GPU {index}"
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        text = f"{pynvml.nvmlDeviceGetName(handle)}, sm_{major}{minor}"
    except pynvml.NVMLError as error:
        return Finding(subject, f"it cannot be read: {error}", "warn", "See what nvidia-smi says of it.")
    with suppress(pynvml.NVMLError):  # one with unified memory has no figures of its own
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        text += f", {gigabytes(memory.free)} free of {gigabytes(memory.total)}"
    return Finding(subject, text)


def gpu_findings() -> Iterator[Finding]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        yield driver()
    except pynvml.NVMLError_LibraryNotFound:
        yield Finding("GPU", "none: there is no NVIDIA driver")
        return
    except pynvml.NVMLError as error:
        advice = "See what nvidia-smi says. After an update of the driver, restart the machine."
        yield Finding("driver", f"it does not answer: {error}", "warn", advice)
        return
    yield from map(gpu, range(count))
