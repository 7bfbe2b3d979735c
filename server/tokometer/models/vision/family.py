"""What one family of multimodal models provides."""

from abc import ABC, abstractmethod
from typing import Any

from PIL.Image import Image
from torch import Tensor, nn

from ...generation import ImageLayout
from ..config import VisionConfig


class Vision(ABC):
    """How one checkpoint turns an image into tokens and embeddings. It holds no weights, and can be pickled.

    The front asks for an image's `layout`, from its size alone. The engine makes a `new_tower`, loads its
    weights, and has `encode` give an embedding for each of the layout's image tokens.

    The constructor takes transformers' config of the whole model, the values of its image processor, and the
    most tokens that an image should become. It raises whatever transformers does for bad values.
    """

    config: VisionConfig
    markers: tuple[str, ...]  # the tokens that a layout's text is made of, with the image token first

    def __init__(self, source: Any, processor_values: dict[str, Any], most_tokens: int) -> None:
        self.source = source
        self.token: int = source.image_token_id

    @abstractmethod
    def layout(self, width: int, height: int) -> ImageLayout:
        """Raises ValueError for a size that the model cannot read."""

    @abstractmethod
    def new_tower(self) -> nn.ModuleDict:
        """Its modules, under the names that they have in a checkpoint."""

    @abstractmethod
    def encode(self, tower: nn.ModuleDict, image: Image) -> Tensor:
        """[tokens, width], on the tower's device."""


def as_input(pixels: Tensor, tower: nn.Module) -> Tensor:
    """On the device and in the floats of the tower's first layer."""
    return pixels.to(next(tower.parameters()))
