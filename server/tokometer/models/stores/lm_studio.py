"""Finds the models that LM Studio has downloaded. They are plain files, and are served by their paths."""

from contextlib import suppress
from pathlib import Path

from ..shards import is_checkpoint
from .folders import files_under
from .tags import gguf_models

# Under the home. Its first releases used the second.
FOLDERS = (".lmstudio/models", ".cache/lm-studio/models")


def models() -> list[Path]:
    """Each GGUF model's first file, and each folder of safetensors. What cannot be read is left out."""
    found = []
    for folder in model_folders():
        with suppress(OSError):
            files = files_under(folder)
            found += [folder] if is_checkpoint(files) else []
            found += [folder / model.parts[0] for model in gguf_models(files)]
    return found


def model_folders() -> list[Path]:
    """Each is PUBLISHER/MODEL."""
    try:
        return [folder for root in FOLDERS for folder in sorted((Path.home() / root).glob("*/*/"))]
    except (OSError, RuntimeError):  # the second if the user has no home
        return []
