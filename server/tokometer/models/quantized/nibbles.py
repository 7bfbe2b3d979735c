"""Four-bit levels. Safetensors formats pair neighbours in a byte, and GGML the two halves of a block."""

import torch
from torch import Tensor

from ..quantization import BLOCK_WEIGHTS

NIBBLE_BITS = 4
NIBBLES_IN_BYTE = 2
LOW_NIBBLES = 0x0F0F  # of both bytes of a 16-bit word


def unpacked(packed: Tensor) -> Tensor:
    """[rows, n] bytes to [rows, 2n] levels from 0 to 15, with each byte's low nibble first."""
    words = packed.to(torch.int16, memory_format=torch.contiguous_format)
    words |= words << NIBBLE_BITS
    words &= LOW_NIBBLES
    return words.view(torch.uint8)


def as_blocks(packed: Tensor, *headers: Tensor) -> Tensor:
    """Rows of GGML's blocks, each its value of every [rows, blocks] header and then its levels."""
    halves = unpacked(packed).view(len(packed), -1, NIBBLES_IN_BYTE, BLOCK_WEIGHTS // NIBBLES_IN_BYTE)
    first, second = halves.view(torch.int64).unbind(2)  # eight levels at a time
    levels = (first | second << NIBBLE_BITS).view(torch.uint8)
    header_bytes = [
        header.flatten().contiguous().view(torch.uint8).view(*header.shape, -1) for header in headers
    ]
    return torch.cat((*header_bytes, levels), dim=-1).flatten(1)
