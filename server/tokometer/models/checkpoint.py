"""What the front process reads from a model's folder: all but the weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from ..errors import StartupError
from ..sampling import SamplingParams
from .config import ModelConfig
from .families import FAMILIES, model_config


@dataclass(frozen=True)
class Checkpoint:
    """A model that can be served, as far as can be told without its weights."""

    folder: Path
    config: ModelConfig
    tokenizer: Any
    stop_tokens: frozenset[int]
    sampling: SamplingParams  # the defaults, which a request may override


def read_source_config(folder: Path) -> Any:
    """transformers' config for the text part of the model."""
    if not (folder / "config.json").exists():
        raise StartupError(f"{folder} has no config.json; GGUF and other single-file formats are not read")
    source = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if getattr(source, "quantization_config", None):
        raise StartupError("quantised checkpoints are not read; serve the 16-bit one with --quantize")
    text = source.get_text_config()
    causal = text.model_type in FAMILIES or source.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_decoder = getattr(source, "is_decoder", False)
    masked = source.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder
    if not causal or source.is_encoder_decoder or masked:
        raise StartupError(f"{source.model_type} is not a causal language model")
    if getattr(source, "tie_word_embeddings", False):  # a multimodal model may say so only on the outside
        text.tie_word_embeddings = True
    return text


def sampling_defaults(generation: GenerationConfig) -> SamplingParams:
    """The checkpoint's values, and OpenAI's where it has none."""
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    given = {name: value for name in names if (value := getattr(generation, name)) is not None}
    if generation.do_sample is False:
        given["temperature"] = 0.0
    return SamplingParams(**given)


def read_checkpoint(folder: Path) -> Checkpoint:
    """Raises StartupError, with what to do about it, if the folder holds no model that can be served."""
    try:
        source = read_source_config(folder)
        config = model_config(source)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        has_defaults = (folder / "generation_config.json").exists()
        generation = GenerationConfig.from_pretrained(folder) if has_defaults else GenerationConfig()
    except StartupError:
        raise
    except Exception as error:  # transformers raises many kinds for a damaged or unknown file
        raise StartupError(f"cannot read the model in {folder}: {error}") from error
    has_vocabulary = len(tokenizer) > len(tokenizer.added_tokens_decoder)
    if not has_vocabulary or not tokenizer.is_fast:
        raise StartupError(f"{folder} has no tokenizer.json")
    stop_tokens: set[int] = set()
    for named in (generation.eos_token_id, getattr(source, "eos_token_id", None), tokenizer.eos_token_id):
        stop_tokens.update([named] if isinstance(named, int) else named or [])
    return Checkpoint(folder, config, tokenizer, frozenset(stop_tokens), sampling_defaults(generation))
