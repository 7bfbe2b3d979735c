"""Each family's tiny checkpoint as a GGUF file, against transformers on the same weights."""

import logging
import math
from dataclasses import replace

import pytest
import torch
from gguf import LlamaFileType

from tests.server.models.test_families import CASES, GEMMA, MIXTRAL, assert_matches, long_rope
from tests.support.checkpoints import GPT_OSS, HYBRID, HYBRID_EXPERTS, random_model
from tests.support.engines import Bench, load
from tests.support.gguf import as_gguf, quantise
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.formats import open_weights
from tokometer.models.loader import Loader
from tokometer_kernels.blocks import BLOCK_FORMATS, Blocks
from tokometer_kernels.cpu import CpuKernels

# A file has no key for some of what config.json says, so these cases keep to the published models' values.
GEMMA_LAYERS = ["sliding_attention"] * 5 + ["full_attention"]
SQUARE_STATE = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
GGUF_CASES = {
    case: CASES[case]
    for case in (
        *("llama", "tied", "biases", "llama3-rope", "yarn", "linear-rope"),
        *("granite", "granite-4", "granitemoe", "mixtral", "qwen3", "qwen3-moe"),
        *("ministral3", "phi3", "phi-longrope", "gemma4", "gemma4-shared", "gemma4-moe", "gemma4-unified"),
    )
} | {
    "mistral": ("mistral", {"sliding_window": None}),
    "ministral": ("ministral", {"head_dim": 20, "sliding_window": 512}),
    "gpt-oss": ("gpt_oss", GPT_OSS | {"swiglu_limit": 7.0}),
    "qwen2": ("qwen2", {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"query_pre_attn_scalar": 20, "num_hidden_layers": 6, "layer_types": GEMMA_LAYERS},
    ),
    "qwen3.5": ("qwen3_5_text", HYBRID | SQUARE_STATE),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID_EXPERTS | SQUARE_STATE),
}
WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32}
QUANTIZED_LIMIT = 2e-3  # activations are rounded to 8 bits


def tiny(case, **changes):
    model_type, overrides = GGUF_CASES[case]
    return random_model(model_type, **overrides | changes)


@pytest.mark.parametrize("case", GGUF_CASES)
def test_family(tmp_path, case):
    model = tiny(case)
    assert_matches(model, as_gguf(model).save(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {}),
        # With every expert active, no rounding can change which are picked.
        ("qwen3-moe", {"moe_intermediate_size": 256, "num_experts_per_tok": 7}),
        ("gemma3", {"query_pre_attn_scalar": 32}),
        ("qwen3.5", {}),
        ("phi3", {"num_hidden_layers": 3}),
        ("gemma4-shared", {"hidden_size_per_layer_input": 256}),
    ],
)
def test_a_file_that_mixes_every_fast_type_stays_as_small_as_it_is(tmp_path, case, changes):
    model = tiny(case, **WHOLE_BLOCKS, **changes)
    if case.startswith("gemma4"):  # its norms alone scale its queries, and sharp attention magnifies rounding
        for layer in model.model.layers:
            layer.self_attn.q_norm.weight *= layer.self_attn.head_dim**-0.5
    file = as_gguf(model, block_rows=quantise(model, BLOCK_FORMATS))
    path = file.save(tmp_path / "model.gguf")
    assert len({tensor.format for tensor in file.tensors.values() if isinstance(tensor, Blocks)}) > 10
    assert_matches(model, path, instruction_set="reference")
    assert_matches(model, path, QUANTIZED_LIMIT)
    assert load(path)[1].weight_bytes < 1.1 * path.stat().st_size


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    model = tiny("gpt-oss", **WHOLE_BLOCKS, num_experts_per_tok=5)
    file = as_gguf(model, block_rows=quantise(model, ["mxfp4"], only=".experts."))
    assert file.tensors["blk.1.ffn_up_exps.weight"].format == "mxfp4"
    file.keys["general.file_type"] = int(LlamaFileType.MOSTLY_MXFP4_MOE)
    path = file.save(tmp_path / "model.gguf")
    assert_matches(model, path, instruction_set="reference")
    decoder = assert_matches(model, path, QUANTIZED_LIMIT)
    assert decoder.weight_bytes < 1.1 * path.stat().st_size
    assert open_weights(path, decoder.config).recipe == "mxfp4_moe"


def test_gpt_oss_clamps_its_gates_though_no_key_says_where(tmp_path):
    model = tiny("gpt-oss")
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj *= 5
    assert_matches(model, as_gguf(model).save(tmp_path / "model.gguf"))


def test_phi_takes_its_short_factors_for_a_short_context(tmp_path):
    model = tiny("phi3", **long_rope(128))
    path = as_gguf(model).save(tmp_path / "model.gguf")
    config = replace(read_checkpoint(path).config, positions=128)
    decoder = Loader(config, open_weights(path, config), CpuKernels(threads=1), None).decoder()
    assert Bench(decoder).divergence(model, [list(range(100))], 6) < 1e-5


def test_gemma_4_may_keep_the_keys_and_values_that_its_shared_layers_never_use(tmp_path):
    model = tiny("gemma4-shared")
    file = as_gguf(model)
    for module in ("attn_k", "attn_v", "attn_k_norm"):
        file.tensors[f"blk.3.{module}.weight"] = file.tensors[f"blk.0.{module}.weight"]
    assert_matches(model, file.save(tmp_path / "model.gguf"))


