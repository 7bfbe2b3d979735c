"""MXFP4, as gpt-oss and compressed-tensors store it. GGML's blocks hold the same bits in another order."""

import torch
from torch import Tensor

from ..quantization import BLOCK_WEIGHTS
from ..stored import Part, StoredTensor
from .nibbles import NIBBLES_IN_BYTE, as_blocks, unpacked
from .scales import EXPONENT_SCALES, powers_of_two, spread
from .tensor import QuantizedTensor, Rows, damaged, expect_format

BLOCK_BYTES = BLOCK_WEIGHTS // NIBBLES_IN_BYTE
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of E2M1, whose highest bit is the sign
VALUES = (*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES))


class Mxfp4Tensor(QuantizedTensor):
    """Each weight is a four-bit float times its block's power of two.

    gpt-oss gives the blocks of a row a dimension of their own, which `by_block` says.
    """

    def __init__(self, name: str, packed: StoredTensor, exponents: StoredTensor, by_block: bool) -> None:
        expect_format(packed, "u8")
        expect_format(exponents, *EXPONENT_SCALES)
        if not exponents.shape:
            raise damaged(exponents.name, "has one scale, but should have one for each block")
        *leading, blocks = exponents.shape
        super().__init__(name, (*leading, blocks * BLOCK_WEIGHTS), "mxfp4")
        row = (blocks, BLOCK_BYTES) if by_block else (blocks * BLOCK_BYTES,)
        if packed.shape != (*leading, *row):
            raise damaged(
                exponents.name, f"has the shape {exponents.shape}, which does not fit {packed.shape}"
            )
        self.by_block = by_block
        self._packed = packed
        self._exponents = exponents

    def _load(self, expert: Part) -> Rows:
        exponents = self._exponents.read(expert).view(torch.uint8)
        self._check_finite(powers_of_two(exponents.max()) * max(MAGNITUDES))
        return self._packed.read(expert).flatten(1), exponents

    def _floats(self, rows: Rows) -> Tensor:
        packed, exponents = rows
        values = torch.tensor(VALUES, dtype=torch.float32)[unpacked(packed).int()]
        return values.mul_(spread(powers_of_two(exponents), BLOCK_WEIGHTS, self._columns))

    def _blocks(self, rows: Rows) -> Tensor:
        packed, exponents = rows
        return as_blocks(packed, exponents)
