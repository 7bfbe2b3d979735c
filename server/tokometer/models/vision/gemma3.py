"""Gemma 3 reads every image as one square, whose tokens all see each other."""

from typing import Any

from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModel
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

from ...generation import ImageLayout
from ..config import VisionConfig
from .family import Vision, as_input

IMAGE = "<image_soft_token>"
START = "<start_of_image>"
END = "<end_of_image>"


class Gemma3(Vision):
    markers = (IMAGE, START, END)

    def __init__(self, source: Any, processor_values: dict[str, Any], most_tokens: int) -> None:
        super().__init__(source, processor_values, most_tokens)
        self.config = VisionConfig(mutual_tokens=source.mm_tokens_per_image)
        self._processor: Any = Gemma3ImageProcessorPil.from_dict(processor_values)

    def layout(self, width: int, height: int) -> ImageLayout:
        tokens = self.config.mutual_tokens
        return ImageLayout(START, START, f"\n\n{START}{IMAGE * tokens}{END}\n\n", self.token, tokens)

    def new_tower(self) -> nn.ModuleDict:
        return nn.ModuleDict(
            {
                "vision_tower": AutoModel.from_config(self.source.vision_config),
                "multi_modal_projector": Gemma3MultiModalProjector(self.source),
            }
        )

    def encode(self, tower: nn.ModuleDict, image: Image) -> Tensor:
        pixels = self._processor([image], do_pan_and_scan=False, return_tensors="pt")["pixel_values"]
        states = tower["vision_tower"](as_input(pixels, tower)).last_hidden_state
        embeddings: Tensor = tower["multi_modal_projector"](states)[0]
        return embeddings
