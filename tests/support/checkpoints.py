"""The models that tests run on: small real ones, and tiny ones saved by transformers."""

from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, TokenizersBackend

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"

END, START = 256, 257
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = (
    "{% if tools %}<|start|>system\nCall these in <tool_call> tags: {{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)

QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
HYBRID_EXPERTS = HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 28}
GPT_OSS = {
    "head_dim": 20,
    "sliding_window": 19,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.2,  # which a fifth of the random gates exceed
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "truncate": False,
    },
}
# The sizes of Gemma 4 have different parts. This is 31B's and 12B's, where full layers have keys as values.
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 19,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
GEMMA4_SHARED = GEMMA4 | {  # E2B's and E4B's
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 300,
}
GEMMA4_EXPERTS = GEMMA4 | {  # 26B-A4B's
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 20,
}


def byte_tokenizer(template=TEMPLATE, words=(), special=()):
    """One token for each byte, then the control tokens, the tags and any further words."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|start|>", *special])
    backend.add_tokens([*TAGS, *words])
    return TokenizersBackend(tokenizer_object=backend, eos_token="<|end|>", chat_template=template)


def random_model(model_type="llama", **overrides):
    shape = {
        "vocab_size": 300,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "eos_token_id": END,
        "bos_token_id": None,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    return randomised(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | overrides)))


def randomised(model):
    """Norms and biases are random too, since their defaults would hide mistakes."""
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-6, -1)  # by default a state fades within a token or two
        elif name.endswith("sinks"):
            parameter.uniform_(1, 5)  # enough to count beside a window of keys
        elif parameter.ndim == 1:
            parameter += torch.randn_like(parameter) * 0.3
        else:
            parameter.normal_(std=1.5 * parameter.shape[-1] ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.4, 0.9)
    return model


def save(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder


def save_scripted(folder, script, template=TEMPLATE):
    """A model that follows each token of the script with the next, whatever came before."""
    tokenizer = byte_tokenizer(
        template, words=[word for word in script if len(word) > 1 and word not in [*TAGS, "<|end|>"]]
    )
    model = random_model(hidden_size=48, tie_word_embeddings=False, max_position_embeddings=2048)
    for name, parameter in model.named_parameters():
        parameter.fill_(1 if "norm" in name else 0)
    for slot, (token, follower) in enumerate(pairwise(tokenizer.encode(word)[0] for word in script)):
        model.model.embed_tokens.weight[token, slot] = 1
        model.lm_head.weight[follower, slot] = 10
    return save(model, folder, tokenizer)
