"""Writes a transformers model as a GGUF file, in the layout that llama.cpp reads."""

import re
from dataclasses import dataclass

import gguf
import torch
from gguf import GGUFValueType
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.blocks import random_blocks
from tests.support.checkpoints import SMOL, byte_tokenizer
from tests.support.gguf_keys import byte_level_keys, head_dim, rope_tensors, shape_keys
from tokometer.models.hub import locate
from tokometer_kernels.blocks import Blocks, block_size, format_of, ggml_type

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "ministral": "llama",
    "ministral3": "mistral3",
    "mixtral": "llama",
    "phi3": "phi3",
    "gpt_oss": "gpt-oss",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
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
INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
OFFSET_NORMS = ("gemma3", "qwen35", "qwen35moe")

# Tensors that hold several of GGUF's, or that the gguf package's table lacks.
OWN_NAMES = {
    "experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "experts.down_proj": ("ffn_down_exps.weight",),
    "shared_mlp.input_linear.weight": ("ffn_gate.weight", "ffn_up.weight"),
    "shared_mlp.output_linear.weight": ("ffn_down.weight",),
    "router.weight": ("ffn_gate_inp.weight",),
    "linear_attn.dt_bias": ("ssm_dt.bias",),
    "experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
    "experts.down_proj_bias": ("ffn_down_exps.bias",),
    "self_attn.sinks": ("attn_sinks.weight",),
    "layer_scalar": ("layer_output_scale.weight",),
    "router.scale": ("ffn_gate_inp.scale",),
    "router.per_expert_scale": ("ffn_down_exps.scale",),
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
    return Gguf(keys, tensors | rope_tensors(config))


def named_tensors(model):
    architecture = ARCHITECTURES[model.config.model_type]
    [kind] = [kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    table = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, tensor in [*model.named_parameters(), *scalars]:  # which leaves out a tied head
        if own := next((parts for end, parts in OWN_NAMES.items() if name.endswith(end)), None):
            layer = re.search(r"\d+", name)[0]
            for part, piece in pieces(name, tensor, own, architecture):
                yield f"blk.{layer}.{part}", piece
        else:
            yield table.get_name(name, try_suffixes=(".weight", ".bias")), tensor


def pieces(name, tensor, parts, architecture):
    """What each of GGUF's tensors takes of one of transformers'."""
    if architecture == "gemma4" and name.endswith("gate_up_proj"):
        return [("ffn_gate_up_exps.weight", tensor)]
    if architecture == "gpt-oss" and ".experts." in name:
        rows = tensor if name.endswith("bias") else tensor.mT
        return [(part, rows[:, place :: len(parts)]) for place, part in enumerate(parts)]
    return zip(parts, tensor.chunk(2, dim=-2) if len(parts) == 2 else [tensor], strict=True)


def in_layout(name, tensor, config):
    architecture = ARCHITECTURES[config.model_type]
    module = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)
    if module in ("attn_q", "attn_k") and architecture in INTERLEAVED:
        return tensor.unflatten(0, (-1, 2, head_dim(config) // 2)).transpose(1, 2).flatten(0, 2)
    if module.endswith("norm") and module != "ssm_norm" and architecture in OFFSET_NORMS:
        return tensor + 1
    if module == "ffn_gate_inp_shexp":
        return tensor[0]
    if module in ("attn_qkv", "ssm_conv1d") and architecture != "phi3":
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


def quantise(model, formats, only=""):
    """Gives the matrices with `only` in their names the values of random blocks, taking the formats in turn.

    The result finds a row's blocks by its values, wherever a layout moves the row.
    """
    block_rows = {}
    matrices = [
        tensor.mT if model.config.model_type == "gpt_oss" and tensor.ndim == 3 else tensor
        for name, tensor in model.named_parameters()
        if tensor.ndim > 1 and only in name and not name.endswith("bias")
    ]
    for number, tensor in enumerate(matrices):
        format = formats[number % len(formats)]
        rows = tensor.flatten(0, -2)
        if rows.shape[1] % block_size(format)[0] == 0 and len(rows) > 1:
            blocks = random_blocks(format, *rows.shape)
            rows = blocks.float()
            tensor.copy_(rows.view(tensor.shape))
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
