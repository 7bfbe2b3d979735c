"""Small tensors for adjusting a row of logits."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tokometer_kernels.memory import upload


def to_device(numbers: Iterable[float], device: torch.device) -> Tensor:
    return upload(torch.tensor(list(numbers)), device)


def places(tokens: Iterable[int], logits: Tensor) -> Tensor:
    """An index into a row. It leaves out tokens that the tokenizer has and the model lacks."""
    known = [token for token in tokens if 0 <= token < len(logits)]
    return upload(torch.tensor(known, dtype=torch.long), logits.device)
