"""Reads config.json into transformers' config, which is the source of ours."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from ..errors import BadValue, StartupError
from . import rules
from .families import FAMILIES
from .files import Rules, Values, checked, read_values, unusable
from .quantization import read_scheme


def rules_for(values: Values) -> Rules:
    """A multimodal model has the keys of its text part under text_config."""
    known = rules.OWN_FAMILY if str(values.get("model_type")) in FAMILIES else rules.ANY_MODEL
    text = values.get("text_config")
    return {**known, "text_config": rules_for(text) if isinstance(text, dict) else {}}


def config_class(values: Values) -> Any:
    model_type = values.get("model_type", "")
    if model_type == "mistral" and "layer_types" in values:  # as AutoConfig has it
        return CONFIG_MAPPING["ministral"]
    if model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type]
    if "auto_map" in values:
        raise StartupError(f"{model_type} needs the checkpoint's custom code, which is never run")
    raise BadValue("model_type", model_type, "should be one that the installed transformers knows")


def read_whole_config(folder: Path) -> Any:
    """What AutoConfig would give, but from checked values. Raises StartupError."""
    path = folder / "config.json"
    if not path.exists():
        raise StartupError(f"{folder} has no config.json; to serve a GGUF file, give its own path")
    read_scheme(read_values(path, {}), path)  # transformers would not say where the JSON is broken
    try:
        values, _ = PreTrainedConfig.get_config_dict(folder)
        values = checked(values, rules_for(values))
        kind = config_class(values)
        return kind.from_dict(values | {"model_type": kind.model_type}, name_or_path=str(folder))
    except StartupError:
        raise
    except Exception as error:  # transformers raises many kinds
        raise unusable(path, error) from error


def text_config(whole: Any) -> Any:
    """The config of the model's text part. Raises StartupError for a kind of model that is not served."""
    text = whole.get_text_config(decoder=True)  # MusicGen has one for its encoder too
    causal = text.model_type in FAMILIES or whole.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_decoder = getattr(whole, "is_decoder", False)
    masked = whole.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder
    if not causal or whole.is_encoder_decoder or masked:
        raise StartupError(f"{whole.model_type} is not a causal language model")
    if getattr(whole, "tie_word_embeddings", False):  # a multimodal model may say so only on the outside
        text.tie_word_embeddings = True
    return text
