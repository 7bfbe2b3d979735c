"""Picks a token for each row of logits, without sorting them.

A score is a token's log-weight: (logit - the largest logit) / temperature. Each filter is a least score.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Sampling
from ..memory import upload
from .gpu import ROW_ELEMENTS_PER_WARP, block_for, ceil_div

LOWEST_SCORE = tl.constexpr(-128.0)  # its weight is 0 in f32
LARGEST_BLOCK = 8192
# Both are well within f32's range, so neither is rounded to 0 or to infinity.
LEAST_INVERSE_TEMPERATURE = 1e-30
LARGEST_INVERSE_TEMPERATURE = 1e30


@triton.jit
def load_scores(row: tl.tuple, tokens: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    logits, largest, inverse_temperature = row
    scores = (tl.load(logits + tokens, tokens < VOCABULARY, -float("inf")) - largest) * inverse_temperature
    return tl.maximum(scores, LOWEST_SCORE)


@triton.jit
def load_weights(row: tl.tuple, tokens: tl.tensor, least: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    scores = load_scores(row, tokens, VOCABULARY)
    return tl.where(scores >= least, tl.exp(scores), 0.0)


@triton.jit
def total_weight(row: tl.tuple, least: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    totals = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        totals += load_weights(row, first + tl.arange(0, BLOCK), least, VOCABULARY)
    return tl.sum(totals)


@triton.jit
def cut_off(
    row: tl.tuple,
    low: tl.tensor,
    needed: tl.tensor,
    WEIGHTED: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest score, from `low` up, that keeps the needed count or weight of tokens.

    A bisection whose ends jump to scores that occur. High scores lie far apart, so it takes few passes.
    """
    high = 0.0
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        kept = tl.zeros((BLOCK,), tl.float32)
        above = tl.zeros((BLOCK,), tl.float32)
        below = tl.zeros((BLOCK,), tl.float32) + low
        for first in range(0, VOCABULARY, BLOCK):
            scores = load_scores(row, first + tl.arange(0, BLOCK), VOCABULARY)
            keeps = scores >= middle
            kept += tl.where(keeps, tl.exp(scores) if WEIGHTED else 1.0, 0.0)
            above = tl.where(keeps, tl.minimum(above, scores), above)
            below = tl.where(keeps, below, tl.maximum(below, scores))
        if tl.sum(kept) >= needed:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def draw_token(
    row: tl.tuple,
    least: tl.tensor,
    draw: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The last token with any weight that starts at or before the draw, however the sums were rounded."""
    left = draw * total_weight(row, least, VOCABULARY, BLOCK)
    lanes = tl.arange(0, BLOCK)
    block = 0
    left_in_block = 0.0
    for first in range(0, VOCABULARY, BLOCK):
        weight = tl.sum(load_weights(row, first + lanes, least, VOCABULARY))
        reached = (weight > 0) & (left >= 0)
        block = tl.where(reached, first, block)
        left_in_block = tl.where(reached, left, left_in_block)
        left -= weight
    weights = load_weights(row, block + lanes, least, VOCABULARY)
    reached_tokens = (weights > 0) & (tl.cumsum(weights, 0) - weights <= left_in_block)
    first_kept = tl.min(tl.where(weights > 0, lanes, BLOCK))
    return block + tl.max(tl.where(reached_tokens, lanes, first_kept))


@triton.jit
def sample_kernel(
    logits: tl.tensor, settings: tl.tensor, out: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    SETTINGS: tl.constexpr = 5  # for each row, in the order that `encode` gives them
    logits += tl.program_id(0).to(tl.int64) * VOCABULARY
    settings += tl.program_id(0) * SETTINGS
    inverse_temperature = tl.load(settings)
    top_k = tl.load(settings + 1)
    top_p = tl.load(settings + 2)
    least_score = tl.load(settings + 3)
    draw = tl.load(settings + 4)

    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    best_tokens = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        x = tl.load(logits + tokens, tokens < VOCABULARY, -float("inf"))
        x = tl.where(x == x, x, float("inf"))  # NaN becomes +inf, so that one test finds both
        best, best_tokens = tl.maximum(best, x), tl.where(x > best, tokens, best_tokens)
    largest = tl.max(best)
    token = tl.min(tl.where(best == largest, best_tokens, VOCABULARY))

    if tl.abs(largest) == float("inf"):
        token = -1
    elif inverse_temperature > 0:
        row = (logits, largest, inverse_temperature)
        least = tl.full((), LOWEST_SCORE, tl.float32)
        if top_k > 0:
            least = cut_off(row, least, top_k, WEIGHTED=False, VOCABULARY=VOCABULARY, BLOCK=BLOCK)
        if top_p < 1:
            needed = top_p * total_weight(row, least, VOCABULARY, BLOCK)
            least = cut_off(row, least, needed, WEIGHTED=True, VOCABULARY=VOCABULARY, BLOCK=BLOCK)
        token = draw_token(row, tl.maximum(least, least_score), draw, VOCABULARY, BLOCK)
    tl.store(out + tl.program_id(0), token)


def encode(sampling: Sampling, vocabulary: int) -> tuple[float, ...]:
    """The five numbers that the kernel reads for a row. An inverse temperature of 0 means greedy."""
    temperature, top_k, top_p, min_p, draw = sampling
    inverse_temperature = 0.0
    if temperature:
        inverse_temperature = max(1 / temperature, LEAST_INVERSE_TEMPERATURE)
        inverse_temperature = min(inverse_temperature, LARGEST_INVERSE_TEMPERATURE)
    if top_k >= vocabulary:
        top_k = 0  # keeps all, with no search
    least_score = math.log(min_p) if min_p else LOWEST_SCORE.value
    return inverse_temperature, top_k, top_p, least_score, draw


def sample(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    rows, vocabulary = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    numbers = torch.tensor([encode(sampling, vocabulary) for sampling in settings], dtype=torch.float32)
    block = min(LARGEST_BLOCK, block_for(vocabulary))
    sample_kernel[(rows,)](
        logits,
        upload(numbers, logits.device),
        out,
        VOCABULARY=vocabulary,
        BLOCK=block,
        num_warps=ceil_div(block, ROW_ELEMENTS_PER_WARP),
    )
    return out
