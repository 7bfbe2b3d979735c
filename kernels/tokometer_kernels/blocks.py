"""Weights that a file holds already quantised, in GGML's blocks.

The gguf package is imported where it is used, so that the GPU's back end runs without it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from types import MappingProxyType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType

FLOAT_FORMATS = MappingProxyType({torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"})
# Every back end multiplies these as they are. GGML's names in lower case, with a block's weights and bytes.
_BLOCK_SIZES = MappingProxyType(
    {
        "q8_0": (32, 34),
        "q4_0": (32, 18),
        "q4_1": (32, 20),
        "q5_0": (32, 22),
        "q5_1": (32, 24),
        "q2_k": (256, 84),
        "q3_k": (256, 110),
        "q4_k": (256, 144),
        "q5_k": (256, 176),
        "q6_k": (256, 210),
        "iq4_nl": (32, 18),
        "iq4_xs": (256, 136),
        "mxfp4": (32, 17),
    }
)
BLOCK_FORMATS = tuple(_BLOCK_SIZES)
Q8_LARGEST = 127


def ggml_type(format: str) -> "GGMLQuantizationType":
    import gguf

    return gguf.GGMLQuantizationType[format.upper()]


def block_size(format: str) -> tuple[int, int]:
    """The weights in one block, and its bytes."""
    if format in _BLOCK_SIZES:
        return _BLOCK_SIZES[format]
    import gguf

    return gguf.GGML_QUANT_SIZES[ggml_type(format)]


@dataclass(frozen=True)
class Blocks:
    """An [outputs, inputs] weight whose rows are whole blocks, byte for byte as a GGUF file has them.

    Like a tensor it has a shape, can be indexed by rows, and gives its values with `float`.
    """

    format: str
    data: Tensor  # [outputs, the bytes of a row] of uint8

    @classmethod
    def rounded(cls, weight: Tensor) -> "Blocks":
        """The nearest Q8_0. A row must be a multiple of its block."""
        size, _ = block_size("q8_0")
        groups = weight.float().unflatten(1, (-1, size))
        scales = (groups.abs().amax(-1, keepdim=True) / Q8_LARGEST).half()
        levels = (groups / scales).nan_to_num_(0).round_().clamp_(-Q8_LARGEST, Q8_LARGEST).to(torch.int8)
        return cls("q8_0", torch.cat((scales.view(torch.uint8), levels.view(torch.uint8)), dim=-1).flatten(1))

    @property
    def shape(self) -> tuple[int, int]:
        weights, nbytes = block_size(self.format)
        return len(self.data), self.data.shape[1] // nbytes * weights

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: Tensor | slice) -> "Blocks":
        return Blocks(self.format, self.data[rows])

    def float(self) -> Tensor:
        import gguf

        return torch.from_numpy(gguf.dequantize(self.data.contiguous().numpy(), ggml_type(self.format)))


Weight = Tensor | Blocks


def format_of(weight: Weight) -> str:
    return weight.format if isinstance(weight, Blocks) else FLOAT_FORMATS[weight.dtype]


def stack(parts: Sequence[Weight]) -> Weight:
    """The rows of weights of one format, one after another."""
    if len(parts) == 1:
        return parts[0]
    rows = torch.cat([part.data for part in parts])
    return Blocks(parts[0].format, rows) if isinstance(parts[0], Blocks) else rows


def runs_of(weight: Weight | Sequence[Weight], gated: bool = False) -> list[Weight]:
    """What `Kernels.pack` was given, with neighbours of one format joined. Raises ValueError."""
    parts = [weight] if isinstance(weight, Weight) else weight
    runs = [stack(list(run)) for _, run in groupby(parts, format_of)]
    if len({run.shape[1] for run in runs}) != 1:
        raise ValueError("the parts of a matrix must have the same inputs")
    if gated and len(runs) > 1 and [len(run) for run in runs[1:]] != [len(runs[0])]:
        raise ValueError("a gated matrix may change its format only between its halves")
    if unknown := {format_of(run) for run in runs} - {*BLOCK_FORMATS, *FLOAT_FORMATS.values()}:
        raise ValueError(f"there are no kernels for {min(unknown)} weights")
    return runs
