"""Reads tensors from safetensors files, one at a time."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterable
from operator import itemgetter
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import StartupError

DTYPES = MappingProxyType({"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32})
NOT_TEXT = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector|mtp)\.")
# Older checkpoints store these, though they follow from config.json.
DERIVED = re.compile(r"\.(inv_freq|attn\.bias|attention\.bias|masked_bias)$")

log = logging.getLogger("tokometer.engine")


def weight_files(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise StartupError(
            f"{folder} has no model.safetensors; pickle (.bin, .pt) and GGUF files are not read"
        )
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} is damaged ({error!r}); download it again") from error


def text_name(stored: str) -> str:
    """A tensor's name in a text-only checkpoint."""
    return re.sub(r"^language_model\.|(?<=^model\.)language_model\.", "", stored)


def warn_of_unused(names: Iterable[str]) -> None:
    """A config.json with too few layers would otherwise run part of a model without a word."""
    unused = sorted(name for name in names if not (DERIVED.search(name) or NOT_TEXT.match(name)))
    if unused:
        log.warning(
            "config.json leaves %d of the checkpoint's tensors unused, such as %s. "
            "If the replies are poor, check that it belongs to these weights",
            len(unused),
            unused[0],
        )


class Weights:
    """The tensors of a checkpoint's text part, under the names that a text-only checkpoint would give them.

    Opening it reads only the files' headers. No file stays mapped, so a checkpoint is never in memory whole.
    A damaged file, or a tensor that is not as expected, raises StartupError.
    """

    def __init__(self, folder: Path, on_progress: Callable[[float], None] = lambda _: None) -> None:
        self._on_progress = on_progress
        self._tensors: dict[str, Any] = {}
        self._places: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        self._parameters_read = 0
        for path in weight_files(folder):
            try:
                file = safe_open(path, "pt", backend="pread")
                names = [name for name in file.keys() if not NOT_TEXT.match(name)]  # noqa: SIM118 (not a dict)
                self._tensors |= {text_name(name): file.get_slice(name) for name in names}
                self._places |= {text_name(name): (path, name) for name in names}
            except (SafetensorError, OSError) as error:
                raise StartupError(
                    f"{path} is missing, truncated or damaged ({error}); download it again"
                ) from error
        sizes = [
            (math.prod(stored.get_shape()), DTYPES.get(stored.get_dtype(), torch.int8))
            for stored in self._tensors.values()
        ]
        if not sizes:
            raise StartupError(f"the checkpoint in {folder} holds no tensors")
        self.unread = set(self._tensors)
        self.parameters = sum(count for count, _ in sizes)
        self.nbytes = sum(count * dtype.itemsize for count, dtype in sizes)
        floats = [(count, dtype) for count, dtype in sizes if dtype.is_floating_point]
        _, self.dtype = max(floats, key=itemgetter(0), default=(0, torch.float32))  # of the largest tensor

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, *shape: int, part: int | slice | None = None) -> Tensor:
        """The tensor, which must have this shape, or a part of its first dimension."""
        if name not in self._tensors:
            raise StartupError(f"the checkpoint has no tensor {name}")
        stored = self._tensors[name]
        if (dtype := stored.get_dtype()) not in DTYPES:
            raise StartupError(f"{name} is stored as {dtype}; only bf16, fp16 and fp32 checkpoints are read")
        if (found := tuple(stored.get_shape())) != shape:
            raise StartupError(f"{name} has the shape {found}, but config.json implies {shape}")
        tensor: Tensor = stored[...] if part is None else self._read_part(name, part)
        self.unread.discard(name)
        self._parameters_read += tensor.numel()
        self._on_progress(min(1.0, self._parameters_read / self.parameters))
        return tensor

    def _read_part(self, name: str, part: int | slice) -> Any:
        """Without a mapping, safetensors would read the whole tensor for each part."""
        path, stored_name = self._places[name]
        with safe_open(path, "pt") as file:
            return file.get_slice(stored_name)[part]
