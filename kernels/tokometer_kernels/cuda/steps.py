"""How a kernel walks a row of weights: a step at a time, in two groups."""

import triton.language as tl

GROUP = tl.constexpr(64)
STEP = tl.constexpr(128)
