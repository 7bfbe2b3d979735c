from dataclasses import replace

import pytest
import torch

from tests.kernels.test_linear import FORMATS, relative_error, unpack
from tests.support.blocks import random_blocks
from tokometer_kernels.interface import ClampedGate, Experts, Norm
from tokometer_kernels.reference import ReferenceKernels

WIDTH, INNER = 70, [21] * 6 + [50]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("rows", "renormalise", "shared"), [(1, True, False), (5, False, True), (90, True, True)]
)
def test_experts_match_the_reference(kernels, name, rows, renormalise, shared):
    dtype, quantize, tolerance = FORMATS[name]
    gate_ups = [(torch.randn(2 * inner, WIDTH) / 8).to(dtype) for inner in INNER]
    downs = [(torch.randn(WIDTH, inner) / 5).to(dtype) for inner in INNER]
    x, logits, norm = torch.randn(rows, WIDTH), torch.randn(rows, len(INNER)), Norm(torch.randn(WIDTH), 1e-3)

    def run(backend, pack):
        matrices = (
            tuple(pack(weight, "silu") for weight in gate_ups),
            tuple(pack(weight, None) for weight in downs),
        )
        experts, out = (
            Experts(*matrices, 3, renormalise, shared, torch.zeros(1, dtype=torch.int32)),
            x.clone(),
        )
        backend.mix(out, logits, experts, out, norm, scale=0.7)
        return out - x, int(experts.read_count)

    reference = ReferenceKernels()
    ours, read = run(kernels, lambda weight, gate: kernels.pack(weight, None, gate, quantize))
    expected, expected_read = run(
        reference,
        lambda weight, gate: reference.pack(
            unpack(kernels, kernels.pack(weight, quantize=quantize)), None, gate
        ),
    )
    assert relative_error(ours, expected) < 2 * tolerance  # two products in a row
    assert read == expected_read
    assert rows > 1 or read == 3


def random_weight(format, outputs, inputs):
    return torch.randn(outputs, inputs) / 8 if format == "f32" else random_blocks(format, outputs, inputs)


def biased_experts(backend, gate_format, up_format):
    """Four routed experts, of which one has no biases, and a shared one."""
    torch.manual_seed(1)
    gate_ups, downs = [], []
    for biased in (True, False, True, True, True):
        halves = [random_weight(format, 96, 64) for format in (gate_format, up_format)]
        gate_ups.append(backend.pack(halves, torch.randn(192) if biased else None, "silu"))
        downs.append(backend.pack(random_weight(up_format, 64, 96), torch.randn(64) if biased else None))
    return Experts(tuple(gate_ups), tuple(downs), 2, True, True, torch.zeros(1, dtype=torch.int32))


def mixed(backend, experts, x, logits):
    out = torch.zeros_like(x)
    backend.mix(x, logits, experts, out, Norm(torch.ones(x.shape[1]), 1e-3))
    return out


@pytest.mark.parametrize("clamp", [None, ClampedGate(limit=0.8, alpha=1.702)])
@pytest.mark.parametrize(
    ("formats", "tolerance"), [(("f32", "f32"), 1e-5), (("mxfp4", "mxfp4"), 2e-2), (("f32", "mxfp4"), 2e-2)]
)
def test_biased_scaled_and_clamped_experts_match_the_reference(kernels, formats, tolerance, clamp):
    x, logits, scales = torch.randn(23, 64), torch.randn(23, 5), torch.tensor([0.5, 2, -1, 1.3])
    reference = ReferenceKernels()
    ours, exact = (
        replace(biased_experts(each, *formats), scales=scales, clamp=clamp) for each in (kernels, reference)
    )
    together = mixed(kernels, ours, x, logits)
    assert relative_error(together, mixed(reference, exact, x, logits)) < tolerance
    assert torch.equal(mixed(kernels, ours, x[7:8], logits[7:8]), together[7:8])


def test_a_clamped_gate_keeps_nan(kernels):
    experts = replace(biased_experts(kernels, "f32", "f32"), clamp=ClampedGate(7, 1.702))
    x = torch.randn(3, 64)
    x[1, 5] = torch.nan
    assert mixed(kernels, experts, x, torch.randn(3, 5)).isnan().any(dim=1).tolist() == [False, True, False]


def test_a_row_of_nan_logits_spoils_only_itself(kernels):
    matrices = (kernels.pack(torch.randn(8, 4), gate="silu"),) * 5, (kernels.pack(torch.randn(4, 4)),) * 5
    logits, out = torch.randn(3, 5), torch.randn(3, 4)
    logits[1] = torch.nan
    kernels.mix(
        out,
        logits,
        Experts(*matrices, 2, True, False, torch.zeros(1, dtype=torch.int32)),
        out,
        Norm(torch.ones(4), 1e-6),
    )
    assert out.isnan().any(dim=1).tolist() == [False, True, False]


def test_a_normed_addition_matches_the_reference(kernels):
    x, norm, ours, expected = (
        torch.randn(5, 37),
        Norm(torch.randn(37), 0.1),
        torch.ones(5, 37),
        torch.ones(5, 37),
    )
    kernels.add_normed(x, norm, ours)
    ReferenceKernels().add_normed(x, norm, expected)
    torch.testing.assert_close(ours, expected)
