"""Runs tiny random models through the engine, beside transformers. benchmarks/gpu.py shares this."""

import random

import torch
from transformers import AutoConfig

from tests.cuda.checks import unpack
from tests.support.checkpoints import (
    GEMMA4_EXPERTS,
    GPT_OSS,
    HYBRID_EXPERTS,
    QWEN_EXPERTS,
    random_model,
    save,
)
from tests.support.engines import Bench
from tokometer.models.families import model_config
from tokometer.models.loader import Loader, quantization_of
from tokometer.models.safetensors_weights import SafetensorsWeights
from tokometer_kernels.cuda.backend import CudaKernels

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}
WINDOW = {"sliding_window": 19, "head_dim": 20, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = HYBRID_EXPERTS | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
# The parts of every size at once. The last layer reads the cache of the one before it.
GEMMA4 = GEMMA4_EXPERTS | {
    "num_hidden_layers": 2,
    "layer_types": ["full_attention", "full_attention"],
    "num_kv_shared_layers": 1,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 300,
    "num_experts": 2,
    "top_k_experts": 2,
}
# With random weights, bf16's rounding often picks another expert, so those models run in fp16.
MODELS = {
    "dense": ("llama", {"attention_bias": True}, torch.bfloat16, None),
    "window-int4": ("gemma3_text", WINDOW, torch.bfloat16, "int4"),
    "experts-int8": ("qwen3_moe", QWEN_EXPERTS | {"num_hidden_layers": 1}, torch.float16, "int8"),
    "hybrid": ("qwen3_5_moe_text", HYBRID, torch.float16, None),
    "gemma-4": ("gemma4_text", GEMMA4, torch.float16, None),
    "gpt-oss": ("gpt_oss", GPT_OSS | {"num_hidden_layers": 1, "sliding_window": 3}, torch.float16, None),
}
BRIEFLY_RUN = ("gemma-4", "gpt-oss")  # their layers take the interpreter long, so they get one short prompt
LARGEST_DIVERGENCE = 2e-3
NEVER_QUANTISED = ("mlp.gate.weight", "shared_expert_gate.weight", "conv1d.weight")


def load(kernels, folder, quantize=None):
    config = model_config(AutoConfig.from_pretrained(folder))  # read_checkpoint would need pydantic
    return Loader(config, SafetensorsWeights(folder), kernels, quantize).decoder()


def round_as_stored(kernels, reference, quantize):
    for name, parameter in reference.named_parameters():
        if parameter.ndim > 1 and not name.endswith(NEVER_QUANTISED):
            format = quantization_of(name, quantize, reference.config.num_hidden_layers)
            stored = unpack(kernels, kernels.pack(parameter.flatten(0, -2), quantize=format))
            parameter.copy_(stored.view_as(parameter))


def divergence(gpu, name, folder, graphs):
    """Through a prefill too large for a graph, a mixed step, and three decodes in a graph for four."""
    model_type, shape, dtype, quantize = MODELS[name]
    kernels, reference = CudaKernels(gpu, dtype), random_model(model_type, **SMALL | shape)
    bench = Bench(
        load(kernels, save(reference, folder), quantize), 16, max_batch=4, prefill_chunk=39, graphs=graphs
    )
    if quantize:
        round_as_stored(kernels, reference, quantize)
    draw = random.Random(0)
    lengths, new_tokens = ((5,), 2) if name in BRIEFLY_RUN else ((36, 2, 3), 3)
    return bench.divergence(reference, [draw.choices(range(300), k=each) for each in lengths], new_tokens)
