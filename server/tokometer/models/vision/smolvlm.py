"""SmolVLM and Idefics3 read an image as a grid of tiles, and then once more as a whole."""

import math
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMVisionTransformer

from ...generation import ImageLayout
from ..config import VisionConfig
from .family import Vision, as_input

IMAGE = "<image>"
EDGE = "<fake_token_around_image>"
WHOLE = "<global-img>"  # plain text to the first SmolVLM's tokenizer, as the tiles' names are


class SmolVlm(Vision):
    config = VisionConfig()
    markers = (IMAGE, EDGE)

    def __init__(self, source: Any, processor_values: dict[str, Any], most_tokens: int) -> None:
        super().__init__(source, processor_values, most_tokens)
        self._processor: Any = Idefics3ImageProcessorPil.from_dict(processor_values)
        tile_pixels = self._processor.max_image_size["longest_edge"]
        self._tile_tokens = (tile_pixels // source.vision_config.patch_size) ** 2 // source.scale_factor**2
        most_tiles = most_tokens // self._tile_tokens - 1  # beside the whole image
        longest = min(self._processor.size["longest_edge"], math.isqrt(max(1, most_tiles)) * tile_pixels)
        self._options = {"size": {"longest_edge": longest}}

    def layout(self, width: int, height: int) -> ImageLayout:
        _, rows, columns = self._processor.get_number_of_image_patches(height, width, dict(self._options))
        tile = IMAGE * self._tile_tokens
        grid = "".join(
            "".join(f"{EDGE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        whole = f"{EDGE}{WHOLE}{tile}{EDGE}"
        text = f"{grid}\n{whole}" if grid else whole
        return ImageLayout(IMAGE, IMAGE, text, self.token, tokens=(rows * columns + 1) * self._tile_tokens)

    def new_tower(self) -> nn.ModuleDict:
        kind: Any = (
            SmolVLMVisionTransformer if self.source.model_type == "smolvlm" else Idefics3VisionTransformer
        )
        vision_model = kind._from_config(self.source.vision_config)
        return nn.ModuleDict({"vision_model": vision_model, "connector": Idefics3Connector(self.source)})

    def encode(self, tower: nn.ModuleDict, image: Image) -> Tensor:
        [tiles] = self._processor([[image]], return_tensors="pt", **self._options)["pixel_values"]
        # A tile at a time needs a fraction of the memory, and is no slower.
        states = (tower["vision_model"](tile[None]).last_hidden_state for tile in as_input(tiles, tower))
        return torch.cat([tower["connector"](each)[0] for each in states])
