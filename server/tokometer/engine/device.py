"""The device that the kernels run on: its memory, and what the monitoring shows of a GPU."""

import os
from dataclasses import replace

import torch

from tokometer_exporter.gpus import gpu_indices
from tokometer_exporter.records import Memory, ModelFacts

from .hardware import available_memory


def gpu_expected() -> bool:
    """Whether the driver has a GPU that this process may use, whatever PyTorch makes of it."""
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    hidden = not first_visible.startswith(("GPU-", "MIG-")) and not first_visible.isdigit()
    return not hidden and bool(gpu_indices())


def memory_of(device: str) -> Memory:
    if device != "cuda" or torch.cuda.get_device_properties().is_integrated:
        return "host"
    return "gpu"


def free_memory(device: str) -> int:
    """Where the memory is unified, CUDA would count the host's file cache as taken."""
    if device == "cuda":
        torch.cuda.empty_cache()
    if memory_of(device) == "host":
        return available_memory()
    return torch.cuda.mem_get_info()[0]


def held_gpu_bytes() -> int:
    """Those of this process's tensors, and what the allocator wastes between them."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def with_gpu(facts: ModelFacts) -> ModelFacts:
    """The facts with the GPU's filled in, if the model runs on one."""
    if facts.device == "cpu":
        return facts
    gpu = torch.cuda.get_device_properties()
    uuid = f"GPU-{gpu.uuid}"  # as NVML writes it
    return replace(
        facts,
        vram_bytes=torch.cuda.memory_reserved(),
        # PyTorch numbers only the visible GPUs, and in an order of its own.
        gpu_index=gpu_indices().get(uuid, torch.cuda.current_device()),
        gpu_name=gpu.name,
        gpu_uuid=uuid,
        gpu_total_bytes=gpu.total_memory,
    )
