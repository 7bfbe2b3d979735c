"""The smallest operations of a decode step, in the default model's shapes, still reach most of 64 threads."""

import pytest
import torch

from tests.kernels.test_attention import attend_in_steps, int32, make_attention
from tests.kernels.test_delta import make_rule, run_steps
from tests.kernels.test_linear import product
from tokometer_kernels.cpu import CpuKernels
from tokometer_kernels.interface import PAGE_SIZE, Attention, Batch


@pytest.fixture(scope="module")
def many():
    return CpuKernels(threads=64)


def busy_threads(census):
    return len([items for items in census.items if items])


@pytest.mark.parametrize(("inputs", "items"), [(960, 60), (2560, 150)])
def test_thirty_panels_are_shared_by_their_slices(many, inputs, items):
    matrix = many.pack(torch.randn(960, inputs).bfloat16())
    census = many.census(lambda: product(many, torch.randn(1, inputs), matrix))
    assert sum(census.items) == items + 1  # and one to stage the row
    assert busy_threads(census) == min(items, 64)
    assert [len([share for share in loop if share]) for loop in census.seconds] == [1, min(items, 64)]


def test_a_product_whose_slices_sums_would_take_much_memory_is_not_split(many):
    panels, slices = 200, 32
    matrix = many.pack(torch.zeros(panels * 32, slices * 512, dtype=torch.bfloat16))

    def multiplying_items(rows):
        census = many.census(lambda: product(many, torch.randn(rows, matrix.inputs), matrix))
        return sum(census.items) - rows  # each row is staged by an item of its own

    assert multiplying_items(1) == panels * slices
    assert multiplying_items(48) == panels


def test_five_kv_heads_are_shared_by_their_queries_and_blocks(many):
    attention = make_attention(15, 5, 64, 64)
    qkv = torch.randn(1001, 25 * 64)
    prefill = many.census(lambda: attend_in_steps(many, attention, qkv[:1000], [1000]))
    both = many.census(lambda: attend_in_steps(many, attention, qkv, [1000, 1]))
    decode = [after - before for after, before in zip(both.items, prefill.items, strict=True)]
    assert min(prefill.items) > 4
    assert sum(decode) == 5 + 15 * 4 + 15  # writes to the cache, each query's four blocks, and their merges
    assert max(decode) <= 3


def decode_items(kernels, heads, kv_heads, length):
    """The items of one token's attention, over pages that are all the same one."""
    attention = Attention(heads, kv_heads, 16, rope=torch.empty(length, 0), scale=1)
    table = torch.zeros(1, length // PAGE_SIZE, dtype=torch.int32)
    batch = Batch(int32([]), int32([0, 1]), int32([length]), table, *[int32([])] * 3)
    qkv, out = torch.randn(1, (heads + 2 * kv_heads) * 16), torch.empty(1, heads * 16)
    cache = kernels.new_cache(attention, 1)
    return sum(kernels.census(lambda: kernels.attend(qkv, attention, cache, batch, out)).items)


def test_a_group_of_heads_reads_its_blocks_once():
    assert decode_items(CpuKernels(threads=2), 16, 2, 4096) == 2 + 2 * 16 + 2


def test_a_context_whose_partial_results_would_take_much_memory_is_not_split(many):
    assert decode_items(many, 128, 8, 1 << 17) == 8 + 128


def test_the_delta_rules_heads_are_shared_by_their_strips(many):
    census = many.census(lambda: run_steps(many, make_rule(16, 32, 128, 128, 4), [[(-1, [0])]]))
    assert busy_threads(census) == 64


def test_a_census_ends_with_its_work(many):
    matrix = many.pack(torch.randn(64, 8))
    with pytest.raises(ValueError, match="wrong width"):
        many.census(lambda: product(many, torch.randn(1, 9), matrix))
    assert many.census(lambda: None) == ([0] * 64, [])
