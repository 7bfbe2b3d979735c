"""Finds out whether a checkpoint reads images, and how."""

import logging
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ...errors import StartupError
from ..files import Values, read_values
from .family import Vision
from .tower import tower_tensors

log = logging.getLogger(__name__)

# For each model_type, its module and class. They are imported only when needed, since that takes a second.
VISION_FAMILIES: Mapping[str, tuple[str, str]] = MappingProxyType(
    {
        "idefics3": ("smolvlm", "SmolVlm"),
        "smolvlm": ("smolvlm", "SmolVlm"),
        "gemma3": ("gemma3", "Gemma3"),
        "qwen3_5": ("qwen3_5", "Qwen3_5"),
        "qwen3_5_moe": ("qwen3_5", "Qwen3_5"),
    }
)
PROBE_SIZE = (640, 480)


def processor_values(folder: Path) -> Values:
    """Newer checkpoints keep them within the whole processor's."""
    nested = read_values(folder / "processor_config.json", {"image_processor": {}}).get("image_processor")
    return nested or read_values(folder / "preprocessor_config.json", {})


def read_vision(folder: Path, source: Any, tokenizer: Any, most_tokens: int) -> Vision | None:
    """None for a model that is served as text alone. `source` is the whole config. Raises StartupError."""
    if not most_tokens or source.model_type not in VISION_FAMILIES:
        return None
    values = processor_values(folder)
    if not values or not tower_tensors(folder):
        lacking = "the weights of its vision tower" if values else "preprocessor_config.json"
        log.warning("%s lacks %s, so it reads no images", folder, lacking)
        return None
    module, name = VISION_FAMILIES[source.model_type]
    family: type[Vision] = getattr(import_module(f"{__package__}.{module}"), name)
    try:
        vision = family(source, values, most_tokens)
        vision.layout(*PROBE_SIZE)
    except Exception as error:  # transformers raises many kinds
        raise StartupError(
            f"cannot build an image processor from config.json and preprocessor_config.json in {folder}: "
            f"{error!r}; to serve its text alone, use --max-image-tokens 0"
        ) from error
    added = tokenizer.get_added_vocab()
    if not added.keys() >= set(vision.markers) or added[vision.markers[0]] != vision.token:
        log.warning("The tokenizer of %s lacks the model's image tokens, so it reads no images", folder)
        return None
    return vision
