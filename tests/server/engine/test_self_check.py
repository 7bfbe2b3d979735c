"""The check of a loaded model's kernels: it passes sound ones, and names the operation that is not."""

import inspect
from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import (
    GEMMA4_EXPERTS,
    GEMMA4_SHARED,
    GPT_OSS,
    HYBRID_EXPERTS,
    QWEN_EXPERTS,
    random_model,
    save,
)
from tests.support.embedders import random_network, save_embedder
from tests.support.engines import Bench, order
from tests.support.gguf import as_gguf, quantise
from tests.support.gpu_faults import PretendedGpu
from tokometer.engine.self_check.checks import check_graphs, check_kernels, check_logits, comparisons_for
from tokometer.engine.self_check.probe import LARGEST_ERROR, Mismatch, Probe, relative_error
from tokometer.engine.self_check.rowwise import compare_decoding
from tokometer.engine.startup import load_model
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.formats import open_weights
from tokometer.settings import OFF, EngineSettings
from tokometer_kernels.blocks import BLOCK_FORMATS
from tokometer_kernels.cpu import CpuKernels
from tokometer_kernels.interface import Kernels

MAX_ROWS = 70
# For each operation, a model that has it, and how the check names it.
OPERATIONS = {
    "embed": ("gemma-4", "the embedding"),
    "linear": ("gemma-4", "the embedding"),  # the two bear witness to each other
    "attend": ("gemma-4", "attention"),
    "mix": ("gemma-4", "the mixture"),
    "add_normed": ("gemma-4", "the norm"),
    "clear": ("gemma-4", "clear"),
    "rescale": ("gemma-4", "rescale"),
    "multiply": ("gemma-4", "multiply"),
    "soft_cap": ("gemma-4", "soft_cap"),
    "recur": ("hybrid", "the delta rule"),
    "layer_norm": ("encoder", "the layer norm"),
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    wide = {"hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 128}
    experts = random_model("qwen3_moe", **QWEN_EXPERTS | wide)
    mixed_types = quantise(experts, ["q8_0", "q4_0", "q5_1", "iq4_nl", "mxfp4"])
    return {
        "gemma-4": save(random_model("gemma4_text", **GEMMA4_EXPERTS | GEMMA4_SHARED), folder("gemma")),
        "gpt-oss": save(random_model("gpt_oss", **GPT_OSS), folder("gpt-oss")),
        "hybrid": save(random_model("qwen3_5_moe_text", **HYBRID_EXPERTS), folder("hybrid")),
        "biased": save(random_model(attention_bias=True, mlp_bias=True), folder("biased")),
        "encoder": save_embedder(random_network("bert"), folder("encoder"), {"pooling_mode": "mean"}),
        "gguf": as_gguf(experts, block_rows=mixed_types).save(folder("gguf") / "model.gguf"),
        "slow path": save(random_model("olmo"), folder("slow")),
    }


def load(path, kernels, quantize=None):
    config = read_checkpoint(path).config
    settings = EngineSettings(quantize=quantize, quantize_cache=OFF)
    return load_model(path, config, settings, open_weights(path, config), kernels)


@pytest.mark.parametrize("name", ["gemma-4", "gpt-oss", "hybrid", "biased", "encoder", "gguf", "slow path"])
def test_sound_kernels_pass_with_room_to_spare(paths, name):
    assert check_kernels(load(paths[name], CpuKernels(1)), MAX_ROWS).worst_error < LARGEST_ERROR / 2


@pytest.mark.parametrize("format", ["int8", "int4", *BLOCK_FORMATS])
def test_weights_that_are_decoded_wrongly_are_found_although_the_products_would_agree(format):
    class Misread(CpuKernels):
        def embed(self, table, tokens, out, scale=1.0):
            super().embed(table, tokens, out, scale)
            out[:, 1::2] *= -1

    assert compare_decoding(Probe(CpuKernels(1), 1), format) < LARGEST_ERROR / 2
    assert compare_decoding(Probe(Misread(1), 1), format) > 10 * LARGEST_ERROR


def test_every_operation_of_the_kernels_is_listed_here():
    methods = inspect.getmembers(Kernels, inspect.isfunction)
    assert {name for name, method in methods if "out" in inspect.signature(method).parameters} == set(
        OPERATIONS
    )


def spoiled(operation, only=lambda arguments: True):
    """Kernels whose operation is slightly off in the last row that it writes."""
    sound = getattr(CpuKernels, operation)

    def wrong(*arguments, **options):
        sound(*arguments, **options)
        given = inspect.signature(sound).bind(*arguments, **options).arguments
        if only(given):
            last_row = given["out"][-1]
            last_row += 0.3 * (last_row.square().mean().sqrt() or 1)

    return type("Spoiled", (CpuKernels,), {operation: wrong})(1)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_wrong_operation_is_named(paths, operation):
    model, name = OPERATIONS[operation]
    kernels = spoiled(operation, only=lambda given: operation != "embed" or given.get("scale", 1) != 1)
    with pytest.raises(Mismatch, match=f"^{name}.* differs from the reference"):
        check_kernels(load(paths[model], kernels), MAX_ROWS)


@pytest.mark.parametrize(
    ("only", "name"),
    [
        (lambda given: len(given["out"]) == MAX_ROWS, "the product with 120 by 72"),
        (lambda given: given["matrix"].gate, "biased, gated"),
        (lambda given: given.get("add"), "residual"),
        (lambda given: given.get("rows") is not None, "chosen rows"),
    ],
)
def test_a_fault_in_one_form_of_product_is_found(paths, only, name):
    with pytest.raises(Mismatch, match=name):
        check_kernels(load(paths["biased"], spoiled("linear", only)), MAX_ROWS)


@pytest.mark.parametrize("ignored", [{"top_k": 0}, {"top_p": 1}, {"min_p": 0}, {"temperature": 0}])
def test_a_sampler_that_ignores_a_setting_is_found(paths, ignored):
    class Careless(CpuKernels):
        def sample(self, logits, settings):
            return super().sample(logits, [each._replace(**ignored) for each in settings])

    with pytest.raises(Mismatch, match="sampling from 300 tokens"):
        check_kernels(load(paths["slow path"], Careless(1)), MAX_ROWS)


def test_a_fault_that_only_padding_brings_out_is_found(paths):
    class UpsetByPadding(PretendedGpu):
        def attend(self, qkv, attention, cache, batch, out):
            super().attend(qkv, attention, cache, batch, out)
            if not batch.starts.diff().all():
                out.fill_(torch.nan)

    check_kernels(load(paths["biased"], PretendedGpu()), MAX_ROWS)
    with pytest.raises(Mismatch, match=r"^attention"):
        check_kernels(load(paths["biased"], UpsetByPadding()), MAX_ROWS)


def test_a_model_that_overflows_is_found_although_its_graphs_agree(paths):
    model = load(paths["biased"], PretendedGpu())
    check_logits(Bench(model, max_batch=1).engine.runners[0])
    model.final_norm.weight.fill_(torch.inf)
    runners = Bench(model, max_batch=1).engine.runners
    with pytest.raises(Mismatch, match="logits are not finite"):
        check_logits(runners[0])
    with pytest.raises(Mismatch, match="no finite logits"):
        check_graphs(runners)


@pytest.mark.parametrize("name", ["hybrid", "gpt-oss", "gemma-4"])
def test_trying_the_graphs_of_a_model_and_its_drafter_changes_no_later_answer(paths, name):
    model = load(paths[name], PretendedGpu())
    tried, untried = (Bench(model, max_batch=2, drafter=model) for _ in range(2))
    assert [len(list(runner.try_graphs())) for runner in tried.engine.runners] == [7, 7]
    check_logits(tried.engine.runners[0])
    check_graphs(tried.engine.runners)
    assert tried.tokens(order(0, range(20), 4)) == untried.tokens(order(0, range(20), 4))


def test_like_layers_are_compared_once(paths):
    model = load(paths["biased"], CpuKernels(1))
    assert list(comparisons_for(replace(model, blocks=model.blocks * 9))) == list(comparisons_for(model))


def test_nan_in_a_checkpoint_is_no_fault_of_the_kernels(tiny_folder):
    assert check_kernels(load(tiny_folder, CpuKernels(1)), MAX_ROWS).worst_error < LARGEST_ERROR / 2


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_result_that_is_not_finite_on_one_side_is_the_worst_error(value):
    sound = torch.ones(2, 3)
    spoilt = sound.index_fill(0, torch.tensor([1]), value)
    assert relative_error(spoilt, sound) == relative_error(sound, spoilt) == torch.inf
