"""Runs tiny random models through the engine, beside transformers. benchmarks/gpu.py shares this."""

import random
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModel

from tests.cuda.checks import unpack
from tests.support.checkpoints import (
    GEMMA4_EXPERTS,
    GPT_OSS,
    HYBRID_EXPERTS,
    QWEN_EXPERTS,
    random_model,
    randomised,
    save,
)
from tests.support.engines import Bench
from tokometer.engine.drafting.proposer import Prices
from tokometer.engine.engine import Engine
from tokometer.engine.messages import Submit
from tokometer.engine.pooling_engine import PoolingEngine
from tokometer.models.config import Pooling
from tokometer.models.encoder_loader import EncoderLoader
from tokometer.models.encoder_shape import encoder_shape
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
MINISTRAL3 = {
    "num_hidden_layers": 1,
    "head_dim": 36,
    "rope_parameters": {  # so that queries grow within a short prompt
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 256.0,
        "original_max_position_embeddings": 2,
        "llama_4_scaling_beta": 0.5,
    },
}
PHI = {"num_hidden_layers": 1, "partial_rotary_factor": 0.5}
ENCODER = {
    "vocab_size": 300,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}
# With random weights, bf16's rounding often picks another expert, so those models run in fp16.
MODELS = {
    "dense": ("llama", {"attention_bias": True}, torch.bfloat16, None),
    "window-int4": ("gemma3_text", WINDOW, torch.bfloat16, "int4"),
    "experts-int8": ("qwen3_moe", QWEN_EXPERTS | {"num_hidden_layers": 1}, torch.float16, "int8"),
    "hybrid": ("qwen3_5_moe_text", HYBRID, torch.float16, None),
    "gemma-4": ("gemma4_text", GEMMA4, torch.float16, None),
    "gpt-oss": ("gpt_oss", GPT_OSS | {"num_hidden_layers": 1, "sliding_window": 3}, torch.float16, None),
    "ministral-3": ("ministral3", MINISTRAL3, torch.bfloat16, None),
    "phi": ("phi3", PHI, torch.bfloat16, None),
}
# These get one short prompt. Their layers take the interpreter long, or differ from dense ones only in RoPE.
BRIEFLY_RUN = ("gemma-4", "gpt-oss", "ministral-3", "phi")
LARGEST_COSINE_DISTANCE = 1e-3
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


def always_drafting():
    """Within it, every draft is worth making, whatever the clock says."""
    return patch.object(Engine, "_prices", lambda *_: Prices(row=0.0, second=0.0))


def drafted_divergence(gpu, folder):
    """Of a model that drafts for itself. Infinite unless a draft is accepted."""
    reference = random_model(**SMALL, num_hidden_layers=1, attention_bias=True)  # the dense model's forms
    model = load(CudaKernels(gpu, torch.bfloat16), save(reference, folder))
    bench = Bench(model, 16, max_batch=1, prefill_chunk=8, drafter=model)
    with always_drafting():
        error = bench.divergence(reference, [[1, 2]], 4)
    accepted = sum(report.step.accepted_tokens for report in bench.reports if report.step)
    return error if accepted else torch.inf


def encoder_distance(gpu, folder, lengths):
    """The largest cosine distance of an input's mean state from that in transformers."""
    torch.manual_seed(0)
    reference = randomised(AutoModel.from_config(AutoConfig.for_model("bert", **ENCODER)))
    config = encoder_shape(reference.config, Pooling(("mean",), normalise=False), sigmoid=False)
    weights = SafetensorsWeights(save(reference, folder))
    model = EncoderLoader(config, weights, CudaKernels(gpu, torch.bfloat16), quantize=None).encoder()
    reports = []
    engine = PoolingEngine(model, 16, reports.append, max_batch=len(lengths), prefill_chunk=sum(lengths))
    inputs = [torch.randint(300, (1, length)) for length in lengths]
    for number, tokens in enumerate(inputs):
        engine.submit(Submit(number, tokens[0].tolist(), 0))
    while engine.busy:
        engine.step()
    vectors = {each.sequence: each.vector for report in reports for each in report.progress if each.finish}
    ours = [
        torch.frombuffer(bytearray(vectors[number]), dtype=torch.float32) for number in range(len(inputs))
    ]
    theirs = [reference(tokens).last_hidden_state[0].mean(0) for tokens in inputs]
    return float(1 - torch.cosine_similarity(torch.stack(ours), torch.stack(theirs)).min())
