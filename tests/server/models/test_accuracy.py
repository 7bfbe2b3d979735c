"""A real model against transformers in fp32, along each path that a sequence can take."""

from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import SMOL
from tests.support.engines import Bench, load
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.formats import open_weights
from tokometer.models.hub import locate
from tokometer.models.loader import Loader, quantization_of
from tokometer_kernels.cpu import instruction_sets
from tokometer_kernels.select import select_kernels

LIMIT = 0.001


@pytest.fixture(scope="module")
def loaded():
    return load(locate(SMOL))


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(locate(SMOL), dtype=torch.float32)


@pytest.fixture(scope="module")
def prompts(loaded):
    lengths = {"execmodel": 75, "objects": 46, "naming": 61}
    return [loaded[0].tokenizer.encode(topics[topic][:2000])[:length] for topic, length in lengths.items()]


def test_alone_and_after_a_prefix_hit(loaded, reference, prompts):
    bench = Bench(loaded[1])
    assert bench.divergence(reference, prompts[:1], 16) < LIMIT
    assert bench.divergence(reference, [prompts[0] + prompts[1]], 16) < LIMIT
    assert bench.cached_tokens == 64


@pytest.mark.parametrize("prefill_chunk", [512, 13], ids=["batched", "chunked"])
def test_together(loaded, reference, prompts, prefill_chunk):
    assert Bench(loaded[1], prefill_chunk=prefill_chunk).divergence(reference, prompts, 10) < LIMIT


def test_after_preemption(loaded, reference, prompts):
    bench = Bench(loaded[1], pages=8)
    assert bench.divergence(reference, prompts[:2], 24) < LIMIT
    assert bench.preemptions > 0


@pytest.mark.parametrize("instruction_set", sorted({"avx2", "portable"} & set(instruction_sets())))
def test_other_instruction_sets(reference, prompts, instruction_set):
    _, model = load(locate(SMOL), instruction_set=instruction_set)
    assert Bench(model).divergence(reference, prompts[1:2], 8) < LIMIT


def test_an_int8_cache(reference, prompts):
    path = locate(SMOL)
    config = replace(read_checkpoint(path).config, cache_format="int8")
    model = Loader(config, open_weights(path, config), select_kernels(2), quantize=None).decoder()
    assert model.blocks[0].mixer.cache_format == "int8"
    assert Bench(model).divergence(reference, prompts, 16) < LIMIT


@pytest.mark.parametrize(
    "tensor",
    [
        "mlp.down_proj.weight",
        "mlp.experts.down_proj",
        "block_sparse_moe.experts.3.w2.weight",
        "shared_mlp.output_linear.weight",
    ],
)
def test_int4_leaves_the_outer_layers_down_projections_at_int8(tensor):
    formats = [quantization_of(f"model.layers.{layer}.{tensor}", "int4", layers=24) for layer in range(24)]
    assert formats == ["int8"] * 3 + ["int4"] * 19 + ["int8"] * 2
    assert quantization_of(f"model.layers.0.{tensor}", None, layers=24) is None
    assert quantization_of("model.layers.0.mlp.up_proj.weight", "int4", layers=24) == "int4"


@pytest.mark.parametrize(("quantize", "limit"), [("int8", 0.004), ("int4", 0.13)])
def test_quantised(reference, prompts, quantize, limit):
    assert Bench(load(locate(SMOL), quantize)[1]).divergence(reference, prompts, 16) < limit
