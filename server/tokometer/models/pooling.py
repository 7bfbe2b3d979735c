"""Makes one vector of an input's final hidden states."""

import torch
from torch import Tensor
from torch.nn import functional

from .config import Pooling, PoolingMode


def pooled(states: Tensor, mode: PoolingMode) -> Tensor:
    """`states` is [tokens, width]."""
    match mode:
        case "cls":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return states.amax(0)
        case "mean":
            return states.mean(0)
        case "mean_sqrt_len_tokens":
            return states.sum(0) * float(len(states) ** -0.5)
        case "weightedmean":
            weights = torch.arange(1, len(states) + 1, dtype=states.dtype, device=states.device)
            return weights @ states / weights.sum()


def pool(inputs: list[Tensor], pooling: Pooling) -> Tensor:
    """A row for each input."""
    parts = [torch.stack([pooled(states, mode) for states in inputs]) for mode in pooling.modes]
    vectors = torch.cat(parts, dim=1)
    if pooling.normalise:
        vectors = functional.normalize(vectors)
    return vectors[:, : pooling.most_dimensions]
