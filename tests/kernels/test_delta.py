from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from tests.kernels.test_attention import int32
from tokometer_kernels.cpu import CpuKernels
from tokometer_kernels.interface import Batch, DeltaRule, Norm
from tokometer_kernels.reference import ReferenceKernels

# For each sequence of each step: the slot to load, and the slot to save after each row.
STEPS = [
    [(-1, [-1] * 20 + [3] + [-1] * 9 + [0]), (-1, [1])],  # a checkpoint on the way
    [(0, [0]), (1, [1, 4, 5]), (3, [-1, 2])],  # in place; drafts; from the checkpoint
    [(4, [4]), (3, [5]), (0, [-1, 1, -1, 0])],  # the accepted draft; the checkpoint again; a detour
    [(1, [1]), (0, [0]), (2, [2])],
]


def make_rule(key_heads, value_heads, key_dim, value_dim, taps):
    conv = torch.randn(taps, 2 * key_heads * key_dim + value_heads * value_dim)
    norm = Norm(torch.randn(value_dim), 1e-3)
    return DeltaRule(
        key_heads,
        value_heads,
        key_dim,
        value_dim,
        conv,
        -torch.rand(value_heads) / 4,
        torch.randn(value_heads),
        norm,
    )


def run_steps(kernels, rule, steps=STEPS):
    generator, outputs = torch.Generator().manual_seed(1), []
    states = kernels.new_states(rule, 6).fill_(torch.nan)
    for step in steps:
        saves = [slot for _, slots in step for slot in slots]
        starts = int32([0, *accumulate(len(slots) for _, slots in step)])
        batch = Batch(int32(saves), starts, *[int32([])] * 3, int32([load for load, _ in step]), int32(saves))
        projected = torch.randn(
            len(saves), rule.conv.shape[1] + rule.value_heads * (rule.value_dim + 2), generator=generator
        )
        outputs.append(torch.empty(len(saves), rule.value_heads * rule.value_dim))
        kernels.recur(projected, rule, states, batch, outputs[-1])
    return torch.cat(outputs)


@pytest.mark.parametrize("shape", [(2, 4, 128, 128, 4), (1, 3, 7, 21, 2), (3, 3, 18, 5, 1)])
@pytest.mark.parametrize("tiled", [False, True])
def test_the_delta_rule_matches_the_reference(kernels, shape, tiled):
    rule = replace(make_rule(*shape), tiled=tiled)
    torch.testing.assert_close(
        run_steps(kernels, rule), run_steps(ReferenceKernels(), rule), atol=2e-4, rtol=1e-3
    )


@pytest.mark.parametrize("shape", [(1, 2, 128, 128, 4), (1, 3, 7, 21, 2)])
def test_a_prompt_of_several_chunks_gives_what_decode_would(kernels, shape):
    rule = make_rule(*shape)
    saves = [-1] * 70 + [3] + [-1] * 33 + [0]
    resumed = [(3, [4]), (0, [5])]
    prefilled = run_steps(kernels, rule, [[(-1, saves)], resumed])
    token_by_token = [[(-1, [max(slot, 0) for slot in saves])], resumed]
    assert torch.equal(prefilled, run_steps(kernels, rule, token_by_token))
    assert torch.equal(
        prefilled, run_steps(CpuKernels(64, kernels.instruction_set), rule, [[(-1, saves)], resumed])
    )
    torch.testing.assert_close(
        prefilled, run_steps(ReferenceKernels(), rule, token_by_token), atol=2e-4, rtol=1e-3
    )


@pytest.mark.parametrize("sequence", [(6, [0]), (0, [6]), (-2, [0]), (0, [0, -1])])
def test_bad_slots_are_refused(kernels, sequence):
    with pytest.raises(ValueError, match="state"):
        run_steps(kernels, make_rule(1, 1, 4, 4, 2), [[sequence]])
