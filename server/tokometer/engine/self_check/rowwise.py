"""Compares the operations that take each row by itself. Each function returns its worst relative error.

The kernels get the model's own weights, and random rows. The reference computes only a few of the rows and
the outputs, from weights that the back end has decoded; `compare_decoding` vouches for those.
"""

from dataclasses import replace
from types import MappingProxyType
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tokometer_kernels.blocks import Blocks, block_size
from tokometer_kernels.interface import Activation, Experts, LayerNorm, Matrix, Norm, Quantization, Sampling

from .probe import COMPARED_OUTPUTS, Probe, moved, relative_error, spread

COMPARED_ROWS = 6
FEW_ROWS = 3  # for an operation that has one form for any number of rows
SCALE = 0.75
DECODED_SHAPE = (16, 512)
ROUNDING_ERRORS = MappingProxyType({"int8": 0.01, "int4": 0.12})  # of quantising normal weights
ORDINARY_WEIGHTS = (1e-3, 1e3)  # these neither overflow fp16 nor lose bits in it
LIKELY_TOKENS = 8
UNLIKELY_LOGIT = -30.0


def compare_decoding(probe: Probe, format: str) -> float:
    """Of weights that are packed here, so that their values are known."""
    outputs, inputs = DECODED_SHAPE
    if format in ROUNDING_ERRORS:
        weights = probe.normal(outputs, inputs)
        decoded = probe.decoded(probe.kernels.pack(weights, quantize=cast(Quantization, format)))
        return max(0.0, relative_error(decoded, weights) - ROUNDING_ERRORS[format])

    block_weights, block_bytes = block_size(format)
    blocks = Blocks(format, probe.integers(256, outputs, inputs // block_weights * block_bytes).byte())
    with np.errstate(all="ignore"):  # random bytes make some scales huge, or NaN
        weights = blocks.float()
    least, most = ORDINARY_WEIGHTS
    ordinary = (least < weights.abs()) & (weights.abs() < most)
    decoded = probe.decoded(probe.kernels.pack(blocks))
    return float((decoded / weights - 1)[ordinary].abs().nan_to_num(torch.inf).max())


def compare_embedding(probe: Probe, table: Matrix) -> float:
    """A lookup is how weights are read back, so the product with the same table bears witness to it."""
    tokens = spread(table.outputs, COMPARED_OUTPUTS)
    rows = probe.filled(len(tokens), table.inputs, torch.nan)
    probe.kernels.embed(table, probe.to_device(tokens.int()), rows, SCALE)
    x = probe.random_rows(COMPARED_ROWS, table.inputs)
    product = probe.filled(COMPARED_ROWS, table.outputs, torch.nan)
    probe.kernels.linear(x.ours, table, product, scale=SCALE)
    return relative_error(product.cpu()[:, tokens].T, rows.cpu().float() @ x.exact.T)


def compare_product(
    probe: Probe,
    matrix: Matrix,
    norm: Norm | None,
    activation: Activation | None,
    add: bool,
    gathers: bool,
    dtype: torch.dtype,
) -> float:
    width = matrix.outputs // 2 if matrix.gate else matrix.outputs
    columns = spread(width, COMPARED_OUTPUTS)
    exact_matrix = probe.exact_matrix(matrix, columns)
    # A residual of another size could hide the product, so the product is added to itself.
    times = 2 if add else 1
    results = []
    expectations = []
    for rows in probe.row_counts:
        x = probe.random_rows(rows, matrix.inputs)
        sources = probe.integers(rows, rows) if gathers else torch.arange(rows)
        picked = probe.to_device(sources) if gathers else None
        out = probe.filled(rows, width, 0 if add else torch.nan, dtype)
        for _ in range(times):
            probe.kernels.linear(
                x.ours, matrix, out, rows=picked, norm=norm, scale=SCALE, add=add, activation=activation
            )
        compared = spread(rows, COMPARED_ROWS)
        expected = torch.empty(len(compared), len(columns))
        probe.reference.linear(
            x.exact[sources[compared]],
            exact_matrix,
            expected,
            norm=moved(norm, "cpu"),
            scale=times * SCALE,
            activation=activation,
        )
        results.append(out[probe.to_device(compared)].cpu()[:, columns])
        expectations.append(expected)
    return relative_error(torch.cat(results), torch.cat(expectations))


def router_logits(probe: Probe, experts: Experts, rows: int, favoured: Tensor) -> Tensor:
    """Each row ranks the favoured experts first, in an order of its own. No two of those tie in 16 bits."""
    logits = -probe.uniform(rows, len(experts.downs))
    logits[:, favoured] = (1 + probe.uniform(rows, len(favoured)).argsort()) / 4
    return logits


def exact_experts(probe: Probe, experts: Experts, favoured: Tensor, columns: Tensor) -> Experts:
    """For the reference. An expert that no row will choose is not read back, but is one zero wide."""
    used = [*favoured.tolist(), *range(experts.routed, len(experts.downs))]
    gate_ups = {number: probe.exact_matrix(experts.gate_ups[number]) for number in used}
    downs = {number: probe.exact_matrix(experts.downs[number], columns) for number in used}
    first = experts.gate_ups[0]
    no_gate_up = probe.reference.pack(torch.zeros(2, first.inputs), gate=first.gate)
    no_down = probe.reference.pack(torch.zeros(len(columns), 1))
    numbers = range(len(experts.downs))
    return replace(
        experts,
        gate_ups=tuple(gate_ups.get(number, no_gate_up) for number in numbers),
        downs=tuple(downs.get(number, no_down) for number in numbers),
        read_count=torch.zeros(1, dtype=torch.int32),
        scales=moved(experts.scales, "cpu"),
    )


def compare_mixture(probe: Probe, experts: Experts, norm: Norm) -> float:
    width = len(norm.weight)
    columns = spread(width, COMPARED_OUTPUTS)
    favoured = spread(experts.routed, experts.active + 1)
    uncounted = replace(experts, read_count=torch.zeros_like(experts.read_count))
    samples = []
    for rows in probe.row_counts:
        x = probe.random_rows(rows, width)
        logits = probe.pair(router_logits(probe, experts, rows, favoured))
        out = probe.filled(rows, width, 0)
        probe.kernels.mix(x.ours, logits.ours, uncounted, out, norm, SCALE)
        compared = spread(rows, COMPARED_ROWS)
        samples.append((x.exact[compared], logits.exact[compared], out.cpu()[compared][:, columns]))
    # In one call, since the reference widens each expert whenever it uses it.
    inputs, choices, results = map(torch.cat, zip(*samples, strict=True))
    expected = torch.zeros(results.shape)
    exact = exact_experts(probe, experts, favoured, columns)
    probe.reference.mix(inputs, choices, exact, expected, moved(norm, "cpu"), SCALE)
    return relative_error(results, expected)


def compare_norm(probe: Probe, norm: Norm | LayerNorm) -> float:
    x = probe.random_rows(FEW_ROWS, len(norm.weight))
    out = probe.random_rows(FEW_ROWS, len(norm.weight))
    if isinstance(norm, Norm):
        probe.kernels.add_normed(x.ours, norm, out.ours)
        probe.reference.add_normed(x.exact, moved(norm, "cpu"), out.exact)
    else:
        probe.kernels.layer_norm(x.ours, norm, out.ours)
        probe.reference.layer_norm(x.exact, moved(norm, "cpu"), out.exact)
    return relative_error(out.ours, out.exact)


def compare_pointwise(probe: Probe, operation: str, width: int, dtype: torch.dtype) -> float:
    """`operation` names a method of the kernels."""
    factors = probe.random_rows(FEW_ROWS, width)
    out = probe.random_rows(FEW_ROWS, width)
    ours = out.ours.to(dtype)
    for kernels, own_factors, rows in (
        (probe.kernels, factors.ours, ours),
        (probe.reference, factors.exact, out.exact),
    ):
        arguments = {"clear": (rows,), "multiply": (own_factors, rows)}.get(operation, (rows, SCALE))
        getattr(kernels, operation)(*arguments)
    return relative_error(ours, out.exact)


def compare_sampling(probe: Probe, vocabulary: int) -> float:
    """The share of tokens that differ. A few are likely, so that no rounding decides a draw or a cut-off."""
    plain = Sampling(temperature=1, top_k=0, top_p=1, min_p=0, draw=0.9)
    settings = [
        plain,
        plain._replace(temperature=0),
        plain._replace(top_k=3),
        plain._replace(top_p=0.5),
        plain._replace(min_p=0.6),
    ]
    likely = spread(vocabulary, LIKELY_TOKENS)
    logits = torch.full((len(settings), vocabulary), UNLIKELY_LOGIT)
    logits[:, likely] = -torch.arange(len(likely)).roll(2) / 4
    ours = probe.kernels.sample(probe.to_device(logits), settings)
    expected = probe.reference.sample(logits, settings)
    return sum(own != other for own, other in zip(ours, expected, strict=True)) / len(settings)
