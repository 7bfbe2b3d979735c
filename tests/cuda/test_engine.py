from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from triton.runtime import KernelInterface

from tests.cuda.architectures import GPUS
from tests.cuda.models import LARGEST_DIVERGENCE, MODELS, SMALL, always_drafting, divergence, load
from tests.support.checkpoints import QWEN_EXPERTS, random_model, save
from tests.support.engines import Bench, order
from tests.support.gguf import as_gguf, quantise
from tokometer.engine import startup
from tokometer.engine.device_runner import buckets
from tokometer.engine.grammar import Grammars
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.formats import open_weights
from tokometer.models.loader import Loader
from tokometer.sampling import ReasoningBudget
from tokometer.settings import EngineSettings
from tokometer_kernels.cuda.backend import CudaKernels


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(random_model(num_hidden_layers=1, **SMALL), tmp_path_factory.mktemp("dense"))


@pytest.mark.parametrize(("name", "graphs"), [*((name, True) for name in MODELS), ("dense", False)])
def test_a_model_matches_transformers(kernels, tmp_path, name, graphs):
    assert divergence(kernels.gpu, name, tmp_path, graphs) < LARGEST_DIVERGENCE


@pytest.mark.parametrize("name", MODELS)
def test_a_forward_pass_stays_on_the_device_and_reads_nothing_back(tmp_path, name):
    """Tensors on PyTorch's meta device have no values, so a read, which would break a graph, raises."""
    model_type, shape, dtype, quantize = MODELS[name]
    devices, kernels = set(), CudaKernels(GPUS["sm_90"], dtype)

    def launch(*arguments, **_):
        devices.update(each.device.type for each in arguments if isinstance(each, torch.Tensor))

    model = load(kernels, save(random_model(model_type, **shape), tmp_path), quantize)
    with patch.object(KernelInterface, "__getitem__", lambda *_: launch), patch.object(kernels, "sample"):
        Bench(model).engine.warm_up()
    assert devices == {"meta"}


def test_a_gguf_file_of_mixed_types_matches_transformers_and_stays_small(kernels, tmp_path):
    shape = {"num_hidden_layers": 1, "hidden_size": 128, "head_dim": 64, "moe_intermediate_size": 128}
    every_expert = {"num_experts": 2, "num_experts_per_tok": 2}  # so that no rounding changes the choice
    reference = random_model("qwen3_moe", **SMALL | QWEN_EXPERTS | shape | every_expert)
    block_rows = quantise(reference, ["q8_0", "q4_0", "q5_1", "iq4_nl", "mxfp4"])
    path = as_gguf(reference, block_rows=block_rows).save(tmp_path / "model.gguf")
    config = read_checkpoint(path).config
    model = Loader(config, open_weights(path, config), kernels, quantize=None).decoder()
    assert model.weight_bytes < 1.1 * path.stat().st_size
    bench = Bench(model, 16, max_batch=1, prefill_chunk=16)
    assert bench.divergence(reference, [list(range(7))], 2) < LARGEST_DIVERGENCE


def test_a_graph_wastes_few_rows():
    assert buckets(70) == [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 70]
    assert all(larger - smaller <= max(8, smaller / 8) for smaller, larger in pairwise(buckets(2048)))
    assert len(buckets(2048)) < 64


def test_each_step_waits_once_before_its_clock_stops(kernels, folder):
    """Also a chunk of prefill that samples nothing, and a step that accepts drafts."""
    events = []

    def noting(name, action):
        return lambda *arguments: events.append(name) or action(*arguments)

    bench = Bench(load(kernels, folder), max_batch=1, prefill_chunk=8, speculate=True)
    with (
        patch.object(kernels, "sample", noting("wait", kernels.sample)),
        patch.object(kernels, "synchronize", noting("wait", kernels.synchronize)),
        patch.object(bench.engine, "_clock", noting("clock", bench.engine._clock)),
        patch("tokometer.engine.drafting.ngrams.NgramLookup.propose", lambda *_: []),
    ):
        [plain] = bench.tokens(order(0, range(10), 5, temperature=1, seed=3))
        events.clear()
        # The first draft is right twice and then wrong.
        with patch(
            "tokometer.engine.drafting.ngrams.NgramLookup.propose",
            side_effect=[[*plain[1:3], 299 - plain[3]], []],
        ):
            [steps] = bench.run(order(0, range(10), 5, temperature=1, seed=3))
    assert [step.tokens for step in steps] == [[], plain[:1], plain[1:4], plain[4:]]
    assert events == ["clock", "wait", "clock"] * 4


def test_a_draft_is_sampled_again_once_its_logits_depend_on_the_token_before(kernels, folder):
    model = load(kernels, folder)
    [plain] = Bench(model, max_batch=1).tokens(order(0, [1, 2], 4))
    assert len(set(plain)) == 4
    with patch("tokometer.engine.drafting.ngrams.NgramLookup.propose", return_value=plain[1:3]):
        budget = ReasoningBudget(0, plain[1], 299)
        [steps] = Bench(model, max_batch=1, speculate=True).run(order(0, [1, 2], 3, reasoning_budget=budget))
    assert [step.tokens for step in steps] == [plain[:1], [plain[1], 299]]


def test_start_up_warms_up_and_then_follows_penalties_and_a_grammar(kernels, folder):
    checkpoint, reports = read_checkpoint(folder), []
    settings = EngineSettings(max_batch=1, prefill_chunk=2, kv_cache_tokens=256)
    tokenizer_json = checkpoint.tokenizer.backend_tokenizer.to_str()
    grammars = Grammars(tokenizer_json, checkpoint.config.vocabulary, checkpoint.stop_tokens)
    engine_config = startup.EngineConfig(folder, checkpoint.config, grammars, settings)
    with (
        patch.object(startup, "select_kernels", return_value=kernels),
        patch.object(kernels, "embed", wraps=kernels.embed) as embed,
    ):
        engine, facts = startup.start_engine(engine_config, reports.append, lambda _: None)
    assert {1, 2, 4, 8, 14} <= {len(call.args[1]) for call in embed.call_args_list}
    assert (facts.weights, facts.ctx, reports) == ("bf16", 256, [])
    assert min(facts.peak_bytes_per_second, facts.peak_operations_per_second) > 0
    assert (facts.vram_bytes > 0, facts.gpu_uuid.startswith("GPU-")) == (kernels.device == "cuda",) * 2

    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "logit_bias": {5: 1.0}}
    engine.submit(order(0, [1], 2, grammar='start: "ok"', **penalties))
    while engine.busy:
        engine.step()
    tokens = [token for report in reports for step in report.progress for token in step.tokens]
    assert checkpoint.tokenizer.decode(tokens) == "ok"


def test_a_model_drafts_on_the_device(kernels, folder):
    model = load(kernels, folder)
    orders = [order(0, [1, 2], 4)]
    with always_drafting():
        [steps] = Bench(model, max_batch=1, drafter=model, graphs=False).run(*orders)
    [plain] = Bench(model, max_batch=1, graphs=False).tokens(*orders)
    assert [step.tokens for step in steps] == [plain[:1], plain[1:]]
