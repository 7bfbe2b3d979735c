"""How a kernel reads weights back from the layout of `block_layout`.

They are computed in f32, where every product is exact, and then rounded once to the activations' type.
"""

import triton
import triton.language as tl

from .steps import GROUP, STEP

WORD_BITS = tl.constexpr(32)
F32_FRACTION_BITS = tl.constexpr(23)
F32_INTEGERS = tl.constexpr(2.0**23)  # from here on, the last bit of an f32 is worth 1
F32_INTEGERS_BITS = tl.constexpr(0x4B000000)


@triton.jit
def load_block_group(
    values: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    step: tl.tensor,
    HALF: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """[outputs, GROUP] of f32: the first or second half of a step's weights."""
    ROW_BYTES: tl.constexpr = (INPUTS + STEP - 1) // STEP * LAYOUT.level_bytes
    planes = values + outputs.to(tl.int64)[:, None] * ROW_BYTES + step * LAYOUT.level_bytes
    levels = load_plane(planes, HALF, LAYOUT.low_bits)
    if LAYOUT.high_bits:
        high = load_plane(planes + STEP * LAYOUT.low_bits // 8, HALF, LAYOUT.high_bits)
        levels |= high << LAYOUT.low_bits
    if LAYOUT.codebook:
        levels = look_up(levels, LAYOUT)

    words = scales + step * (LAYOUT.words * OUTPUTS) + outputs
    scale = load_spans(words, HALF, OUTPUTS, LAYOUT)
    if LAYOUT.scale == "multiple":
        units = tl.load(words + (LAYOUT.words - 1) * OUTPUTS)[:, None]
        scale *= from_f16(units)
    weights = scale * from_integer(levels, LAYOUT.zero)
    if LAYOUT.offsets:
        offset = load_spans(words + LAYOUT.scale_words * OUTPUTS, HALF, OUTPUTS, LAYOUT)
        if LAYOUT.scale == "multiple":
            offset *= -from_f16(units >> 16)
        weights += offset
    return weights


@triton.jit
def load_plane(plane: tl.tensor, HALF: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """[outputs, GROUP] of int32, from a column of pointers to planes."""
    BYTES: tl.constexpr = STEP * BITS // 8
    FIRST: tl.constexpr = HALF * GROUP
    columns = tl.arange(0, GROUP)[None, :]
    # Where both halves are in the same bytes, the compiler sees the same addresses and loads them once.
    data = tl.load(plane + (columns % BYTES + FIRST % BYTES)).to(tl.int32)
    return (data >> ((columns + FIRST) // BYTES * BITS)) & ((1 << BITS) - 1)


@triton.jit
def load_spans(
    words: tl.tensor, HALF: tl.constexpr, OUTPUTS: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """[outputs, GROUP] of f32: each weight's scale or offset, before its unit. A group's are in one word."""
    FIRST_BIT: tl.constexpr = HALF * GROUP // LAYOUT.span * LAYOUT.scale_bits
    word = tl.load(words + FIRST_BIT // WORD_BITS * OUTPUTS)[:, None]
    shifts = tl.arange(0, GROUP)[None, :] // LAYOUT.span * LAYOUT.scale_bits + FIRST_BIT % WORD_BITS
    stored = (word >> shifts) & ((1 << LAYOUT.scale_bits) - 1)
    if LAYOUT.scale == "f16":
        numbers = from_f16(stored)
    elif LAYOUT.scale == "exponent":
        numbers = from_exponent(stored)
    else:
        numbers = from_integer(stored, LAYOUT.scale_zero)
    return numbers


@triton.jit
def look_up(indices: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Bytes of the codebook. It is held in four constants, so that a look-up reads no memory."""
    word = tl.zeros_like(indices).to(tl.uint32)
    for number in tl.static_range(4):
        four_bytes = tl.full((), (LAYOUT.codebook >> 32 * number) & 0xFFFFFFFF, tl.uint32)
        word = tl.where(indices >= 4 * number, four_bytes, word)
    return (word.to(tl.int32) >> ((indices & 3) * 8)) & 0xFF


@triton.jit
def from_integer(stored: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """stored - ZERO as f32, without the slow instruction that converts integers."""
    return (stored | F32_INTEGERS_BITS).to(tl.float32, bitcast=True) - (F32_INTEGERS + ZERO)


@triton.jit
def from_f16(stored: tl.tensor) -> tl.tensor:
    """The float in the low 16 bits."""
    return stored.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_exponent(stored: tl.tensor) -> tl.tensor:
    """2 ** (stored - 128). The smallest two are subnormal."""
    subnormal = (stored + 1) << (F32_FRACTION_BITS - 2)
    return tl.where(stored < 2, subnormal, (stored - 1) << F32_FRACTION_BITS).to(tl.float32, bitcast=True)
