"""Writes a transformers model as a GGUF file, in the layout that llama.cpp reads."""

import json
import re
from dataclasses import dataclass

import gguf
import torch
from gguf import GGUFValueType, TokenType
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.blocks import random_blocks
from tests.support.checkpoints import SMOL, byte_tokenizer
from tokometer.models.hub import locate
from tokometer_kernels.blocks import Blocks, block_size, format_of, ggml_type

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "granite": "granite",
    "granitemoehybrid": "granite",
    "granitemoe": "granitemoe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
INTERLEAVED = ("llama", "smollm3", "granite", "granitemoe")
OFFSET_NORMS = ("gemma3", "qwen35", "qwen35moe")
NEVER_IN_TEXT = "\xff"  # as a byte of UTF-8

# Tensors that hold several of GGUF's, or that the gguf package's table lacks.
OWN_NAMES = {
    "experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "experts.down_proj": ("ffn_down_exps.weight",),
    "shared_mlp.input_linear.weight": ("ffn_gate.weight", "ffn_up.weight"),
    "shared_mlp.output_linear.weight": ("ffn_down.weight",),
    "router.weight": ("ffn_gate_inp.weight",),
    "linear_attn.dt_bias": ("ssm_dt.bias",),
}


@dataclass
class Gguf:
    """A file's keys and tensors, which a test may change before it saves them."""

    keys: dict
    tensors: dict

    def save(self, path, tensors_in_a_part=0):
        """Gives the path of the file, or of its first part."""
        keys = dict(self.keys)
        writer = gguf.GGUFWriter(
            path,
            keys.pop("general.architecture"),
            split_max_tensors=tensors_in_a_part,
            small_first_shard=tensors_in_a_part > 0,
        )
        for key, value in keys.items():
            unsigned = type(value) is int and value >= 0
            writer.add_key_value(
                key, value, GGUFValueType.UINT32 if unsigned else GGUFValueType.get_type(value)
            )
        for name, tensor in self.tensors.items():
            data = tensor.data.contiguous().view(torch.uint8)
            writer.add_tensor(name, data.numpy(), raw_dtype=ggml_type(format_of(tensor)))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def as_gguf(model, tokenizer=None, block_rows=None):
    """`block_rows` is what `quantise` gave for this model."""
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    keys = {"general.architecture": architecture}
    keys |= {f"{architecture}.{key}": value for key, value in shape_keys(config).items()}
    keys |= byte_level_keys(tokenizer or byte_tokenizer(), "gpt-2", config.vocab_size)
    tensors = {name: in_layout(name, tensor, config) for name, tensor in named_tensors(model)}
    if block_rows:
        tensors = {name: in_blocks(tensor, block_rows) for name, tensor in tensors.items()}
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(
            torch.arange(0, config.head_dim, 2) / config.head_dim
        )
        tensors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    return Gguf(keys, tensors)


# Keys


def head_dim(config):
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
        keys["expert_used_count"] = config.num_experts_per_tok
    if "ssm.state_size" in keys:
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["full_attention_interval"] = config.layer_types.index("full_attention") + 1
    return keys | rope_keys(config)


def rope_keys(config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    rotated = int(head_dim(config) * rope.get("partial_rotary_factor", 1))
    keys = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": rotated}
    if "sliding_attention" in config.rope_parameters:
        keys["rope.freq_base_swa"] = config.rope_parameters["sliding_attention"]["rope_theta"]
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if config.model_type.startswith("qwen3_5"):  # an image's three axes, which are all one for text
        keys["rope.dimension_sections"] = [rotated // 2 - 2, 1, 1, 0]
    return keys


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


# Tensors


def named_tensors(model):
    architecture = ARCHITECTURES[model.config.model_type]
    [kind] = [kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    table = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers)
    for name, tensor in model.named_parameters():  # which leaves out a tied head
        if own := next((parts for end, parts in OWN_NAMES.items() if name.endswith(end)), None):
            layer = re.search(r"\d+", name)[0]
            halves = tensor.chunk(2, dim=-2) if len(own) == 2 else [tensor]
            yield from ((f"blk.{layer}.{part}", half) for part, half in zip(own, halves, strict=True))
        else:
            yield table.get_name(name, try_suffixes=(".weight", ".bias")), tensor


def in_layout(name, tensor, config):
    architecture = ARCHITECTURES[config.model_type]
    module = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)
    if module in ("attn_q", "attn_k") and architecture in INTERLEAVED:
        return tensor.unflatten(0, (-1, 2, head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)
    if module.endswith("norm") and module != "ssm_norm" and architecture in OFFSET_NORMS:
        return tensor + 1
    if module == "ffn_gate_inp_shexp":
        return tensor[0]
    if module in ("attn_qkv", "ssm_conv1d"):
        keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat((tensor[:keys], tiled(tensor[keys:], config))).squeeze(1)
    if module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt"):
        return tiled(tensor, config)
    if module == "ssm_a":
        return -tiled(tensor, config).exp()
    if module == "ssm_out":
        return tiled(tensor.T, config).T
    return tensor


def tiled(rows, config):
    """From value heads that are grouped by their key head, to ones that take the key heads in turn."""
    group = config.linear_num_value_heads // config.linear_num_key_heads
    return rows.unflatten(0, (config.linear_num_key_heads, group, -1)).transpose(0, 1).flatten(0, 2)


def quantise(model, formats):
    """Gives the matrices the values of random blocks, taking the formats in turn.

    The result finds a row's blocks by its values, wherever a layout moves the row.
    """
    block_rows = {}
    matrices = [tensor for tensor in model.parameters() if tensor.ndim > 1]
    for number, tensor in enumerate(matrices):
        format = formats[number % len(formats)]
        rows = tensor.flatten(0, -2)
        if rows.shape[1] % block_size(format)[0] == 0 and len(rows) > 1:
            blocks = random_blocks(format, *rows.shape)
            rows.copy_(blocks.float())
            block_rows |= {
                row.numpy().tobytes(): (format, data) for row, data in zip(rows, blocks.data, strict=True)
            }
    return block_rows


def in_blocks(tensor, block_rows):
    rows = [block_rows.get(row.float().numpy().tobytes()) for row in tensor.reshape(-1, tensor.shape[-1])]
    if None in rows:
        return tensor
    return Blocks(rows[0][0], torch.stack([data for _, data in rows]).view(*tensor.shape[:-1], -1))


def smol_q8_0():
    """A real model, with its own tokenizer and template."""
    tokenizer = AutoTokenizer.from_pretrained(locate(SMOL))
    model = AutoModelForCausalLM.from_pretrained(locate(SMOL), dtype=torch.float32).requires_grad_(False)
    file = as_gguf(model, tokenizer)
    file.keys |= byte_level_keys(tokenizer, "smollm")
    file.keys["general.file_type"] = int(gguf.LlamaFileType.MOSTLY_Q8_0)
    for name, tensor in file.tensors.items():
        if tensor.ndim == 2:
            data = gguf.quantize(tensor.numpy(), gguf.GGMLQuantizationType.Q8_0)
            file.tensors[name] = Blocks("q8_0", torch.from_numpy(data))
    return file
