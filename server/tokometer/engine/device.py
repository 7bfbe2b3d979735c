"""The memory of the device that the kernels run on, and what the monitoring shows of a GPU."""

from dataclasses import replace

import torch

from tokometer_exporter.records import ModelFacts

from .hardware import available_memory


def free_memory(device: str) -> int:
    if device == "cpu":
        return available_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def with_gpu(facts: ModelFacts) -> ModelFacts:
    """The facts with the GPU's filled in, if the model runs on one."""
    if facts.device == "cpu":
        return facts
    index = torch.cuda.current_device()
    gpu = torch.cuda.get_device_properties(index)
    return replace(
        facts,
        vram_bytes=torch.cuda.memory_reserved(index),
        gpu_index=index,
        gpu_name=gpu.name,
        gpu_uuid=f"GPU-{gpu.uuid}",  # as NVML writes it
        gpu_total_bytes=gpu.total_memory,
    )
