"""The small values that stand in for those of a default config."""

VOCABULARY = 300
POSITIONS = 48
WIDTH = 64
HEADS = 4
HEAD_DIM = WIDTH // HEADS
WINDOW = 10  # longer than the probe that a start runs, as real ones are, and well within the context
EXPERTS = 4

DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")

KEYS_BY_SIZE = (
    (VOCABULARY, "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (POSITIONS, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length"),
    (WIDTH, "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim"),
    (WIDTH, "input_embedding_size output_embedding_size out_hidden_size lru_width ple_embed_dim"),
    (48, "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff d_ff"),
    (48, "dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp feed_forward_size"),
    (48, "mlp_only_intermediate_size mlp_dim"),
    (32, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size router_hidden_size"),
    (32, "shared_expert_intermediate_size shared_experts_intermediate_size"),
    (32, "moe_shared_expert_intermediate_size"),
    (HEADS, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (HEADS, "decoder_attention_heads encoder_attention_heads"),
    (HEADS, "num_decoder_attention_heads num_encoder_attention_heads"),
    (HEAD_DIM, "head_dim d_head dim_head kv_channels attention_head_size swa_head_dim v_head_dim"),
    (2, "swa_num_key_value_heads num_decoder_layers num_encoder_layers depth"),
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    (WINDOW, "keep_window_size index_topk rel_extent"),
    (2 * WINDOW, "local_attention"),  # it counts both sides
    # Experts
    (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk"),
    (1, "n_group topk_group num_expert_group first_k_dense_replace"),
    # Latent and sparse attention
    (16, "kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    (16, "index_n_heads indexer_n_heads"),  # with few, scores tie at zero and the choice is arbitrary
    (12, "indexer_budget"),
    # Recurrent layers
    (16, "linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (16, "mamba_d_head mamba_head_dim mamba_headdim"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size mamba_dt_rank time_step_rank"),
    (8, "chunk_size mamba_chunk_size"),
    (4, "linear_num_heads linear_num_value_heads"),
    (2, "linear_num_key_heads n_groups"),
    # Further tables and low ranks
    (8, "hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank loop_gate_rank"),
    (200, "ngram_vocab_size_base"),
    (2, "split_ngram_parts heads_per_ngram"),
)
SIZES = {key: size for size, keys in KEYS_BY_SIZE for key in keys.split()}
