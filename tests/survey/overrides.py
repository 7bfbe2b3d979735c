"""What a model type needs besides small sizes: values that fit together, and its features turned on."""

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .sizes import EXPERTS, HEAD_DIM, HEADS, POSITIONS, VOCABULARY, WIDTH, WINDOW

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"


def layers(*kinds, key="layer_types"):
    return {"num_hidden_layers": len(kinds), key: list(kinds)}


SHARED_KV = layers(SLIDING, FULL, SLIDING, FULL) | {"num_kv_shared_layers": 2}
GEMMA4 = SHARED_KV | {"global_head_dim": 2 * HEAD_DIM, "final_logit_softcapping": 5.0}
DRAFTING_GEMMA4 = {
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "num_kv_shared_layers": 4,
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW} | layers(SLIDING, FULL)
BLT_PART = {"hidden_size_global": WIDTH}
TIGHT_CAP = {"attn_logit_softcapping": 1.0}  # small random scores would never reach the default

# For default configs that transformers itself refuses.
VALID_DEFAULTS = {
    "gemma4_assistant": {
        "text_config": {"model_type": "gemma4_text", **DRAFTING_GEMMA4, **layers(*[FULL] * 4)}
    }
}

OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 100, "local_attention_window_len": WINDOW},
    "blt_local_decoder": BLT_PART,
    "blt_local_encoder": BLT_PART,
    "cohere_compass_text": layers(SLIDING, FULL)
    | {
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
            FULL: None,
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "o_groups": 2,
        "index_topk": 4,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 12},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 1.0},
    "dots1": {"n_shared_experts": 1, "max_window_layers": 1},
    "dots3_note_text": {
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 16,
    },
    "dots3_note_vision_encoder": {
        "num_hidden_layers": 2,
        "pyramid_num_routed": [-1, EXPERTS],
        "adapter_in_dim": WIDTH,
        "adapter_out_dim": WIDTH,
    },
    "dots3_note_audio_encoder": {"adapter_input_size": WIDTH, "adapter_out_dim": WIDTH},
    "emu3": {"vocabulary_map": {"<|extra_200|>": VOCABULARY - 2, "<image>": VOCABULARY - 1}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 2], "codebook_size": 16},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH},
    "gemma2": TIGHT_CAP,
    "gemma3n_text": SHARED_KV,
    "gemma4_assistant": {"text_config": DRAFTING_GEMMA4},
    "gemma4_text": GEMMA4,
    "gemma4_unified_assistant": {"text_config": {"num_kv_shared_layers": 4}},
    "gemma4_unified_text": GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": layers(LINEAR, FULL) | {"position_embedding_type": "rope"},
    "inkling2_loop_text": {
        "n_layers_per_attn_res_block": 2,
        "loop_layer_index_start": 2,
        "loop_layer_index_end": 4,
        "unpadded_vocab_size": VOCABULARY - 10,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "num_hidden_layers": 10,
        "index_num_heads": 2,
        "index_pool_size": 16,
        "index_compression": 4,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
    },
    "laguna": layers(FULL, SLIDING),
    "lfm2": layers("conv", FULL),
    "lfm2_moe": layers("conv", FULL, "conv"),
    "mamba2": {"num_heads": 2 * HEADS},
    "mellum": layers(SLIDING, FULL),
    "minimax_m3_vl_text": layers(FULL, "indexed_attention")
    | {"index_n_heads": 2, "index_block_size": 4, "index_topk_blocks": 3},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2": QWEN_WINDOW,
    "qwen2_moe": QWEN_WINDOW,
    "qwen3": QWEN_WINDOW,
    "qwen4_exp_text": {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD_DIM,
        "indexer_budget": 12,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [1],
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {  # LSH layers hash at random, so they have no one right result
        "attn_layers": ["local", "local"],
        "local_attn_chunk_length": WINDOW + 2,
        "axial_pos_shape": [4, POSITIONS // 4],
        "axial_pos_embds_dim": [WIDTH // 2, WIDTH // 2],
    },
    "starcoder2": {"sliding_window": WINDOW},
    "vaultgemma": TIGHT_CAP,
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 2 * WIDTH, "embedding_dim": 2 * WIDTH},
    "xmod": {"default_language": "en_XX"},
    "zamba": layers(LINEAR, "hybrid", LINEAR, "hybrid", key="layers_block_type"),
    "zamba2": layers(LINEAR, "hybrid", LINEAR, "hybrid", key="layers_block_type") | {"use_mem_rope": True},
    "zaya": {"num_experts_per_tok": 1},
}

LONG_ROPE = {
    "original_max_position_embeddings": POSITIONS // 2,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * (HEAD_DIM // 2),
        "long_factor": [4.0] * (HEAD_DIM // 2),
    },
}

# Published shapes that a type's own case does not cover. Each is a model type and further overrides.
VARIANTS = {
    "falcon+alibi": ("falcon", {"alibi": True, "multi_query": False, "num_key_value_heads": HEADS}),
    "gemma4_text+experts": (
        "gemma4_text",
        {
            "enable_moe_block": True,
            "num_experts": EXPERTS,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "llama+stray-window": ("llama", {"sliding_window": WINDOW}),
    "mistral3+whole": ("mistral3", {}),
    "phi3+longrope": ("phi3", LONG_ROPE),
}
CASES = {name: (name, {}) for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES} | VARIANTS
