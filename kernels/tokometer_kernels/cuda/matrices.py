"""Makes matrices on the device, and gives and takes the bytes of quantised ones.

A matrix of one format has a `Stored` as its storage. One of several has a list of such matrices, its parts.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..blocks import FLOAT_FORMATS, Blocks, Weight
from ..interface import Gate, Matrix, Quantization
from .block_layout import BLOCK_TYPES, repack
from .gpu import ceil_div
from .steps import STEP
from .weights import LEVEL_BITS, Stored, store


def part_from(stored: Stored, format: str, inputs: int) -> Matrix:
    nbytes = stored.values.nbytes + (0 if stored.scales is None else stored.scales.nbytes)
    return Matrix(stored, format, len(stored.values), inputs, nbytes, bias=None, gate=None)


def pack_part(weight: Weight, quantize: Quantization | None, dtype: torch.dtype, device: str) -> Matrix:
    inputs = weight.shape[1]
    if not isinstance(weight, Blocks):
        return part_from(store(weight, quantize, dtype, device), quantize or FLOAT_FORMATS[dtype], inputs)
    layout = BLOCK_TYPES[weight.format].layout
    values, scales = repack(weight, device)
    return part_from(Stored(values, scales, bits=layout.low_bits + layout.high_bits), weight.format, inputs)


def floats_joined(runs: Sequence[Weight]) -> list[Weight]:
    """Floats of every type are stored alike, so neighbours can share one product."""
    joined: list[Weight] = []
    for run in runs:
        if joined and isinstance(joined[-1], Tensor) and isinstance(run, Tensor):
            joined[-1] = torch.cat((joined[-1], run))
        else:
            joined.append(run)
    return joined


def assembled(parts: list[Matrix], bias: Tensor | None, gate: Gate | None) -> Matrix:
    first = parts[0]
    if bias is not None:
        bias = bias.to(first.storage.values.device, torch.float32, copy=True)
    return Matrix(
        storage=first.storage if len(parts) == 1 else parts,
        format=first.format,
        outputs=sum(part.outputs for part in parts),
        inputs=first.inputs,
        nbytes=sum(part.nbytes for part in parts),
        bias=bias,
        gate=gate,
    )


def parts_of(matrix: Matrix) -> list[Matrix]:
    return [matrix] if isinstance(matrix.storage, Stored) else list(matrix.storage)


def export_part(matrix: Matrix) -> Tensor:
    """An int8 or int4 matrix's values and then its scales, as bytes on the CPU."""
    values, scales, _ = matrix.storage
    return torch.cat([each.flatten().view(torch.uint8).cpu() for each in (values, scales)])


def restore_part(data: Tensor, format: Quantization, outputs: int, inputs: int, device: str) -> Matrix:
    """The inverse of `export_part`. Raises ValueError if the data has the wrong size."""
    bits = LEVEL_BITS[format]
    steps = ceil_div(inputs, STEP.value)
    level_type = torch.int8 if format == "int8" else torch.uint8
    values = torch.empty(outputs, steps * STEP.value * bits // 8, dtype=level_type, device=device)
    scales = torch.empty(steps, outputs, dtype=torch.int32, device=device)
    if data.shape != (values.nbytes + scales.nbytes,):
        raise ValueError("the data has the wrong size for this matrix")
    for target, source in zip((values, scales), data.split((values.nbytes, scales.nbytes)), strict=True):
        target.flatten().view(torch.uint8).copy_(source)
    return part_from(Stored(values, scales, bits), format, inputs)
