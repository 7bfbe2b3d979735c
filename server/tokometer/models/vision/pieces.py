"""Cuts a PyTorch model's long operations into short ones, so that a CPU can pause between them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..cost import MULTIPLY_ADD

PIECE_OPERATIONS = 4e9  # a few hundredths of a second on two cores
LEAST_PIECE_ROWS = 64  # with fewer, a product would wait for memory


def piece_rows(row_operations: int, piece_operations: float) -> int:
    return max(LEAST_PIECE_ROWS, int(piece_operations // row_operations))


class InPieces(TorchFunctionMode):
    """Calls `pause` before each operation, and each piece of a product or an attention. Results are the same.

    One layer of a tower can take ten seconds. A product's weights are widened to its input's floats here.
    """

    def __init__(self, pause: Callable[[], None], piece_operations: float = PIECE_OPERATIONS) -> None:
        super().__init__()
        self._pause = pause
        self._piece_operations = piece_operations

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._pause()
        if func is functional.linear:
            func = self._linear
        elif func is functional.scaled_dot_product_attention:
            func = self._attention
        return func(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = weight.to(input.dtype)
        rows = input.reshape(-1, weight.shape[1])
        out = rows.new_empty(len(rows), len(weight))
        size = piece_rows(MULTIPLY_ADD * weight.numel(), self._piece_operations)
        for piece, result in zip(rows.split(size), out.split(size), strict=True):
            self._pause()
            if bias is None:
                torch.mm(piece, weight.T, out=result)
            else:
                torch.addmm(bias, piece, weight.T, out=result)
        return out.view(*input.shape[:-1], -1)

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        """The tensors are [batch, heads, tokens, head_dim]."""
        attend = functional.scaled_dot_product_attention
        if options.get("is_causal"):  # a piece's rows would lose their positions
            return attend(query, key, value, attn_mask, **options)
        tokens = query.shape[-2]
        row_operations = 2 * MULTIPLY_ADD * math.prod(key.shape)
        size = piece_rows(row_operations, self._piece_operations)
        mask = None if attn_mask is None else attn_mask.expand(*attn_mask.shape[:-2], tokens, -1)
        pieces = []
        for start in range(0, tokens, size):
            self._pause()
            rows = (..., slice(start, start + size), slice(None))
            pieces.append(attend(query[rows], key, value, None if mask is None else mask[rows], **options))
        return torch.cat(pieces, dim=-2)
