"""Each family's tiny checkpoint as a GGUF file, against transformers on the same weights."""

import logging
import math

import pytest
import torch

from tests.server.models.test_families import CASES, GEMMA, MIXTRAL, assert_matches
from tests.support.checkpoints import HYBRID, HYBRID_EXPERTS, random_model
from tests.support.engines import load
from tests.support.gguf import as_gguf, quantise
from tokometer_kernels.blocks import BLOCK_FORMATS, Blocks

# A file has no key for some of what config.json says, so these cases keep to the published models' values.
GEMMA_LAYERS = ["sliding_attention"] * 5 + ["full_attention"]
SQUARE_STATE = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
GGUF_CASES = {
    case: CASES[case]
    for case in (
        *("llama", "tied", "biases", "llama3-rope", "yarn", "linear-rope"),
        *("granite", "granite-4", "granitemoe", "mixtral", "qwen3", "qwen3-moe"),
    )
} | {
    "mistral": ("mistral", {"sliding_window": None}),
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
    ],
)
def test_a_file_that_mixes_every_fast_type_stays_as_small_as_it_is(tmp_path, case, changes):
    model = tiny(case, **WHOLE_BLOCKS, **changes)
    file = as_gguf(model, block_rows=quantise(model, BLOCK_FORMATS))
    path = file.save(tmp_path / "model.gguf")
    assert len({tensor.format for tensor in file.tensors.values() if isinstance(tensor, Blocks)}) > 10
    assert_matches(model, path, instruction_set="reference")
    assert_matches(model, path, QUANTIZED_LIMIT)
    assert load(path)[1].weight_bytes < 1.1 * path.stat().st_size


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
