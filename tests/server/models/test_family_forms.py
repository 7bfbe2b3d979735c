"""Gemma 4, gpt-oss, Mistral 3 and Phi in the forms that they are published and served in."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.server.models.test_families import CASES, MINISTRAL3, PIXTRAL, assert_matches, long_rope
from tests.support.checkpoints import (
    GEMMA4,
    GEMMA4_SHARED,
    GPT_OSS,
    START,
    byte_tokenizer,
    random_model,
    randomised,
    save,
)
from tests.support.engines import Bench, load, order
from tests.support.gguf import as_gguf
from tests.support.quantized import Fp8, Mxfp4, quantize, write
from tokometer.engine.loop import UNMEASURED
from tokometer.engine.startup import EngineConfig, gpu_dtype, start_engine
from tokometer.errors import StartupError
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.config import FallbackConfig
from tokometer.models.formats import open_weights
from tokometer.models.loader import Loader
from tokometer.settings import EngineSettings
from tokometer_kernels.cpu import CpuKernels

PROMPTS = [list(range(45)), list(range(100, 111))]
EXACT_DIVERGENCE = 1e-5
INT8_DIVERGENCE = 4e-3  # these two are the limits for a real model, in test_accuracy.py
INT8_CACHE_DIVERGENCE = 1e-3
WHOLE_BLOCKS = {"hidden_size": 96, "intermediate_size": 96}  # gpt-oss's experts are square too
ALL_ACTIVE = {"num_experts_per_tok": 5, "top_k_experts": 7}  # so no rounding can change which are picked
EXPERTS = r"experts\.\w+_proj$"
TINY_TOWER = {"num_hidden_layers": 1, "hidden_size": 16}


def load_with(folder, quantize=None, **changes):
    """With the changes that the engine makes to a config."""
    config = replace(read_checkpoint(folder).config, **changes)
    return Loader(config, open_weights(folder, config), CpuKernels(threads=1), quantize).decoder()


def divergence(model, reference):
    return Bench(model).divergence(reference, PROMPTS, 6)


def edit_config(folder, edit):
    path = folder / "config.json"
    values = json.loads(path.read_text())
    edit(values)
    path.write_text(json.dumps(values))


def with_soft_attention(model):
    """A random query sees little but one key, and any rounding changes which, in transformers too."""
    for name, parameter in model.named_parameters():
        if name.endswith(("q_proj.weight", "q_norm.weight", "qkv_proj.weight")):
            parameter *= 0.25
    return model


def multimodal(model_type, text, **towers):
    config = AutoConfig.for_model(model_type, text_config=text.config.to_dict(), **towers)
    return randomised(AutoModelForImageTextToText.from_config(config))


@pytest.mark.parametrize(
    ("model_type", "shape", "vision", "audio"),
    [
        ("gemma4", GEMMA4_SHARED, TINY_TOWER | {"position_embedding_size": 4}, TINY_TOWER),
        ("gemma4_unified", GEMMA4, {"mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 2}, {}),
    ],
    ids=["with towers", "unified"],
)
def test_gemma4_as_published(tmp_path, caplog, model_type, shape, vision, audio):
    text = random_model(f"{model_type}_text", pad_token_id=0, **shape)
    reference = multimodal(model_type, text, vision_config=vision, audio_config=audio)
    tensors = load_file(save(reference, tmp_path) / "model.safetensors")
    assert any("audio" in name for name in tensors)
    assert any("vision" in name for name in tensors)
    for layer in range(text.config.num_hidden_layers):  # also those that read another's keys
        for name in ("k_proj", "k_norm"):
            tensors.setdefault(f"model.language_model.layers.{layer}.self_attn.{name}.weight", torch.ones(3))

    def with_global_keys(values):
        del values["text_config"]["per_layer_config"]
        values["text_config"] |= {key: value for key, value in shape.items() if "global" in key}

    edit_config(write(tmp_path, tensors, None), with_global_keys)
    caplog.clear()
    model = assert_matches(reference, tmp_path)
    assert not isinstance(model.config, FallbackConfig)
    assert "unused" not in caplog.text


def test_mistral3_in_fp8(tmp_path, caplog):
    text = random_model("ministral3", **MINISTRAL3 | WHOLE_BLOCKS | {"head_dim": 32})
    folder = save(with_soft_attention(multimodal("mistral3", text, vision_config=PIXTRAL)), tmp_path / "fp8")
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    method = Fp8(scheme, None, None, "_scale_inv", torch.bfloat16)
    quantize(folder, tmp_path / "twin", method, r"^language_model\..*_proj\.weight$")
    tensors = load_file(folder / "model.safetensors")
    modules = [name.removesuffix(".weight_scale_inv") for name in tensors if name.endswith("_scale_inv")]
    write(folder, tensors | {f"{module}.activation_scale": torch.tensor(0.1) for module in modules}, scheme)
    _, model = load(folder)
    assert model.weight_format == "q8_0"
    assert divergence(model, AutoModelForImageTextToText.from_pretrained(tmp_path / "twin")) < INT8_DIVERGENCE
    assert "unused" not in caplog.text


@pytest.mark.parametrize("inner", [96, 48], ids=["square down", "square gate and up"])
def test_gpt_oss_floats_are_transposed_whatever_their_shape(tmp_path, inner):
    reference = random_model("gpt_oss", **GPT_OSS | WHOLE_BLOCKS | {"intermediate_size": inner})
    assert divergence(load_with(save(reference, tmp_path)), reference) < EXACT_DIVERGENCE


def test_gpt_oss_keeps_its_mxfp4_and_quantises_the_rest(tmp_path):
    folder = save(random_model("gpt_oss", **GPT_OSS | WHOLE_BLOCKS | ALL_ACTIVE), tmp_path / "mxfp4")
    quantize(folder, tmp_path / "twin", Mxfp4(gpt_oss=True), EXPERTS)
    twin = AutoModelForCausalLM.from_pretrained(tmp_path / "twin", dtype=torch.float32)
    assert divergence(load(folder, instruction_set="reference")[1], twin) < EXACT_DIVERGENCE
    assert open_weights(folder, None).quantizable
    for option, format in ((None, "f32"), ("int8", "int8")):
        model = load_with(folder, option)
        attention, mixture, *_ = model.blocks
        assert {matrix.format for matrix in (*attention.matrices, model.head)} == {format}
        assert {matrix.format for matrix in mixture.matrices[1:]} == {"mxfp4"}
        assert mixture.router.format == "f32"
        assert divergence(model, twin) < INT8_DIVERGENCE


def test_gpt_oss_experts_in_other_blocks_are_refused(tmp_path):
    folder = save(random_model("gpt_oss", **GPT_OSS | WHOLE_BLOCKS), tmp_path / "fp8")
    quantize(folder, tmp_path / "twin", Fp8({"quant_method": "fp8"}, None, None), EXPERTS)
    with pytest.raises(StartupError, match="gate_up_proj is quantised, but not as MXFP4"):
        load(folder)


def test_the_served_context_chooses_the_factors_of_longrope(tmp_path):
    reference = random_model("phi3", **long_rope(64))

    def as_published(values):
        parameters = values.pop("rope_parameters")
        values |= {key: parameters[key] for key in ("rope_theta", "partial_rotary_factor")}
        values["rope_scaling"] = {key: parameters[key] for key in ("short_factor", "long_factor")}
        values["rope_scaling"]["type"] = "longrope"
        values["sliding_window"] = 2 * values["max_position_embeddings"]

    edit_config(save(reference, tmp_path), as_published)
    short = load_with(tmp_path, positions=64)
    assert not short.config.window
    assert divergence(short, reference) < EXACT_DIVERGENCE
    assert divergence(load_with(tmp_path, positions=65), reference) > 0.01
    assert (
        Bench(load_with(tmp_path, positions=80)).divergence(reference, [list(range(65))], 6)
        < EXACT_DIVERGENCE
    )


@pytest.mark.parametrize(
    "case", ["phi-longrope", "ministral3", "gemma4", "gemma4-shared", "gemma4-moe", "gpt-oss"]
)
def test_int8_weights_and_an_int8_cache(tmp_path, case):
    model_type, shape = CASES[case]
    reference = random_model(
        model_type, **shape | {key: ALL_ACTIVE[key] for key in ALL_ACTIVE if key in shape}
    )
    save(with_soft_attention(reference), tmp_path)
    quantized = load_with(tmp_path, "int8")
    assert {table.format for block in quantized.blocks for table in block.tables} <= {"int8"}
    assert divergence(quantized, reference) < INT8_DIVERGENCE
    assert divergence(load_with(tmp_path, cache_format="int8"), reference) < INT8_CACHE_DIVERGENCE


def config_folder(folder, case, values):
    model_type, shape = CASES[case]
    edit_config(save(random_model(model_type, **shape), folder), lambda stored: stored.update(values))
    return folder


@pytest.mark.parametrize(
    ("case", "values", "said"),
    [
        ("gemma4-shared", {"num_kv_shared_layers": 3}, "num_kv_shared_layers is 3, but should leave a layer"),
        ("gemma4-shared", {"num_kv_shared_layers": 9}, "num_kv_shared_layers is 9, but should leave a layer"),
        ("gemma4-shared", {"hidden_size_per_layer_input": -1}, "hidden_size_per_layer_input is -1"),
        ("gemma4-moe", {"top_k_experts": 8}, "top_k_experts is 8, but should be from 1 to .* 7"),
        ("gemma4-moe", {"moe_intermediate_size": None}, "moe_intermediate_size is None"),
        ("gemma4", {"per_layer_config": {"1": {"num_key_value_heads": 4}}}, "num_key_value_heads is 4"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": -2}}}, "head_dim is -2"),
        ("gemma4", {"per_layer_config": {"1": {"num_key_value_heads": -2}}}, "num_key_value_heads is -2"),
        ("gemma4", {"final_logit_softcapping": -1.0}, "final_logit_softcapping is -1"),
        ("gpt-oss", {"swiglu_limit": 0}, "swiglu_limit is 0"),
        ("phi3", {"rope_parameters": long_rope(4)["rope_parameters"] | {"long_factor": [0]}}, "long_factor"),
        ("mistral", long_rope(4) | {"head_dim": 18}, "the length of short_factor is 4, but should be 6"),
        (
            "ministral3",
            {"rope_parameters": {"rope_type": "default", "rope_theta": 9.0, "llama_4_scaling_beta": 0.1}},
            "original_max_position_embeddings is None",
        ),
    ],
)
def test_a_bad_value_is_named(tmp_path, case, values, said):
    with pytest.raises(StartupError, match=rf"config\.json: .*{said}"):
        read_checkpoint(config_folder(tmp_path, case, values))


@pytest.mark.parametrize(
    ("case", "values", "reason"),
    [
        ("gemma4", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "differ in intermediate_size"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 1024}}}, "heads wider than 512"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "differ in rms_norm_eps"),
        ("gemma4-shared", {"vocab_size_per_layer_input": 200}, "another vocabulary"),
        ("gemma4-shared", {"hidden_activation": "silu"}, "gated by silu"),
        (
            "gemma4-shared",
            {"per_layer_config": {"3": {"head_dim": 8}}},
            "layer 3 has other heads than layer 1",
        ),
    ],
)
def test_a_variant_that_our_decoder_lacks_takes_the_slow_path(tmp_path, case, values, reason):
    assert reason in read_checkpoint(config_folder(tmp_path, case, values)).config.reason


@pytest.mark.parametrize("scalar", [0.0, torch.nan])
def test_a_layer_scalar_that_would_erase_the_hidden_state_is_refused(tmp_path, scalar):
    model = random_model("gemma4_text", **GEMMA4)
    model.model.layers[1].layer_scalar.fill_(scalar)
    with pytest.raises(StartupError, match=r"layers\.1\.layer_scalar is .* damaged"):
        load(save(model, tmp_path))


def started(path, **settings):
    checkpoint, reports = read_checkpoint(path), []
    settings = EngineSettings(device="cpu", kv_cache_tokens=512, **settings)
    with patch("tokometer.engine.startup.measure_peaks", return_value=UNMEASURED):
        return start_engine(
            EngineConfig(path, checkpoint.config, None, settings), reports.append, lambda _: None
        )


def test_the_long_factors_of_longrope_come_with_a_warning(tmp_path, caplog):
    save(random_model("phi3", **long_rope(64)), tmp_path)
    started(tmp_path, context=64)
    assert "--context" not in caplog.text
    started(tmp_path)
    assert "use --context 64" in caplog.text


def test_the_tables_of_rope_are_budgeted(tmp_path):
    save(random_model(), tmp_path)
    short, long = (started(tmp_path, context=context)[1].reserved_bytes for context in (100, 500))
    assert long - short == 400 * 12 * 4


@pytest.mark.parametrize(("case", "dtype"), [("llama", torch.float16), ("gemma3", torch.bfloat16)])
def test_a_gpu_keeps_fp16_only_for_models_that_fit_it(tmp_path, case, dtype):
    config = read_checkpoint(save(random_model(CASES[case][0], **CASES[case][1]).half(), tmp_path)).config
    assert gpu_dtype(config, open_weights(tmp_path, config)) == dtype


def test_a_raw_prompt_of_gemma4_starts_with_its_bos(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = "<|start|>"
    assert START not in tokenizer.encode("Hi")
    folder = save(random_model("gemma4_text", **GEMMA4), tmp_path, tokenizer)
    assert read_checkpoint(folder).tokenizer.encode("Hi") == [START, *tokenizer.encode("Hi")]


def test_suppressed_tokens_are_never_picked(tmp_path):
    model = random_model()
    model.generation_config.suppress_tokens = [5, 9999]
    file = as_gguf(model)
    file.keys["tokenizer.ggml.suppress_tokens"] = [5, 9999]
    for path in (save(model, tmp_path / "folder"), file.save(tmp_path / "model.gguf")):
        checkpoint, loaded = load(path)
        request = order(0, [1], 3, logit_bias={5: 100.0, 6: 50.0}, suppressed=checkpoint.sampling.suppressed)
        assert Bench(loaded).tokens(request) == [[6, 6, 6]]
