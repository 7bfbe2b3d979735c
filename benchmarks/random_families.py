"""Saves random weights in the shapes of gpt-oss-20b and Gemma 4 E4B, cut to a few layers."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from tokometer.models.quantization import BLOCK_WEIGHTS
from tokometer.models.quantized.mxfp4 import BLOCK_BYTES

GPT_OSS_LAYERS = 24
GEMMA_LAYERS = 42
GEMMA_PERIOD = 6  # five layers with a window, and then one without
WEIGHT_STD = 0.02
MXFP4_EXPONENT = 120  # a scale of 2 ** -7, which gives about that deviation
Shape = dict[str, Any]


def gpt_oss_20b(layers: int = 4) -> Shape:
    """The rest of its shape is transformers' default. Every other layer has a window."""
    return {
        "model_type": "gpt_oss",
        "num_hidden_layers": layers,
        "vocab_size": 201_088 * layers // GPT_OSS_LAYERS,
        "num_local_experts": 32,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "quantization_config": {"quant_method": "mxfp4"},
    }


def gemma4_e4b(layers: int = 2 * GEMMA_PERIOD) -> Shape:
    """One period of layers has keys and values, and the rest share them. In the whole model 18 of 42 do."""
    return {
        "model_type": "gemma4_text",
        "num_hidden_layers": layers,
        "num_kv_shared_layers": layers - GEMMA_PERIOD,
        "vocab_size": 262_144 * layers // GEMMA_LAYERS,
        "hidden_size": 2560,
        "intermediate_size": 10_240,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "final_logit_softcapping": 30.0,
    }


# The vocabulary is cut as the layers are. Otherwise the head, one large product, would be most of a step.
SHAPES: Mapping[str, Callable[[], Shape]] = {"gpt-oss-20b": gpt_oss_20b, "gemma-4-E4B": gemma4_e4b}


def narrowed(shape: Shape) -> Shape:
    """The same layers, windows and KV heads, and little else. It fills the same cache far sooner."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 512}
    return shape | sizes | {"num_attention_heads": shape["num_key_value_heads"]}


def random_mxfp4(name: str, experts: int, inputs: int, outputs: int) -> dict[str, Tensor]:
    blocks = (experts, outputs, inputs // BLOCK_WEIGHTS)
    words = torch.empty(*blocks, BLOCK_BYTES, dtype=torch.uint8).view(torch.int64)
    return {
        f"{name}_blocks": words.random_(torch.iinfo(torch.int64).min, None).view(torch.uint8),
        f"{name}_scales": torch.full(blocks, MXFP4_EXPONENT, dtype=torch.uint8),
    }


def save_random(shape: Shape, folder: Path) -> Any:
    """Writes bf16 weights, and MXFP4 experts if the shape says so. Returns transformers' config."""
    config = AutoConfig.for_model(**shape, vocab_size_per_layer_input=shape["vocab_size"])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    tensors = {}
    for name, parameter in model.named_parameters():
        if "quantization_config" in shape and parameter.ndim == 3:
            tensors |= random_mxfp4(name, *parameter.shape)
        else:
            mean = 1.0 if "norm" in name else 0.0
            tensors[name] = torch.empty(parameter.shape).normal_(mean, WEIGHT_STD).bfloat16()
    tensors |= {name: torch.ones(1) for name, _ in model.named_buffers() if name.endswith("layer_scalar")}
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return config
