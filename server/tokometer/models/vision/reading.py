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
from .tower import misfit, tower_tensors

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


class Unreadable(Exception):
    """The checkpoint lacks a part of its image side."""


def processor_values(folder: Path) -> Values:
    """Newer checkpoints keep them within the whole processor's."""
    nested = read_values(folder / "processor_config.json", {"image_processor": {}}).get("image_processor")
    return nested or read_values(folder / "preprocessor_config.json", {})


def new_vision(folder: Path, source: Any, tokenizer: Any, most_tokens: int) -> Vision:
    """Raises Unreadable, or whatever transformers does for bad values."""
    values = processor_values(folder)
    if not values:
        raise Unreadable("it has no preprocessor_config.json")
    module, name = VISION_FAMILIES[source.model_type]
    family: type[Vision] = getattr(import_module(f"{__package__}.{module}"), name)
    vision = family(source, values, most_tokens)
    vision.layout(*PROBE_SIZE)
    added = tokenizer.get_added_vocab()
    if not added.keys() >= set(vision.markers) or added[vision.markers[0]] != vision.token:
        raise Unreadable("its tokenizer lacks the model's image tokens")
    if reason := misfit(vision, tower_tensors(folder)):
        raise Unreadable(reason)
    return vision


def read_vision(folder: Path, source: Any, tokenizer: Any, most_tokens: int) -> Vision | None:
    """None for a model that is served as text alone. `source` is the whole config.

    A fault on the image side only gets a warning, since the text part may be all that is wanted.
    """
    if not most_tokens or source.model_type not in VISION_FAMILIES:
        return None
    try:
        return new_vision(folder, source, tokenizer, most_tokens)
    except (Unreadable, StartupError) as error:
        reason = str(error)
    except Exception as error:  # transformers raises many kinds
        reason = f"config.json and preprocessor_config.json give no image processor and tower: {error!r}"
    log.warning("%s is served as text alone, and reads no images: %s", folder, reason)
    return None
