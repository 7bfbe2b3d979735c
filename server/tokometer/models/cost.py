"""The bytes that a step must read and the operations that it must compute, from the model's shapes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tokometer_kernels.interface import Matrix

MULTIPLY_ADD = 2  # operations


def visible_pairs(length: int, window: int) -> int:
    """How many keys the first `length` queries of a causal sequence see in all."""
    growing = min(length, window)
    return growing * (growing + 1) // 2 + (length - growing) * window


def product_operations(matrices: Iterable[Matrix]) -> int:
    return sum(MULTIPLY_ADD * matrix.outputs * matrix.inputs for matrix in matrices)


class AttentionCost(NamedTuple):
    """One layer's attention, whose cost grows with the context."""

    kv_bytes: int  # for each token
    pair_operations: int  # for each pair of a query and a key
    window: int | None = None
    causal: bool = True

    def of_span(self, start: int, end: int) -> tuple[int, int]:
        """The bytes and operations for the queries from `start` to `end` of one sequence."""
        window = self.window or end
        rows = end - start
        keys = end - max(0, start - window + 1)
        pairs = visible_pairs(end, window) - visible_pairs(start, window) if self.causal else rows * end
        return keys * self.kv_bytes, pairs * self.pair_operations


@dataclass(frozen=True)
class BlockCost:
    """The least work that one block needs."""

    matrices: tuple[Matrix, ...]  # every step reads these, and multiplies every token by them
    token_operations: int = 0  # beside those products
    state_bytes: int = 0  # a sequence reads these, unless it is at its start
    attention: AttentionCost | None = None
    expert_bytes: int = 0  # of one routed expert, which is read only if a token picks it
    experts_per_token: int = 0


class Costed(Protocol):
    @property
    def block_costs(self) -> list[BlockCost]: ...

    @property
    def head(self) -> Matrix | None: ...


class CostModel:
    """Counts the least work that a step needs, whichever kernels run it. Norms and activations are left out.

    A step reads each weight that it uses once, whatever the size of its batch. Each sequence also reads its
    own keys, values and recurrent state.
    """

    def __init__(self, model: Costed) -> None:
        blocks = model.block_costs
        every_token = [matrix for block in blocks for matrix in block.matrices]
        expert_sizes = [block.expert_bytes for block in blocks if block.expert_bytes]
        head = [model.head] if model.head else []
        self.experts_per_token = sum(block.experts_per_token for block in blocks)
        self._step_bytes = sum(matrix.nbytes for matrix in every_token)
        self._expert_bytes = sum(expert_sizes) // max(1, len(expert_sizes))
        self._state_bytes = sum(block.state_bytes for block in blocks)
        self._token_operations = product_operations(every_token)
        self._token_operations += sum(block.token_operations for block in blocks)
        self._attention_layers = Counter(block.attention for block in blocks if block.attention)
        self._head_bytes = sum(matrix.nbytes for matrix in head)
        self._head_operations = product_operations(head)

    def step(self, spans: Sequence[tuple[int, int]], sampled: int, experts_read: int = 0) -> tuple[int, int]:
        """Bytes and operations to compute these (start, end) spans of sequences and `sampled` logits."""
        bytes_read = self._step_bytes + experts_read * self._expert_bytes
        if sampled:
            bytes_read += self._head_bytes
        operations = sampled * self._head_operations
        for start, end in spans:
            bytes_read += self._state_bytes if start else 0
            operations += (end - start) * self._token_operations
            for attention, layers in self._attention_layers.items():
                layer_bytes, layer_operations = attention.of_span(start, end)
                bytes_read += layers * layer_bytes
                operations += layers * layer_operations
        return bytes_read, operations
