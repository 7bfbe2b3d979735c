"""Qwen3.5 reads an image at about its own size, and gives each token its row and column as positions."""

from typing import Any

from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModel
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from ...generation import ImageLayout
from ..config import POSITION_AXES, VisionConfig
from .family import Vision, as_input

IMAGE = "<|image_pad|>"
START = "<|vision_start|>"
END = "<|vision_end|>"
USUAL_SECTIONS = (11, 11, 10)  # how many rotary frequencies each axis has


def rope_axes(text: Any) -> tuple[int, ...]:
    """The frequencies take the axes in turn. Those beyond an axis's section follow time."""
    parameters = text.rope_parameters
    sections = parameters.get("mrope_section", USUAL_SECTIONS)
    frequencies = int(text.head_dim * parameters.get("partial_rotary_factor", 1)) // 2
    turns = [divmod(frequency, POSITION_AXES) for frequency in range(frequencies)]
    return tuple(axis if turn < sections[axis] else 0 for turn, axis in turns)


class Qwen3_5(Vision):
    markers = (IMAGE, START, END)

    def __init__(self, source: Any, processor_values: dict[str, Any], most_tokens: int) -> None:
        super().__init__(source, processor_values, most_tokens)
        self.config = VisionConfig(rope_axes=rope_axes(source.text_config))
        self._processor: Any = Qwen2VLImageProcessorPil.from_dict(processor_values)
        self._token_side: int = self._processor.patch_size * self._processor.merge_size  # in pixels
        self._most_pixels = min(self._processor.size["longest_edge"], most_tokens * self._token_side**2)
        self._least_pixels = min(self._processor.size["shortest_edge"], self._most_pixels)

    def layout(self, width: int, height: int) -> ImageLayout:
        side = self._token_side
        height, width = smart_resize(height, width, side, self._least_pixels, self._most_pixels)
        rows = height // side
        columns = width // side
        tokens = rows * columns
        return ImageLayout(f"{START}{IMAGE}{END}", IMAGE, IMAGE * tokens, self.token, tokens, columns)

    def new_tower(self) -> nn.ModuleDict:
        return nn.ModuleDict({"visual": AutoModel.from_config(self.source.vision_config)})

    def encode(self, tower: nn.ModuleDict, image: Image) -> Tensor:
        size = {"shortest_edge": self._least_pixels, "longest_edge": self._most_pixels}  # both are areas
        inputs = self._processor([image], size=size, return_tensors="pt")
        pixels = as_input(inputs["pixel_values"], tower)
        grid = inputs["image_grid_thw"].to(pixels.device)
        embeddings: Tensor = tower["visual"](pixels, grid_thw=grid).pooler_output
        return embeddings
