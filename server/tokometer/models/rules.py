"""What the keys of a checkpoint's configs may hold. A key that is absent, or has no rule, passes."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictStr

from .files import Integer, Number, Rules, TokenIds

MAX_INT32 = 2**31 - 1  # the kernels' integers
# Far above any model's. They keep a slip from taking hours and gigabytes before the weights contradict it.
MAX_LAYERS = 10_000
MAX_WIDTH = 1 << 20

Count = Annotated[Integer, Field(ge=1, le=MAX_WIDTH)]
CountOrZero = Annotated[Integer, Field(ge=0, le=MAX_WIDTH)]  # configs give 0 for parts that a model lacks
Layers = Annotated[Integer, Field(ge=1, le=MAX_LAYERS)]
Positions = Annotated[Integer, Field(ge=1, le=MAX_INT32)]
Positive = Annotated[Number, Field(gt=0)]
NotNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Switch = Literal[True, False, 0, 1] | None


def no_limit_as_zero(top_k: int) -> int:
    return max(top_k, 0)  # -1 is another way to say it


# The ranges are those of a request.
SAMPLING: Rules = {
    "temperature": Annotated[Number, Field(ge=0, le=100)] | None,
    "top_p": Fraction | None,
    "top_k": Annotated[Integer, Field(ge=-1, le=MAX_INT32), AfterValidator(no_limit_as_zero)] | None,
    "min_p": Fraction | None,
    "repetition_penalty": Annotated[Number, Field(ge=0.01, le=100)] | None,
}
GENERATION: Rules = {
    **SAMPLING,
    "do_sample": Switch,
    "eos_token_id": TokenIds,
    "suppress_tokens": list[Integer] | None,
}

# These mean the same in every architecture. transformers knows which may be null, and checks other types.
ANY_MODEL: Rules = {
    "model_type": StrictStr,
    "eos_token_id": TokenIds,
    "vocab_size": Annotated[Integer, Field(ge=1, le=MAX_INT32)] | None,
    **dict.fromkeys(("hidden_size", "n_embd", "num_attention_heads", "n_head"), Count | None),
    **dict.fromkeys(("num_hidden_layers", "n_layer"), Layers | None),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), Positions | None),
    **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"), Fraction | None),
    "rope_theta": Positive | None,
}

ROPE: Rules = {
    **dict.fromkeys(("rope_type", "type"), StrictStr | None),
    **dict.fromkeys(("rope_theta", "factor", "attention_factor"), Positive | None),
    **dict.fromkeys(("low_freq_factor", "high_freq_factor"), Positive),
    **dict.fromkeys(("beta_fast", "beta_slow", "mscale", "mscale_all_dim"), NotNegative | None),
    "original_max_position_embeddings": Positions,
    "partial_rotary_factor": Fraction,
    **dict.fromkeys(("short_factor", "long_factor"), list[Positive]),
    "llama_4_scaling_beta": NotNegative | None,
}
ROPE_BY_LAYER: Rules = {**ROPE, "full_attention": ROPE, "sliding_attention": ROPE}

# For the families that run on our decoder. Other architectures give some of these keys other meanings.
OWN_FAMILY: Rules = {
    **ANY_MODEL,
    "num_key_value_heads": Count | None,
    "head_dim": CountOrZero | None,
    "sliding_window": Annotated[Integer, Field(le=MAX_INT32)] | None,  # any value, where no layer slides
    **dict.fromkeys(("rope_parameters", "rope_scaling"), ROPE_BY_LAYER),
    "rope_local_base_freq": Positive,
    "partial_rotary_factor": Fraction | None,
    "original_max_position_embeddings": Positions | None,
    **dict.fromkeys(("intermediate_size", "shared_intermediate_size"), CountOrZero),
    "shared_expert_intermediate_size": CountOrZero,
    **dict.fromkeys(("moe_intermediate_size", "top_k_experts"), CountOrZero | None),
    **dict.fromkeys(("swiglu_limit", "swiglu_alpha"), Positive),
    "global_head_dim": Count,
    "num_global_key_value_heads": Count | None,
    "num_kv_shared_layers": CountOrZero,
    **dict.fromkeys(("hidden_size_per_layer_input", "vocab_size_per_layer_input"), CountOrZero | None),
    **dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok"), CountOrZero | None),
    **dict.fromkeys(("decoder_sparse_step", "no_rope_layer_interval", "query_pre_attn_scalar"), Count),
    **dict.fromkeys(("attention_multiplier", "embedding_multiplier", "residual_multiplier"), Positive),
    "logits_scaling": Positive,
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), NotNegative | None),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim"), Count),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), Count),
}


def token_text(token: Any) -> Any:
    """A special token is saved as its text, or as an object that holds it."""
    return token.get("content", token) if isinstance(token, dict) else token


def named_templates(templates: Any) -> Any:
    """A file holds one template, or several with names, as a list or as an object."""
    if isinstance(templates, list) and all(isinstance(entry, dict) for entry in templates):
        return {str(entry.get("name")): entry.get("template") for entry in templates}
    return templates


TokenText = Annotated[StrictStr, BeforeValidator(token_text)]
TEMPLATE: Rules = {
    "chat_template": Annotated[dict[str, StrictStr] | StrictStr, BeforeValidator(named_templates)] | None
}
TOKENIZER: Rules = {
    **TEMPLATE,
    **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), TokenText | None),
    **dict.fromkeys(("add_bos_token", "add_eos_token", "add_prefix_space", "split_special_tokens"), Switch),
    "added_tokens_decoder": dict[int, TokenText],
    "model_max_length": Annotated[float, Field(strict=True)] | None,  # Infinity is in use
    "tokenizer_class": StrictStr | None,
}
