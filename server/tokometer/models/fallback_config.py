"""What the scheduler must know of a model that runs on transformers' forward pass."""

from typing import Any

from ..errors import StartupError
from .config import BYTES_32_BIT, FallbackConfig

UNSTATED_POSITIONS = 8192  # for a model without positions, such as Mamba

# What configs call each of these. The first that a config has counts.
POSITIONS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
HEADS = ("decoder_attention_heads", "num_attention_heads")
DEPTH = ("decoder_layers", "num_hidden_layers")
ACTIVE_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")

# These count their positions from just after the padding token's id.
ROBERTA_KIN = (
    *("camembert", "data2vec-text", "roberta", "roberta-prelayernorm"),
    *("xlm-roberta", "xlm-roberta-xl", "xmod"),
)


def stated(source: Any, *names: str, otherwise: int) -> int:
    values = (getattr(source, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), otherwise)


def longest_context(source: Any) -> int:
    positions = stated(source, *POSITIONS, otherwise=UNSTATED_POSITIONS)
    if source.model_type in ROBERTA_KIN:
        return positions - stated(source, "pad_token_id", otherwise=0) - 1
    return positions


def layer_configs(source: Any) -> list[Any]:
    """A config whose layers differ, as Gemma 4's do, answers only for one layer at a time."""
    if source.is_heterogeneous:
        return list(source.per_layer_config)
    return [source] * stated(source, *DEPTH, otherwise=1)


def cached_floats(layer: Any) -> int:
    """For one token, if the layer attends to its whole context."""
    index = stated(layer, "index_head_dim", "indexer_head_dim", otherwise=0)  # sparse attention's own key
    if latent := stated(layer, "kv_lora_rank", otherwise=0):
        return latent + stated(layer, "qk_rope_head_dim", otherwise=0) + index
    heads = stated(layer, *HEADS, otherwise=1)
    head_dim = stated(layer, "head_dim", otherwise=stated(layer, "hidden_size", otherwise=heads) // heads)
    kv_heads = stated(layer, "num_key_value_heads", otherwise=heads)
    return 2 * kv_heads * head_dim + index  # a key and a value


def fallback_config(source: Any, reason: str) -> FallbackConfig:
    """`source` is transformers' config of the text part, and `reason` is why our decoder cannot run it."""
    layers = layer_configs(source)
    vocabulary = stated(source, "vocab_size", otherwise=0)
    if not vocabulary:
        raise StartupError(f"{source.model_type} is not a causal language model: it has no vocabulary")
    return FallbackConfig(
        architecture=source.model_type,
        vocabulary=vocabulary,
        positions=longest_context(source),
        kv_bytes_per_token=BYTES_32_BIT * sum(cached_floats(layer) for layer in layers),
        moe=any(stated(layer, *ACTIVE_EXPERTS, otherwise=0) for layer in layers),
        reason=reason,
    )
