"""Finds the sequence that a program works for."""

import triton
import triton.language as tl

SEARCH_BLOCK = tl.constexpr(128)


@triton.jit
def find_sequence(
    starts: tl.tensor, sequences: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr, SPARE: tl.constexpr
) -> tl.tensor:
    """The last sequence i whose first tile, starts[i] // TOKENS + SPARE * i, is not after `tile`.

    A tile holds TOKENS rows. SPARE is 1 if a sequence's last tile may be short, and otherwise 0.
    It compares all sequences at once, where a binary search would wait for one load after another.
    """
    found = 0
    for first in range(1, sequences, SEARCH_BLOCK):
        numbers = first + tl.arange(0, SEARCH_BLOCK)
        first_tiles = tl.load(starts + numbers, numbers < sequences, 0) // TOKENS + SPARE * numbers
        found += tl.sum(((numbers < sequences) & (first_tiles <= tile)).to(tl.int32))
    return found
