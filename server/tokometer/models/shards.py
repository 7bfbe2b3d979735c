"""Names the safetensors files of a checkpoint, without the libraries that read them."""

import json
from pathlib import Path

from ..errors import StartupError


def weight_files(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise StartupError(f"{folder} has no model.safetensors; pickle files (.bin, .pt) are not read")
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} is damaged ({error!r}); download it again") from error
