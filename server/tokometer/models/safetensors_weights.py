"""Reads tensors from safetensors files, one at a time."""

import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tokometer_kernels.blocks import FLOAT_FORMATS

from ..errors import StartupError
from .shards import weight_files
from .weights import NOT_TEXT, OnProgress, TensorInfo, Weights


def text_name(stored: str) -> str:
    """A tensor's name in a text-only checkpoint."""
    return re.sub(r"^language_model\.|(?<=^model\.)language_model\.", "", stored)


class SafetensorsWeights(Weights):
    """The weights in a checkpoint's folder."""

    def __init__(self, folder: Path, on_progress: OnProgress = lambda _: None) -> None:
        self._slices: dict[str, Any] = {}
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        files = weight_files(folder)
        for path in files:
            try:
                file = safe_open(path, "pt", backend="pread")
                names = [name for name in file.keys() if not NOT_TEXT.match(name)]  # noqa: SIM118 (not a dict)
                self._slices |= {text_name(name): file.get_slice(name) for name in names}
                self._places |= {text_name(name): (path, name) for name in names}
            except (SafetensorError, OSError) as error:
                raise StartupError(
                    f"{path} is missing, truncated or damaged ({error}); download it again"
                ) from error
        if not self._slices:
            raise StartupError(f"the checkpoint in {folder} holds no tensors")
        tensors = {
            name: TensorInfo(tuple(stored.get_shape()), stored.get_dtype().lower())
            for name, stored in self._slices.items()
        }
        super().__init__(files, tensors, on_progress)

    def _read(self, name: str, part: int | slice | None) -> Any:
        if self.tensors[name].format not in FLOAT_FORMATS.values():
            dtype = self._slices[name].get_dtype()
            raise StartupError(f"{name} is stored as {dtype}; only bf16, fp16 and fp32 checkpoints are read")
        if part is None:
            return self._slices[name][...]
        # Without a mapping, safetensors would read the whole tensor for each part.
        path, stored_name = self._places[name]
        with safe_open(path, "pt") as file:
            return file.get_slice(stored_name)[part]
