"""Shrinks any model type's default config, and builds a random model of it."""

import copy

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForTextToWaveform,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from tests.support.checkpoints import END, randomised

from .overrides import OVERRIDES, VALID_DEFAULTS
from .sizes import DEPTH_KEYS, HEADS, SIZES, VOCABULARY

MOST_PARAMETERS = 30_000_000
LEAST_DEPTH = 2
NEEDED = ("head_dim", "num_experts_per_tok", "n_routed_experts")  # some defaults leave these out
LAYER_KINDS = ("layer_types", "mlp_layer_types", "layers_block_type", "indexer_types", "no_rope_layers")


def least_depth(values, depth):
    """So many of the first layers have one of every kind."""
    lists = [values[key] for key in LAYER_KINDS if values.get(key)]
    needed = [kinds.index(kind) + 1 for kinds in lists for kind in kinds]
    return min(depth, max([LEAST_DEPTH, *needed]))


def shrunk_values(default):
    """Only those that change, so that the config's class derives the others again."""
    values = vars(default)
    numbers = {key: value for key, value in values.items() if type(value) is int and value > 0}
    small = {key: SIZES[key] for key in numbers if key in SIZES}
    small |= {key: SIZES[key] for key in NEEDED if key in values and values[key] is None}
    small |= {key: least_depth(values, numbers[key]) for key in DEPTH_KEYS if key in numbers}
    if "qk_rope_head_dim" in numbers and "head_dim" in numbers:  # latent attention's is what it rotates
        small["head_dim"] = small["qk_rope_head_dim"]
    if "num_key_value_heads" in numbers:
        grouped = numbers["num_key_value_heads"] != numbers.get("num_attention_heads")
        small["num_key_value_heads"] = HEADS // 2 if grouped else HEADS
    for key, value in numbers.items():
        if key.endswith(("_token_id", "_token_index")) and value >= END:
            small[key] = VOCABULARY - 1
    if "eos_token_id" in values:
        small["eos_token_id"] = END
    if default.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or "is_decoder" in values:
        small["is_decoder"] = True
    return small


def tiny_config(default, overrides):
    """The overrides of a part, such as text_config, are a dict under its name."""
    overrides = copy.deepcopy(OVERRIDES.get(default.model_type, {}) | overrides)
    values = shrunk_values(default)
    for name, part in vars(default).items():
        if isinstance(part, PreTrainedConfig):
            values[name] = tiny_config(part, overrides.pop(name, {}))
    return type(default)(**values | overrides)


def published_class(config):
    """A multimodal checkpoint holds the whole model, and not only its text part."""
    if "text_config" in vars(config) and config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return AutoModelForImageTextToText
    return AutoModelForTextToWaveform if "audio_encoder" in vars(config) else AutoModelForCausalLM


def tiny_model(model_type, **overrides):
    """Attention is eager, since that is each model's definition."""
    default = CONFIG_MAPPING[model_type](**copy.deepcopy(VALID_DEFAULTS.get(model_type, {})))
    config = tiny_config(default, overrides)
    kind = published_class(config)
    with torch.device("meta"):
        parameters = kind.from_config(copy.deepcopy(config)).num_parameters()
    if parameters > MOST_PARAMETERS:
        raise ValueError(f"it still has {parameters:,} parameters")
    torch.manual_seed(0)
    return randomised(kind.from_config(config, attn_implementation="eager", dtype=torch.float32))
