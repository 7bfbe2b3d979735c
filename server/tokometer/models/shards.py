"""Names the safetensors files of a checkpoint, without the libraries that read them."""

import json
from collections.abc import Collection
from pathlib import Path

from ..errors import StartupError

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def is_checkpoint(files: Collection[str]) -> bool:
    """From the names in a folder. Many that hold only GGUF weights have a config too."""
    return CONFIG in files and (SINGLE in files or INDEX in files)


def weight_files(folder: Path) -> list[Path]:
    single = folder / SINGLE
    index = folder / INDEX
    if single.exists():
        return [single]
    if not index.exists():
        raise StartupError(f"{folder} has no model.safetensors; pickle files (.bin, .pt) are not read")
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} is damaged ({error!r}); download it again") from error
