"""Finds out which operations a model asks of its kernels."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from tokometer_kernels.blocks import FLOAT_FORMATS
from tokometer_kernels.interface import (
    Activation,
    Attention,
    Batch,
    DeltaRule,
    Experts,
    Kernels,
    LayerNorm,
    Matrix,
    Norm,
    Sampling,
)
from tokometer_kernels.reference import ReferenceKernels

from .mixers import compare_attention, compare_delta_rule
from .probe import Probe
from .rowwise import (
    compare_decoding,
    compare_embedding,
    compare_mixture,
    compare_norm,
    compare_pointwise,
    compare_product,
    compare_sampling,
)

Comparison = Callable[[Probe], float]  # gives the worst relative error


def with_options(operation: str, **options: object) -> str:
    """The operation's name, and those of the options that are set."""
    words = [name.replace("_", " ") for name, value in options.items() if value]
    return f"{operation} ({', '.join(words)})" if words else operation


class Tracer(ReferenceKernels):
    """Stands in for a back end, computes nothing, and keeps a comparison for each form of operation.

    A form's name says all that tells it from the others. So a model of many like layers has few forms.
    """

    device = "meta"
    asynchronous = True

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.dtype = kernels.dtype
        self.comparisons: dict[str, Comparison] = {}  # by the form's name
        self._kernels = kernels

    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, scale: float = 1.0) -> None:
        self._note(f"the embedding of {self._describe(table)}", partial(compare_embedding, table=table))

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        *,
        rows: Tensor | None = None,
        norm: Norm | None = None,
        scale: float = 1.0,
        add: bool = False,
        activation: Activation | None = None,
    ) -> None:
        gathers = rows is not None
        name = with_options(
            f"the product with {self._describe(matrix)}",
            chosen_rows=gathers,
            norm=norm,
            residual=add,
            logits=out.dtype != self.dtype,
            **{activation or "linear": activation},
        )
        self._note(
            name, lambda probe: compare_product(probe, matrix, norm, activation, add, gathers, out.dtype)
        )

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch, out: Tensor) -> None:
        sees_ahead = batch.horizons is not None
        axes = 0 if batch.positions is None else batch.positions.shape[1]
        name = with_options(
            f"attention of {attention.heads} heads on {attention.kv_heads}, "
            f"{attention.head_dim} wide with {attention.rope.shape[1]} rotated",
            window=attention.window,
            horizons=sees_ahead,
            several_axes=axes,
            query_norm=attention.query_norm,
            key_norm=attention.key_norm,
            value_norm=attention.value_norm,
            gated=attention.gated,
            spread=attention.rope_spread,
            query_scales=attention.query_scales is not None,
            sinks=attention.sinks is not None,
            keys_as_values=attention.keys_as_values,
            shared_cache=attention.queries_only,
        )
        self._note(name, partial(compare_attention, like=attention, sees_ahead=sees_ahead, axes=axes))

    def recur(self, projected: Tensor, rule: DeltaRule, states: Tensor, batch: Batch, out: Tensor) -> None:
        name = f"the delta rule of {rule.value_heads} heads, {rule.key_dim} by {rule.value_dim}"
        self._note(name, partial(compare_delta_rule, like=rule))

    def mix(
        self, x: Tensor, logits: Tensor, experts: Experts, out: Tensor, norm: Norm, scale: float = 1.0
    ) -> None:
        kinds = dict.fromkeys(map(self._describe, (*experts.gate_ups, *experts.downs)))
        name = f"the mixture of {experts.routed} experts of {' and '.join(kinds)}"
        self._note(name, partial(compare_mixture, experts=experts, norm=norm))

    def add_normed(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self._note(f"the norm of {len(norm.weight)}", partial(compare_norm, norm=norm))

    def layer_norm(self, x: Tensor, norm: LayerNorm, out: Tensor) -> None:
        self._note(f"the layer norm of {len(norm.weight)}", partial(compare_norm, norm=norm))

    def clear(self, out: Tensor) -> None:
        self._note_pointwise("clear", out)

    def rescale(self, out: Tensor, scale: float) -> None:
        self._note_pointwise("rescale", out)

    def multiply(self, x: Tensor, out: Tensor) -> None:
        self._note_pointwise("multiply", out)

    def soft_cap(self, out: Tensor, cap: float) -> None:
        self._note_pointwise("soft_cap", out)

    def sample(self, logits: Tensor, settings: Sequence[Sampling]) -> list[int]:
        vocabulary = logits.shape[1]
        self._note(f"sampling from {vocabulary} tokens", partial(compare_sampling, vocabulary=vocabulary))
        return [0] * len(settings)

    def _note(self, name: str, comparison: Comparison) -> None:
        self.comparisons.setdefault(name, comparison)

    def _note_pointwise(self, operation: str, out: Tensor) -> None:
        width = out.shape[1]
        comparison = partial(compare_pointwise, operation=operation, width=width, dtype=out.dtype)
        self._note(f"{operation} on rows of {width}", comparison)

    def _describe(self, matrix: Matrix) -> str:
        """Its quantised formats are noted on the way, so they are compared before anything relies on them."""
        formats = [table.matrix.format for table in self._kernels.tables(matrix)]
        for format in formats:
            if format not in FLOAT_FORMATS.values():
                self._note(f"the decoding of {format}", partial(compare_decoding, format=format))
        shape = f"{matrix.outputs} by {matrix.inputs} weights in {'+'.join(formats)}"
        biased = "" if matrix.bias is None else ", biased"
        gated = ", gated" if matrix.gate else ""
        return shape + biased + gated
