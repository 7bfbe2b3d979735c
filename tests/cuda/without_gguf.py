"""Decodes blocks where the gguf package is not installed. A test holds it to that package, bit for bit."""

from contextlib import nullcontext
from importlib.util import find_spec
from unittest.mock import patch

import torch

from tokometer_kernels.blocks import Blocks, block_size
from tokometer_kernels.cuda.block_layout import BLOCK_TYPES

CODEBOOK_LEVELS = 16
EXPONENT_OF_ONE = 128


def halves(data):
    return data.contiguous().view(torch.float16).float()


def scales_and_offsets(fields, layout):
    """Of each span of each block."""
    if layout.scale == "f16":
        return halves(fields.scales), halves(fields.offsets) if layout.offsets else None
    if layout.scale == "exponent":
        return torch.exp2(fields.scales.float() - EXPONENT_OF_ONE), None
    scale_unit, offset_unit = halves(fields.units).split(1, dim=-1)
    scales = scale_unit * (fields.scales.float() - layout.scale_zero)
    return scales, -offset_unit * fields.offsets if layout.offsets else None


def decoded(blocks):
    take_apart, layout = BLOCK_TYPES[blocks.format]
    _, nbytes = block_size(blocks.format)
    fields = take_apart(blocks.data.unflatten(1, (-1, nbytes)))
    levels = fields.levels.int()
    if layout.codebook:
        levels = torch.tensor(list(layout.codebook.to_bytes(CODEBOOK_LEVELS, "little")))[levels]
    scales, offsets = scales_and_offsets(fields, layout)
    weights = scales[..., None] * (levels - layout.zero).unflatten(-1, (-1, layout.span))
    return (weights if offsets is None else weights + offsets[..., None]).flatten(1)


def decoding_blocks():
    """Within it, `Blocks.float` works with or without the package."""
    return nullcontext() if find_spec("gguf") else patch.object(Blocks, "float", decoded)
