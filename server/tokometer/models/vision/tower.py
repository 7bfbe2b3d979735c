"""Loads a vision tower's weights from a checkpoint's safetensors files."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor, nn

from tokometer_kernels.interface import Kernels

from ..quantization import folder_scheme
from ..quantized.assembly import LogicalTensor, logical_tensors
from ..quantized.tensor import QuantizedTensor
from ..shards import weight_files
from ..stored import stored_tensors
from ..weights import VISION
from .family import Vision

# Releases of transformers differ in these parts of a name.
NAME_VARIANTS = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")


def tower_tensors(folder: Path) -> dict[str, LogicalTensor]:
    """Empty if the checkpoint was saved without its tower. Reads only headers, and raises StartupError."""
    stored = {name: each for name, each in stored_tensors(weight_files(folder)).items() if VISION.match(name)}
    tensors = logical_tensors(stored, folder_scheme(folder)) if stored else {}
    return {NAME_VARIANTS.sub("", name): tensor for name, tensor in tensors.items()}


def tower_bytes(folder: Path) -> int:
    """About what `load_tower` will take."""
    return sum(
        math.prod(tensor.shape) * (torch.float32 if tensor.format == "f32" else torch.bfloat16).itemsize
        for tensor in tower_tensors(folder).values()
    )


@dataclass(frozen=True)
class Tower:
    """A family's modules with their weights. On a CPU, call `encode` only under `InPieces`."""

    vision: Vision
    modules: nn.ModuleDict

    def encode(self, image: Image) -> Tensor:
        """An embedding for each image token."""
        return self.vision.encode(self.modules, image)

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.modules.parameters())


def misfit(vision: Vision, tensors: dict[str, LogicalTensor]) -> str | None:
    """Why these tensors are not the family's tower, if they are not."""
    with torch.device("meta"):
        expected = vision.new_tower().state_dict()
    for name, empty in expected.items():
        stored = tensors.get(NAME_VARIANTS.sub("", name))
        if not stored:
            return f"it has no tensor {name}"
        if stored.shape != empty.shape:
            return f"{name} has the shape {stored.shape}, but config.json implies {tuple(empty.shape)}"
    return None


def load_tower(vision: Vision, folder: Path, kernels: Kernels) -> Tower:
    """It must have no `misfit`. On a CPU the matrices keep their 16 bits, which halves the memory."""
    # transformers is slow to import, and an engine with no tower never needs it.
    from transformers.initialization import no_init_weights

    with no_init_weights():
        modules = vision.new_tower().eval().requires_grad_(False)
    tensors = tower_tensors(folder)
    matrices = {f"{name}.weight" for name, module in modules.named_modules() if isinstance(module, nn.Linear)}
    state = {}
    for name in modules.state_dict():
        stored = tensors[NAME_VARIANTS.sub("", name)]
        tensor = stored.floats().bfloat16() if isinstance(stored, QuantizedTensor) else stored.read()
        stays_narrow = kernels.device == "cpu" and name in matrices
        state[name] = tensor if stays_narrow else tensor.to(kernels.dtype)
    modules.load_state_dict(state, assign=True)
    return Tower(vision, modules.to(kernels.device))
