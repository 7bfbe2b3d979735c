"""What llama.cpp's converter writes of a transformers config and tokenizer."""

import json

import torch
from gguf import TokenType
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

NEVER_IN_TEXT = "\xff"  # as a byte of UTF-8
NO_TURN = 1e30  # the divisor for a pair that RoPE leaves alone


def head_dim(config):
    """The last layer's, which in Gemma 4 has no window."""
    config = config.per_layer_config[config.num_hidden_layers - 1]
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def shape_keys(config):
    values = config.to_dict()
    names = {
        "num_hidden_layers": "block_count",
        "max_position_embeddings": "context_length",
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "shared_intermediate_size": "feed_forward_length",
        "num_attention_heads": "attention.head_count",
        "num_key_value_heads": "attention.head_count_kv",
        "rms_norm_eps": "attention.layer_norm_rms_epsilon",
        "sliding_window": "attention.sliding_window",
        "final_logit_softcapping": "final_logit_softcapping",
        "num_local_experts": "expert_count",
        "num_experts": "expert_count",
        "moe_intermediate_size": "expert_feed_forward_length",
        "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
        "attention_multiplier": "attention.scale",
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
    }
    keys = {key: values[name] for name, key in names.items() if values.get(name)}
    keys["attention.key_length"] = keys["attention.value_length"] = head_dim(config)
    if "expert_count" in keys:
        keys["expert_used_count"] = values.get("num_experts_per_tok") or config.top_k_experts
    if config.model_type == "gpt_oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    if config.model_type.startswith("gemma4"):
        keys |= gemma4_keys(config)
    if config.model_type == "phi3":
        keys["attention.sliding_window"] = config.sliding_window or 0
        del keys["attention.key_length"], keys["attention.value_length"]
    if "ssm.state_size" in keys:
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["full_attention_interval"] = config.layer_types.index("full_attention") + 1
    return keys | rope_keys(config)


def gemma4_keys(config):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    sliding_head_dim = layers[config.layer_types.index("sliding_attention")].head_dim
    shared = config.num_kv_shared_layers
    keys = {
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "attention.shared_kv_layers": shared,
        "attention.key_length_swa": sliding_head_dim,
        "attention.value_length_swa": sliding_head_dim,
        "rope.dimension_count_swa": sliding_head_dim,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
    }
    if config.use_double_wide_mlp:
        width = config.intermediate_size
        keys["feed_forward_length"] = [width] * (len(layers) - shared) + [2 * width] * shared
    return keys


def rope_keys(config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    share = 1 if rope["rope_type"] == "proportional" else rope.get("partial_rotary_factor", 1)
    rotated = int(head_dim(config) * share)
    keys = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    if "sliding_attention" in config.rope_parameters:
        keys["rope.freq_base_swa"] = config.rope_parameters["sliding_attention"]["rope_theta"]
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "longrope":
        keys["rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS["longrope"](config)[1]
    if config.model_type == "ministral3":
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
        keys["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    if rope["rope_type"] in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if config.model_type.startswith("qwen3_5"):  # an image's three axes, which are all one for text
        keys["rope.dimension_sections"] = [rotated // 2 - 2, 1, 1, 0]
    return keys


def rope_tensors(config):
    """The divisors of the frequencies."""
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    pairs = head_dim(config) // 2
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(pairs) / pairs)
        return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]}
    if rope["rope_type"] == "proportional":
        turning = int(pairs * rope["partial_rotary_factor"])
        return {"rope_freqs.weight": torch.tensor([1.0] * turning + [NO_TURN] * (pairs - turning))}
    if rope["rope_type"] == "longrope":
        return {
            f"rope_factors_{kind}.weight": torch.tensor(rope[f"{kind}_factor"]) for kind in ("short", "long")
        }
    return {}


def vocabulary_keys(tokenizer, size):
    """Those that every kind of tokenizer has. Ids up to `size` are padding."""
    texts = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    types = [TokenType.NORMAL] * len(texts)
    for number, token in tokenizer.added_tokens_decoder.items():
        types[number] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    padding = range(len(texts), size)
    keys = {
        "tokenizer.ggml.tokens": texts + [f"[PAD{number}]" for number in padding],
        "tokenizer.ggml.token_type": [int(kind) for kind in types + [TokenType.UNUSED] * len(padding)],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.add_bos_token": tokenizer.encode("") == [tokenizer.bos_token_id],
        "tokenizer.chat_template": tokenizer.chat_template,
    }
    return {key: value for key, value in keys.items() if value is not None}


def byte_level_keys(tokenizer, dialect, size=0):
    keys = vocabulary_keys(tokenizer, size)
    merges = [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    if not merges:  # the gguf package writes no empty list
        keys["tokenizer.ggml.tokens"][len(tokenizer)] = NEVER_IN_TEXT * 2
        keys["tokenizer.ggml.token_type"][len(tokenizer)] = int(TokenType.NORMAL)
        merges = [f"{NEVER_IN_TEXT} {NEVER_IN_TEXT}"]
    return keys | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": dialect,
        "tokenizer.ggml.merges": merges,
    }
