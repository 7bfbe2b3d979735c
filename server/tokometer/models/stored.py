"""The tensors of safetensors files, just as they are stored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import StartupError

Part = int | slice | None  # of a tensor's first dimension; None is all of it


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still in its file."""

    name: str
    shape: tuple[int, ...]
    format: str  # safetensors' name for its type, in lower case, such as bf16 or f8_e4m3
    path: Path
    handle: Any

    def read(self, part: Part = None) -> Tensor:
        try:
            if part is None:
                tensor: Tensor = self.handle[...]
            else:  # without a mapping, safetensors would read the whole tensor for each part
                with safe_open(self.path, "pt") as file:
                    tensor = file.get_slice(self.name)[part]
        except (SafetensorError, OSError) as error:
            raise damaged_file(self.path, error) from error
        return tensor


def damaged_file(path: Path, error: Exception) -> StartupError:
    return StartupError(f"{path} is missing, truncated or damaged ({error}); download it again")


def stored_tensors(files: list[Path]) -> dict[str, StoredTensor]:
    """Reads only the files' headers. Raises StartupError."""
    tensors = {}
    for path in files:
        try:
            file = safe_open(path, "pt", backend="pread")
            for name in file.keys():  # noqa: SIM118 (not a dict)
                handle = file.get_slice(name)
                shape = tuple(handle.get_shape())
                tensors[name] = StoredTensor(name, shape, handle.get_dtype().lower(), path, handle)
        except (SafetensorError, OSError) as error:
            raise damaged_file(path, error) from error
    return tensors
