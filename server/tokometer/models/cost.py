"""The bytes that a step must read and the operations that it must compute, from the model's shapes."""

from collections import Counter
from collections.abc import Iterable, Sequence

from tokometer_kernels.interface import Matrix

from .decoder import Decoder, ExpertsBlock

MULTIPLY_ADD = 2  # operations
MATRICES_PER_EXPERT = 2
# Each element of a recurrent state is decayed, then read with the key, corrected and read with the query.
STATE_OPERATIONS = 1 + 3 * MULTIPLY_ADD


def visible_pairs(length: int, window: int) -> int:
    """How many keys the first `length` queries of a sequence see in all."""
    growing = min(length, window)
    return growing * (growing + 1) // 2 + (length - growing) * window


def product_operations(matrices: Iterable[Matrix]) -> int:
    return sum(MULTIPLY_ADD * matrix.outputs * matrix.inputs for matrix in matrices)


class CostModel:
    """Counts the least work that a step needs, whichever kernels run it. Norms and activations are left out.

    A step reads each weight that it uses once, whatever the size of its batch. Each sequence also reads its
    own keys, values and recurrent state.
    """

    def __init__(self, model: Decoder) -> None:
        config = model.config
        every_token: list[Matrix] = []
        routed: list[Matrix] = []
        for block in model.blocks:
            if isinstance(block, ExpertsBlock):
                experts = block.experts
                count = experts.routed  # the shared expert comes last
                every_token += block.router, *experts.gate_ups[count:], *experts.downs[count:]
                routed += *experts.gate_ups[:count], *experts.downs[:count]
            else:
                every_token += block.matrices
        self._step_bytes = sum(matrix.nbytes for matrix in every_token)
        routed_experts = len(routed) // MATRICES_PER_EXPERT
        self._expert_bytes = sum(matrix.nbytes for matrix in routed) // max(1, routed_experts)
        self._state_bytes = config.state_bytes
        self._head = model.head

        self._token_operations = product_operations(every_token)
        if config.experts:
            self._token_operations += (
                product_operations(routed) * config.experts.active // config.experts.count
            )
        if delta := config.delta:
            delta_rule = STATE_OPERATIONS * delta.value_heads * delta.key_dim * delta.value_dim
            convolution = MULTIPLY_ADD * delta.taps * delta.channels
            self._token_operations += (delta_rule + convolution) * config.recurrent_layers

        windows = [layer.window or config.positions for layer in config.layers if not layer.recurrent]
        self._layers_by_window = Counter(windows)
        self._layer_kv_bytes = config.kv_bytes_per_token // max(1, len(windows))
        # Each pair of a query and a key takes two products: the score, and the weighted value.
        self._pair_operations = 2 * MULTIPLY_ADD * config.heads * config.head_dim

    def step(self, spans: Sequence[tuple[int, int]], sampled: int, experts_read: int = 0) -> tuple[int, int]:
        """Bytes and operations to compute these (start, end) spans of sequences and `sampled` logits."""
        bytes_read = self._step_bytes + experts_read * self._expert_bytes
        if sampled:
            bytes_read += self._head.nbytes
        operations = sampled * MULTIPLY_ADD * self._head.outputs * self._head.inputs
        for start, end in spans:
            bytes_read += self._state_bytes if start else 0
            operations += (end - start) * self._token_operations
            for window, layers in self._layers_by_window.items():
                first_visible = max(0, start - window + 1)
                bytes_read += layers * self._layer_kv_bytes * (end - first_visible)
                pairs = visible_pairs(end, window) - visible_pairs(start, window)
                operations += layers * self._pair_operations * pairs
        return bytes_read, operations