def test_a_run_of_rows_is_read_without_the_rest(tmp_path):
    model = tiny("gemma4-shared")
    path = as_gguf(model, block_rows=quantise(model, ["q5_0"])).save(tmp_path / "model.gguf")
    weights = open_weights(path, read_checkpoint(path).config)
    table = model.model.embed_tokens_per_layer.weight
    rows = weights.read("model.embed_tokens_per_layer.weight", *table.shape, part=slice(250, 350))
    assert torch.equal(rows.float(), table[250:])


def test_types_without_kernels_load_with_a_warning_of_the_cost(tmp_path, caplog):
    slow = ["iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "tq1_0", "tq2_0"]
    model = tiny("llama", **WHOLE_BLOCKS | {"intermediate_size": 8192})
    path = as_gguf(model, block_rows=quantise(model, slow)).save(tmp_path / "model.gguf")
    with caplog.at_level(logging.WARNING):
        assert_matches(model, path, QUANTIZED_LIMIT)
    [warning] = caplog.messages
    assert all(format.upper() in warning for format in slow)
    assert f"they take 14 MB, not {path.stat().st_size / 1e6:.0f} MB" in warning


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 1e-5), (torch.bfloat16, 1e-3)])
def test_a_split_file_of_16_bit_floats(tmp_path, dtype, limit):
    model = tiny("llama")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    first = as_gguf(model).save(tmp_path / "model.gguf", tensors_in_a_part=9)
    assert first.name == "model-00001-of-00004.gguf"
    assert_matches(model.float(), first, limit)


def test_tensors_that_a_converter_has_joined(tmp_path):
    model = tiny("mixtral", **MIXTRAL)
    file = as_gguf(model)
    for layer in range(2):
        for whole, parts, dim in [
            ("attn_qkv", ("attn_q", "attn_k", "attn_v"), 0),
            ("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), 1),
        ]:
            tensors = [file.tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            file.tensors[f"blk.{layer}.{whole}.weight"] = torch.cat(tensors, dim)
    assert_matches(model, file.save(tmp_path / "model.gguf"))


def test_the_layer_for_multi_token_prediction_is_left_out(tmp_path):
    model = tiny("qwen3.5")
    file = as_gguf(model)
    file.keys |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    file.tensors |= {
        "blk.3.nextn.eh_proj.weight": torch.ones(72, 144),
        "blk.3.attn_norm.weight": torch.ones(72),
    }
    assert_matches(model, file.save(tmp_path / "model.gguf"))


def test_mistral_small_has_an_architecture_of_its_own(tmp_path):
    model = tiny("mistral")
    file = as_gguf(model)
    file.keys = {key.replace("llama.", "mistral3."): value for key, value in file.keys.items()}
    file.keys["general.architecture"] = "mistral3"
    assert_matches(model, file.save(tmp_path / "model.gguf"))


def test_keys_of_a_vision_tower_that_is_not_in_the_file_do_no_harm(tmp_path):
    model = tiny("gemma3")
    file = as_gguf(model)
    file.keys |= {"gemma3.vision.block_count": 27, "gemma3.mm.tokens_per_image": 256}
    assert_matches(model, file.save(tmp_path / "model.gguf"))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("case", "changes", "keys"),
    [
        (
            "llama",
            {"rope_parameters": YARN | {"beta_fast": 8.0, "beta_slow": 4.0, "truncate": False}},
            {
                "rope.scaling.yarn_beta_fast": 8.0,
                "rope.scaling.yarn_beta_slow": 4.0,
                "rope.scaling.yarn_truncate": False,
            },
        ),
        (
            "llama",
            {"rope_parameters": YARN | {"attention_factor": 1.5 * (1 + 0.1 * math.log(4))}},
            {"rope.scaling.attn_factor": 1.5},
        ),
        (
            "llama",
            {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}},
            {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 3.0},
        ),
        (
            "gemma3",
            {"layer_types": ["sliding_attention", "full_attention"] * 3},
            {"attention.sliding_window_pattern": 2},
        ),
        (
            "gemma3",
            {"layer_types": GEMMA_LAYERS[::-1]},
            {"attention.sliding_window_pattern": [False] + [True] * 5},
        ),
        (
            "qwen3.5",
            {"layer_types": ["full_attention", "linear_attention", "linear_attention"]},
            {"attention.recurrent_layers": [False, True, True]},
        ),
        (
            "gpt-oss",
            {"rope_parameters": GPT_OSS["rope_parameters"] | {"truncate": True}},
            {"rope.scaling.yarn_truncate": True},
        ),
        ("granite-4", {"position_embedding_type": "nope"}, {"rope.scaling.finetuned": False}),
    ],
    ids=lambda value: str(list(value)[-1]) if isinstance(value, dict) else value,
)
def test_keys_that_few_files_have(tmp_path, case, changes, keys):
    model = tiny(case, **changes)
    file = as_gguf(model)
    file.keys |= {f"{file.keys['general.architecture']}.{key}": value for key, value in keys.items()}
    file.keys = {key: value for key, value in file.keys.items() if value is not None}
    assert_matches(model, file.save(tmp_path / "model.gguf"))


def test_the_attention_factor_that_transformers_ignores_is_ignored_with_a_warning(tmp_path, caplog):
    model = tiny("qwen3", rope_parameters=YARN | {"attn_factor": 0.878})  # DeepSeek-R1-0528-Qwen3-8B's
    file = as_gguf(model)
    file.keys["qwen3.rope.scaling.yarn_attn_factor"] = 0.878
    assert_matches(model, file.save(tmp_path / "model.gguf"))
    assert "yarn_attn_factor is ignored" in caplog.text


def test_head_counts_may_be_listed_by_layer(tmp_path):
    model = tiny("llama")
    file = as_gguf(model)
    file.keys["llama.attention.head_count_kv"] = [2, 2]
    assert_matches(model, file.save(tmp_path / "model.gguf"))
