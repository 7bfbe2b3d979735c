"""Quantised safetensors checkpoints give the logits of the floats that they stand for."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import HYBRID_EXPERTS, random_model, save
from tests.support.engines import Bench, load
from tests.support.quantized import METHODS, PROJECTIONS, Mxfp4, quantize, write
from tests.support.server import serving
from tokometer.errors import StartupError
from tokometer.models.fallback import FallbackModel

PROMPTS = [list(range(30)), list(range(100, 111))]
WHOLE_BLOCKS = {"hidden_size": 192, "intermediate_size": 160}
# With every expert active, no rounding can change which are picked.
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 4}
GRANITE = MIXTRAL | {"attention_multiplier": 0.2}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 5, "moe_intermediate_size": 64}
HYBRID = HYBRID_EXPERTS | EXPERTS | {"shared_expert_intermediate_size": 64, "linear_value_head_dim": 24}
NOT_OUR_ACTIVATION = {"hidden_act": "relu"}  # sends any family to the slow path
KINDS = ["fp8-block", "int4-asymmetric-64", "mxfp4"]
# The kernels round activations to eight bits. Scales in the wrong place give 0.1 or more.
KERNELS_DIVERGENCE = 3e-3
SENSITIVE_DIVERGENCE = 1e-2  # random experts and recurrent states magnify the rounding
EXACT_DIVERGENCE = 1e-5


def twins(folder, method, model_type, targets=PROJECTIONS, **overrides):
    """A quantised checkpoint, and transformers' model of the same values."""
    path = save(random_model(model_type, **WHOLE_BLOCKS | overrides), folder / "quantized")
    quantize(path, folder / "twin", method, targets)
    return path, AutoModelForCausalLM.from_pretrained(folder / "twin", dtype=torch.float32)


def divergence(model, twin):
    return Bench(model).divergence(twin, PROMPTS, 6)


def assert_matches(path, twin, case):
    assert divergence(load(path)[1], twin) < SENSITIVE_DIVERGENCE
    if not case.startswith("fp8"):  # whose weights are rounded too
        assert divergence(load(path, instruction_set="reference")[1], twin) < EXACT_DIVERGENCE


@pytest.mark.parametrize("case", METHODS)
def test_a_dense_model(tmp_path, caplog, case):
    path, twin = twins(tmp_path, METHODS[case], "qwen2")
    _, model = load(path)
    assert divergence(model, twin) < KERNELS_DIVERGENCE
    assert model.weight_bytes < 1.15 * (path / "model.safetensors").stat().st_size
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("case", KINDS)
@pytest.mark.parametrize(
    ("model_type", "overrides"), [("qwen3_moe", EXPERTS), ("mixtral", MIXTRAL), ("granitemoe", GRANITE)]
)
def test_a_mixture_of_experts(tmp_path, case, model_type, overrides):
    path, twin = twins(tmp_path, METHODS[case], model_type, **overrides)
    assert_matches(path, twin, case)


@pytest.mark.parametrize("case", KINDS)
@pytest.mark.parametrize(
    ("model_type", "targets", "overrides"),
    [
        ("llama", r"(k|up|down)_proj\.weight", {}),
        ("llama", r"embed_tokens|lm_head", {"tie_word_embeddings": False}),
        ("llama", r"embed_tokens", {"tie_word_embeddings": True}),
        ("qwen3_moe", r"mlp\.gate\.|experts\.[0-2]\.", EXPERTS),
        ("qwen3_5_moe_text", r"(_qkv|_z|[qk]_proj|out_proj|experts\..*)\.weight", HYBRID),
    ],
    ids=["part of a product", "vocabulary", "tied", "router and some experts", "hybrid"],
)
def test_any_modules_may_be_left_as_floats(tmp_path, case, model_type, targets, overrides):
    path, twin = twins(tmp_path, METHODS[case], model_type, targets, **overrides)
    assert_matches(path, twin, case)


def test_rows_that_are_not_whole_blocks(tmp_path):
    path, twin = twins(tmp_path, METHODS["fp8-block"], "llama", intermediate_size=100)
    assert divergence(load(path)[1], twin) < KERNELS_DIVERGENCE


@pytest.mark.parametrize("case", KINDS)
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gemma2", {"head_dim": 32}),
        ("phi3", NOT_OUR_ACTIVATION),
        ("olmoe", {"num_experts": 12, "num_experts_per_tok": 2}),
    ],
)
def test_the_fallback_gets_the_exact_values(tmp_path, caplog, case, model_type, overrides):
    path, twin = twins(tmp_path, METHODS[case], model_type, **overrides)
    _, model = load(path)
    assert isinstance(model, FallbackModel)
    assert divergence(model, twin) < EXACT_DIVERGENCE
    assert "unused" not in caplog.text


def test_the_fallback_reads_gpt_oss_as_it_is_published(tmp_path):
    square = {"intermediate_size": WHOLE_BLOCKS["hidden_size"]}  # as published, so no shape shows a mistake
    shape = MIXTRAL | square | NOT_OUR_ACTIVATION
    path, twin = twins(tmp_path, Mxfp4(gpt_oss=True), "gpt_oss", r"experts\.\w+_proj$", **shape)
    assert divergence(load(path)[1], twin) < EXACT_DIVERGENCE


@pytest.mark.parametrize("module", ["self_attn.o_proj", "mlp.experts.1.up_proj"])
def test_the_fallback_names_a_damaged_tensor(tmp_path, module):
    method = METHODS["fp8-block"]
    path, _ = twins(tmp_path, method, "olmoe", num_experts=4, num_experts_per_tok=2)
    tensors = load_file(path / "model.safetensors")
    name = f"model.layers.1.{module}.weight"
    tensors[f"{name}_scale_inv"][0, 0] = torch.nan
    with pytest.raises(StartupError, match=rf"\A{name} has .* not a number.*\Z"):
        load(write(path, tensors, method.config))


def test_the_fallback_never_takes_levels_for_weights(tmp_path):
    path, _ = twins(tmp_path, METHODS["fp8-tensor"], "phi3", **NOT_OUR_ACTIVATION)
    tensors = load_file(path / "model.safetensors")
    with pytest.raises(StartupError, match=r"config\.json names no such quantisation"):
        load(write(tmp_path / "twin", tensors, None))


def test_the_server_reports_the_recipe(tmp_path):
    path, _ = twins(tmp_path, METHODS["fp8-block"], "llama")
    with serving(path) as server:
        assert server.complete([1, 2, 3], max_tokens=4).status_code == 200
        assert 'weights="fp8"' in server.http.get("/metrics").text
