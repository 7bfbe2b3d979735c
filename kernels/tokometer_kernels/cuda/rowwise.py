"""What comes before and after a product: the norms, the gate or activation, and the residual."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Activation, ClampedGate, LayerNorm, Matrix, Norm
from .gpu import ROW_ELEMENTS_PER_WARP, block_for, ceil_div

MOST_NORMALISE_WARPS = 16
FINISH_BLOCK = 1024
SQRT_HALF = tl.constexpr(0.5**0.5)


def warps_for(block: int) -> int:
    return min(MOST_NORMALISE_WARPS, ceil_div(block, ROW_ELEMENTS_PER_WARP))


@triton.jit
def normalise_kernel(
    x: tl.tensor,
    rows: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    source = row
    if rows is not None:
        source = tl.load(rows + row).to(tl.int64)
    y = tl.load(x + source * WIDTH + columns, inside, 0.0).to(tl.float32)
    if weight is not None:
        y *= tl.load(weight + columns, inside, 0.0) * tl.rsqrt(tl.sum(y * y) / WIDTH + eps)
    if ADD:
        y += tl.load(out + row * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, y, inside)


def normalise(
    x: Tensor, norm: Norm | None, out: Tensor, rows: Tensor | None = None, add: bool = False
) -> None:
    """out = norm(x[rows]), or out += that."""
    count, width = out.shape
    block = block_for(width)
    normalise_kernel[(count,)](
        x,
        rows,
        norm.weight if norm else None,
        out,
        eps=float(norm.eps) if norm else 0.0,
        WIDTH=width,
        BLOCK=block,
        ADD=add,
        num_warps=warps_for(block),
    )


@triton.jit
def layer_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    y = tl.load(x + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    y = tl.where(inside, y - tl.sum(y) / WIDTH, 0.0)
    y *= tl.load(weight + columns, inside, 0.0) * tl.rsqrt(tl.sum(y * y) / WIDTH + eps)
    tl.store(out + row * WIDTH + columns, y + tl.load(bias + columns, inside), inside)


def layer_norm(x: Tensor, norm: LayerNorm, out: Tensor) -> None:
    count, width = out.shape
    block = block_for(width)
    layer_norm_kernel[(count,)](
        x,
        norm.weight,
        norm.bias,
        out,
        eps=float(norm.eps),
        WIDTH=width,
        BLOCK=block,
        num_warps=warps_for(block),
    )


@triton.jit
def activate(y: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "gelu":
        share = 0.5 + 0.5 * tl.erf(y * SQRT_HALF)
    elif FUNCTION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z), where z = sqrt(2 / pi) * (y + 0.044715 * y**3).
        share = tl.sigmoid(1.5957691216 * (y + 0.044715 * y * y * y))
    else:
        share = tl.sigmoid(y)
    return y * share


@triton.jit
def clamped_gate(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, ALPHA: tl.constexpr) -> tl.tensor:
    # Unlike tl.minimum, a comparison keeps NaN.
    gate = tl.where(gate > LIMIT, LIMIT, gate)
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return gate * tl.sigmoid(ALPHA * gate) * (up + 1)


@triton.jit
def add_up(
    parts: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    total = tl.load(parts + columns, inside).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(parts + split * OUTPUTS + columns, inside)
    if bias is not None:
        total += tl.load(bias + columns, inside)
    return total


@triton.jit
def finish_kernel(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    scale: float,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    GATE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
    LIMIT: tl.constexpr = None,  # with ALPHA, a clamped gate in the place of GATE
    ALPHA: tl.constexpr = None,
) -> None:
    WIDTH: tl.constexpr = OUTPUTS if GATE is None else OUTPUTS // 2
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    parts += row * (SPLITS * OUTPUTS)
    y = add_up(parts, bias, columns, inside, OUTPUTS, SPLITS)
    if GATE is not None:
        up = add_up(parts, bias, WIDTH + columns, inside, OUTPUTS, SPLITS)
        y = activate(y, GATE) * up if LIMIT is None else clamped_gate(y, up, LIMIT, ALPHA)
    if ACTIVATION is not None:
        y = activate(y, ACTIVATION)
    y *= scale
    if ADD:
        y += tl.load(out + row * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, y, inside)


def finish(
    parts: Tensor,
    matrix: Matrix,
    out: Tensor,
    scale: float = 1.0,
    add: bool = False,
    activation: Activation | None = None,
    clamp: ClampedGate | None = None,
) -> None:
    """out = scale * f(the sum of a [rows, splits, outputs] product + bias), or out += that.

    f is the matrix's gate, which `clamp` replaces, or the activation.
    """
    rows, splits, outputs = parts.shape
    finish_kernel[rows, ceil_div(out.shape[1], FINISH_BLOCK)](
        parts,
        matrix.bias,
        out,
        scale=float(scale),
        OUTPUTS=outputs,
        SPLITS=splits,
        GATE=matrix.gate,
        ACTIVATION=activation,
        ADD=add,
        BLOCK=FINISH_BLOCK,
        LIMIT=float(clamp.limit) if clamp else None,
        ALPHA=float(clamp.alpha) if clamp else None,
    )
