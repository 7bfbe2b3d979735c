"""Reads the bytes of a GGUF file's tensors. Nothing is mapped, so the file adds nothing to the memory."""

import torch
from torch import Tensor

from tokometer_kernels.blocks import Blocks, Weight, block_size

from ...errors import StartupError
from ..weights import DTYPES
from .header import GgufTensor, damage, refusal


def check_decodable(name: str, tensor: GgufTensor) -> None:
    if tensor.format in DTYPES:
        return
    _, nbytes = block_size(tensor.format)
    try:
        Blocks(tensor.format, torch.zeros(1, nbytes, dtype=torch.uint8)).float()
    except NotImplementedError:
        cause = f"{name} is of the type {tensor.format.upper()}, which cannot be decoded; use another file"
        raise refusal(tensor.path, cause) from None


def read_rows(tensor: GgufTensor) -> Weight:
    """The tensor as a matrix, with all its dimensions but the last as rows."""
    data = torch.empty(tensor.nbytes, dtype=torch.uint8)
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            nbytes = file.readinto(data.numpy().data)
    except OSError as error:
        raise StartupError(f"cannot read {tensor.path}: {error.strerror}") from error
    if nbytes < tensor.nbytes:
        raise damage(tensor.path, "it was truncated while it was read")
    rows = data.view(-1, tensor.row_bytes)
    return rows.view(DTYPES[tensor.format]) if tensor.format in DTYPES else Blocks(tensor.format, rows)


def read_floats(name: str, tensor: GgufTensor) -> Tensor:
    """A small tensor, such as a norm's, as finite f32."""
    check_decodable(name, tensor)
    values = read_rows(tensor).float().view(tensor.shape)
    if not values.isfinite().all():
        raise damage(tensor.path, f"{name} holds values that are not finite")
    return values
