"""Well-known models of every family, by the values of their config.json that reach a kernel.

Where a value is left out, transformers' default is the model's. benchmarks/gpu.py shares these.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


@dataclass(frozen=True)
class Shape:
    """`values` are those of the whole model's text part, and `few_layers` cut it to one layer of each kind.

    That is at least two, since --quantize int4 leaves a part of the first at int8.
    """

    values: Mapping[str, Any]
    few_layers: Mapping[str, Any] = field(default_factory=lambda: {"num_hidden_layers": 2})
    task: str = "generate"  # or embed, or rerank
    multimodal_type: str | None = None  # the model_type of the checkpoint, if it reads images

    @property
    def model_type(self):
        return self.values["model_type"]

    def cut(self):
        return replace(self, values={**self.values, **self.few_layers})


def sizes(model_type, layers, width, inner, heads, kv_heads, vocabulary, **others):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        **others,
    }


def only(*layer_types, **others):
    return {"num_hidden_layers": len(layer_types), "layer_types": list(layer_types), **others}


def gemma4(*arguments, **others):
    return sizes(*arguments, vocabulary=262144, final_logit_softcapping=30.0, **others)


def large_gemma4(*arguments, global_kv_heads, **others):
    large = {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
    values = gemma4(*arguments, num_global_key_value_heads=global_kv_heads, **large, **others)
    return Shape(values, only(SLIDING, FULL))


def encoder(model_type, layers, width, heads, vocabulary, task, **others):
    values = sizes(model_type, layers, width, 4 * width, heads, heads, vocabulary, **others)
    return Shape(values, {"num_hidden_layers": 1}, task)


TIED = {"tie_word_embeddings": True}
SHARED_KEYS = only(SLIDING, FULL, SLIDING, FULL, num_kv_shared_layers=2)
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
SMOLLM2_135M = sizes("llama", 30, 576, 1536, 9, 3, 49152, **TIED)

SHAPES = {
    "SmolLM2-360M-Instruct": Shape(sizes("llama", 32, 960, 2560, 15, 5, 49152, **TIED)),
    "SmolLM2-135M": Shape(SMOLLM2_135M),
    "SmolLM2-1.7B": Shape(sizes("llama", 24, 2048, 8192, 32, 32, 49152, **TIED)),
    "SmolVLM-256M": Shape(sizes("llama", 30, 576, 1536, 9, 3, 49280), multimodal_type="idefics3"),
    "Llama-3.1-8B": Shape(sizes("llama", 32, 4096, 14336, 32, 8, 128256)),
    "SmolLM3-3B": Shape({"model_type": "smollm3"}, {"num_hidden_layers": 2, "no_rope_layers": [1, 0]}),
    "Mistral-7B-v0.1": Shape({"model_type": "mistral"}),
    "Ministral-8B": Shape(
        sizes("ministral", 36, 4096, 12288, 32, 8, 131072, head_dim=128, sliding_window=32768),
        only(FULL, SLIDING),
    ),
    "Ministral-3-8B": Shape({"model_type": "ministral3"}),
    "Phi-3-mini": Shape({"model_type": "phi3", "sliding_window": 2047}),
    "Phi-4-mini": Shape(sizes("phi3", 32, 3072, 8192, 24, 8, 200064, partial_rotary_factor=0.75, **TIED)),
    "Qwen2.5-7B": Shape(sizes("qwen2", 28, 3584, 18944, 28, 4, 152064)),
    "Qwen3-8B": Shape(sizes("qwen3", 36, 4096, 12288, 32, 8, 151936)),
    "Qwen3-30B-A3B": Shape({"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True}),
    "Qwen3-30B-A3B, not renormalised": Shape({"model_type": "qwen3_moe", "head_dim": 128}),
    "Qwen3.5-9B": Shape({"model_type": "qwen3_5_text"}, only(LINEAR, FULL), multimodal_type="qwen3_5"),
    "Qwen3.5-35B-A3B": Shape(
        {"model_type": "qwen3_5_moe_text"}, only(LINEAR, FULL), multimodal_type="qwen3_5_moe"
    ),
    "gemma-3-4b": Shape(
        sizes("gemma3_text", 34, 2560, 10240, 8, 4, 262208, sliding_window=1024),
        only(SLIDING, FULL),
        multimodal_type="gemma3",
    ),
    "gemma-4-E2B": Shape(
        gemma4("gemma4_text", 35, 1536, 6144, 8, 1, num_kv_shared_layers=20, use_double_wide_mlp=True),
        SHARED_KEYS,
    ),
    "gemma-4-E4B": Shape(gemma4("gemma4_text", 42, 2560, 10240, 8, 2, num_kv_shared_layers=18), SHARED_KEYS),
    "gemma-4-12B": large_gemma4("gemma4_unified_text", 48, 3840, 15360, 16, 8, global_kv_heads=1),
    "gemma-4-26B-A4B": large_gemma4(
        "gemma4_text", 30, 2816, 2112, 16, 8, global_kv_heads=2, **GEMMA4_EXPERTS
    ),
    "gemma-4-31B": large_gemma4("gemma4_text", 60, 5376, 21504, 32, 16, global_kv_heads=4),
    "granite-3.3-8b": Shape(sizes("granite", 40, 4096, 12800, 32, 8, 49159, **TIED)),
    "granite-3.1-1b-a400m": Shape(
        sizes("granitemoe", 24, 1024, 512, 16, 8, 49155, num_local_experts=32, num_experts_per_tok=8, **TIED)
    ),
    "granite-4.0-350m": Shape(
        sizes("granitemoehybrid", 28, 1024, 2048, 16, 4, 100352, shared_intermediate_size=2048, **TIED)
        | {"num_local_experts": 0, "position_embedding_type": "rope", "layer_types": ["attention"] * 28},
        only("attention", "attention"),
    ),
    "Mixtral-8x7B": Shape({"model_type": "mixtral"}),
    "gpt-oss-20b": Shape({"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}),
    "Qwen3-Embedding-0.6B": Shape(sizes("qwen3", 28, 1024, 3072, 16, 8, 151669, **TIED), task="embed"),
    "all-MiniLM-L6-v2": encoder("bert", 6, 384, 12, 30522, "embed"),
    "ms-marco-MiniLM-L6-v2": encoder("bert", 6, 384, 12, 30522, "rerank"),
    "all-distilroberta-v1": encoder("roberta", 6, 768, 12, 50265, "embed"),
    "sentence-camembert-base": encoder("camembert", 12, 768, 12, 32005, "embed"),
    "bge-reranker-v2-m3": encoder("xlm-roberta", 24, 1024, 16, 250002, "rerank"),
}
