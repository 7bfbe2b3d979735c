"""Operations on each number by itself, in place."""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from .gpu import ceil_div

POINTWISE_BLOCK = 1024

Pointwise = Literal["clear", "rescale", "multiply", "soft_cap"]


@triton.jit
def pointwise_kernel(
    x: tl.tensor,
    out: tl.tensor,
    constant: float,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = out + row * WIDTH + columns
    y = tl.zeros((BLOCK,), tl.float32) if KIND == "clear" else tl.load(at, inside).to(tl.float32)
    if KIND == "rescale":
        y *= constant
    elif KIND == "multiply":
        y *= tl.load(x + row * X_STRIDE + columns, inside).to(tl.float32)
    elif KIND == "soft_cap":
        y = constant * (2 * tl.sigmoid(2 * y / constant) - 1)  # tanh(z) is 2 * sigmoid(2z) - 1
    tl.store(at, y, inside)


def pointwise(kind: Pointwise, out: Tensor, x: Tensor | None = None, constant: float = 0.0) -> None:
    """As the method of `Kernels` that has this name, whose scale or cap is the constant."""
    rows, width = out.shape
    if not rows:
        return
    pointwise_kernel[rows, ceil_div(width, POINTWISE_BLOCK)](
        x,
        out,
        constant=float(constant),
        KIND=kind,
        WIDTH=width,
        X_STRIDE=0 if x is None else x.stride(0),
        BLOCK=POINTWISE_BLOCK,
    )
