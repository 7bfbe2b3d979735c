"""Tiny random checkpoints against transformers: chunked prefill, batching, a prefix hit and preemption."""

import random
from itertools import accumulate

import pytest
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.checkpoints import (
    GEMMA4,
    GEMMA4_EXPERTS,
    GEMMA4_SHARED,
    GPT_OSS,
    HYBRID,
    HYBRID_EXPERTS,
    QWEN_EXPERTS,
    random_model,
    randomised,
    save,
)
from tests.support.engines import Bench, load
from tokometer.models.decoder import Decoder

GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.7,
}
ORIGINAL = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
WINDOW = {"sliding_window": 19}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
GEMMA = WINDOW | {
    "head_dim": 20,
    "query_pre_attn_scalar": 30,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 9000.0, "factor": 8.0},
    },
}
MIXTRAL = {"num_local_experts": 5, "num_experts_per_tok": 2}
PIXTRAL = {"model_type": "pixtral", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 8}
MINISTRAL3 = {
    "head_dim": 20,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 16.0,
        "original_max_position_embeddings": 32,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    },
}


def long_rope(original):
    """Phi-4-mini's RoPE, for a model that was first trained on so many positions."""
    parameters = {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "partial_rotary_factor": 2 / 3,
        "short_factor": [1.0, 1.1, 1.3, 1.6],
        "long_factor": [1.5, 3.0, 7.0, 20.0],
    }
    return {"original_max_position_embeddings": original, "rope_parameters": parameters}


CASES = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "llama3-rope": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **ORIGINAL,
            }
        },
    ),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", **ORIGINAL}}),
    "linear-rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
    ),
    "dynamic-rope": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 2.0}},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite": ("granite", GRANITE),
    "granite-4": (
        "granitemoehybrid",
        GRANITE
        | {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "shared_intermediate_size": 52,
            "position_embedding_type": "rope",
            "mamba_n_heads": 4,
        },
    ),
    "mistral": ("mistral", WINDOW),
    "ministral": (
        "ministral",
        WINDOW | {"head_dim": 20, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "ministral3": ("ministral3", MINISTRAL3),
    "phi3": ("phi3", WINDOW),
    "phi-longrope": (
        "phi3",
        long_rope(4),
    ),  # every prompt is longer, so transformers takes the long factors too
    "qwen2": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", {"head_dim": 20, "rope_parameters": {"rope_type": "yarn", **ORIGINAL}}),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4-shared": ("gemma4_text", GEMMA4_SHARED),
    "gemma4-moe": ("gemma4_text", GEMMA4_EXPERTS),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "mixtral": ("mixtral", MIXTRAL),
    "granitemoe": ("granitemoe", GRANITE | MIXTRAL),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-in-part": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID_EXPERTS),
}


def assert_matches(reference, folder, limit=1e-5, **options):
    draw = random.Random(0)
    prompts = [draw.choices(range(300), k=length) for length in (70, 5, 33)]
    _, model = load(folder, **options)
    bench = Bench(model, prefill_chunk=23)
    assert bench.divergence(reference, prompts, 6) < limit
    rows = [step.rows for report in bench.reports for step in report.progress if step.sequence == 0]
    # A state's checkpoint comes earlier, unless a chunk happened to end on the last full page.
    cached = 48 if model.config.state_bytes and 64 not in accumulate(rows) else 64
    assert bench.divergence(reference, [prompts[0] + prompts[2]], 6) < limit
    assert bench.cached_tokens == cached
    return model


@pytest.mark.parametrize("case", CASES)
def test_family(tmp_path, caplog, case):
    model_type, overrides = CASES[case]
    reference = random_model(model_type, **overrides)
    model = assert_matches(reference, save(reference, tmp_path))
    assert isinstance(model, Decoder)
    assert "unused" not in caplog.text

    bench = Bench(model, pages=4)  # both prompts fit, but not with their replies
    assert bench.divergence(reference, [list(range(30)), list(range(100, 129))], 6) < 1e-5
    assert bench.preemptions


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, 1e-5), (torch.bfloat16, 1e-3)])
def test_sharded_16_bit_checkpoints(tmp_path, dtype, limit):
    model = random_model()
    for parameter in model.parameters():  # not the model whole, which would round RoPE's frequencies too
        parameter.data = parameter.data.to(dtype)
    save(model, tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(model.float(), tmp_path, limit)


@pytest.mark.parametrize("case", ["mixtral", "granitemoe", "qwen3-moe", "qwen3.5-moe"])
def test_the_other_layout_of_experts(tmp_path, case):
    model_type, overrides = CASES[case]
    model = random_model(model_type, **overrides)
    names = []
    for original in (True, False):
        with safe_open(
            save(model, tmp_path, save_original_format=original) / "model.safetensors", "pt"
        ) as file:
            names.append(set(file.keys()))
    assert names[0] != names[1]
    assert_matches(model, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "case", "vision"),
    [
        ("qwen3_5", "qwen3.5", {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 72}),
        (
            "qwen3_5_moe",
            "qwen3.5-moe",
            {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 72},
        ),
        ("gemma3", "gemma3", {"num_hidden_layers": 1, "hidden_size": 24}),
        ("mistral3", "ministral3", PIXTRAL),
    ],
)
def test_the_text_part_of_a_multimodal_checkpoint(tmp_path, model_type, case, vision):
    text = random_model(CASES[case][0], **CASES[case][1]).config.to_dict()
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    model = randomised(AutoModelForImageTextToText.from_config(config))
    assert_matches(model, save(model, tmp_path))


@pytest.mark.parametrize(
    "case", ["llama", "gemma3", "qwen3.5-moe", "ministral3", "gemma4-shared", "gemma4-moe", "gpt-oss"]
)
def test_the_reference_kernels_run_a_model(tmp_path, case):
    model = random_model(CASES[case][0], **CASES[case][1])
    assert_matches(model, save(model, tmp_path), instruction_set="reference")
