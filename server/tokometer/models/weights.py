"""What a loader may ask of a checkpoint's tensors, whatever kind of file holds them."""

import logging
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import torch

from tokometer_kernels.blocks import BLOCK_FORMATS, FLOAT_FORMATS, Weight

from ..errors import StartupError
from .tensor_names import NAMES

VISION = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector|vision_model|connector)\.")
MTP = re.compile(r"(model\.)?mtp\.")  # Qwen3.5's head that drafts the next tokens
UNSERVED = re.compile(r"(model\.)?(audio_tower|embed_audio|embed_vision|vision_embedder)\.")  # Gemma 4's
NOT_TEXT = re.compile("|".join(each.pattern for each in (VISION, MTP, UNSERVED)))
# Older checkpoints store these, though they follow from config.json.
DERIVED = re.compile(r"\.(inv_freq|attn\.bias|attention\.bias|masked_bias)$")
ATTENTION_OUTPUTS = tuple(f".{name}.weight" for name in NAMES["attention_output"])

DTYPES = MappingProxyType({format: dtype for dtype, format in FLOAT_FORMATS.items()})
LEAST_QUANTIZED_SHARE = 0.25  # a small model's embedding, often left in floats, can be most of it

OnProgress = Callable[[float], None]

log = logging.getLogger("tokometer.engine")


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


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    format: str  # of what `read` gives: a float format such as bf16, or a block format such as q4_k

    @property
    def count(self) -> int:
        return math.prod(self.shape)


class Weights(ABC):
    """The tensors of a model's text part, with the names and layouts of a text-only transformers checkpoint.

    Opening it reads only the files' headers. No file stays mapped, so a checkpoint is never in memory whole.
    A damaged file, or a tensor that is not as expected, raises StartupError.
    """

    recipe: str | None = None  # what the file calls its quantisation, such as q4_k_m

    def __init__(self, files: list[Path], tensors: Mapping[str, TensorInfo], on_progress: OnProgress) -> None:
        self.files = files
        self.tensors = tensors
        self.unread = set(tensors)
        self.parameters = sum(tensor.count for tensor in tensors.values())
        self._on_progress = on_progress
        self._parameters_read = 0

    @property
    def format(self) -> str:
        """The format of most of the weights."""
        counts = Counter[str]()
        for tensor in self.tensors.values():
            counts[tensor.format] += tensor.count
        return max(counts, key=counts.__getitem__)

    @property
    def quantized(self) -> bool:
        counts = [tensor.count for tensor in self.tensors.values() if tensor.format in BLOCK_FORMATS]
        return sum(counts) >= self.parameters * LEAST_QUANTIZED_SHARE

    @property
    def quantizable(self) -> bool:
        """Whether --quantize is of use. It is if only the experts are quantised, as in gpt-oss."""
        attention = [
            tensor.format for name, tensor in self.tensors.items() if name.endswith(ATTENTION_OUTPUTS)
        ]
        return not self.quantized or (bool(attention) and set(attention).isdisjoint(BLOCK_FORMATS))

    @property
    def dtype(self) -> torch.dtype:
        """The floats that most of the weights are, or bf16, which has the range for any quantised ones."""
        return DTYPES.get(self.format, torch.bfloat16)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def read(self, name: str, *shape: int, part: int | slice | None = None) -> Weight:
        """The tensor, which must have this shape, or a part of its first dimension.

        Only a matrix can be Blocks.
        """
        self.check(name, *shape)
        weight = self._read(name, part)
        self.skip(name, math.prod(weight.shape))
        return weight

    def peek(self, name: str, rows: slice) -> Weight:
        """Some rows of a matrix that has been checked. They do not count as loaded."""
        return self._read(name, rows)

    def check(self, name: str, *shape: int) -> TensorInfo:
        """Raises StartupError unless there is such a tensor."""
        if name not in self.tensors or self.tensors[name].shape != shape:
            raise self._misfit(name, shape)
        return self.tensors[name]

    def skip(self, name: str, count: int) -> None:
        """Count so many of a tensor's weights as loaded."""
        self.unread.discard(name)
        self._parameters_read += count
        self._on_progress(min(1.0, self._parameters_read / self.parameters))

    def ignore(self, name: str) -> None:
        """Count a tensor that the model does not need as loaded."""
        self.skip(name, self.tensors[name].count)

    def check_all_used(self) -> None:
        """Call it when the model is built."""
        warn_of_unused(self.unread)

    @abstractmethod
    def _read(self, name: str, part: int | slice | None) -> Weight:
        """A tensor that is in `tensors`."""

    def _misfit(self, name: str, shape: tuple[int, ...]) -> StartupError:
        if name not in self.tensors:
            return StartupError(f"the checkpoint has no tensor {name}")
        return StartupError(
            f"{name} has the shape {self.tensors[name].shape}, but config.json implies {shape}"
        )
