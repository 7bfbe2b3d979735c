"""What the front process reads from a model's folder or GGUF file: all but the weights."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import BadValue
from ..sampling import SamplingParams
from . import rules
from .config import ModelConfig
from .families import model_config
from .files import Values, read_values, unusable
from .gguf.architectures import gguf_config
from .gguf.generation import generation_values
from .gguf.header import read_header, refusal
from .gguf.token_table import read_token_table
from .gguf.tokenizer import build_tokenizer, embedded_templates, end_tokens
from .source import read_whole_config, text_config
from .templates import chosen_template, working_templates
from .tokenizer import folder_templates, read_tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """A model that can be served, as far as can be told without its weights."""

    path: Path  # a folder or a GGUF file
    config: ModelConfig
    tokenizer: Any
    stop_tokens: frozenset[int]
    sampling: SamplingParams  # the defaults, which a request may override
    chat_opening: str = ""  # what every chat starts with, though the template may not write it


def sampling_defaults(generation: Values) -> SamplingParams:
    """The checkpoint's values, and OpenAI's where it has none."""
    given = {name: generation[name] for name in rules.SAMPLING if generation.get(name) is not None}
    if generation.get("do_sample") == 0:
        given["temperature"] = 0.0
    return SamplingParams(**given)


def stop_tokens(eos_ids: dict[Path, Any], tokenizer: Any, vocabulary: int) -> frozenset[int]:
    """The end tokens that the files and the tokenizer name.

    Published configs name ids such as -1, which no reply can hold. Those are left out if another remains.
    """
    size = max(vocabulary, len(tokenizer))
    tokens = {tokenizer.eos_token_id} - {None}
    strays = {}
    for path, named in eos_ids.items():
        for token in [named] if isinstance(named, int) else named or []:
            if 0 <= token < size:
                tokens.add(token)
            else:
                strays[path] = BadValue("eos_token_id", token, f"the vocabulary has ids from 0 to {size - 1}")
    for path, stray in strays.items():
        if not tokens:
            raise unusable(path, stray)
        log.warning("%s: %s. Replies end at %s", path, stray, sorted(tokens))
    return frozenset(tokens)


def read_checkpoint(path: Path, chat_template: Path | None = None) -> Checkpoint:
    """Raises StartupError, with what to do about it, if the path holds no model that can be served.

    With `chat_template`, the model's own templates are not even tried.
    """
    return read_folder(path, chat_template) if path.is_dir() else read_gguf(path, chat_template)


def read_gguf(path: Path, chat_template: Path | None) -> Checkpoint:
    header = read_header(path)
    config = gguf_config(header)
    table = read_token_table(header)
    if table.stored_count != config.vocabulary:
        raise refusal(path, f"it has {table.stored_count:,} tokens, and embeddings for {config.vocabulary:,}")
    tokenizer = build_tokenizer(header, table)
    if chat_template:
        tokenizer.chat_template = chosen_template(tokenizer, chat_template)
    else:
        advice = "Give a working one with --chat-template"
        tokenizer.chat_template = working_templates(tokenizer, embedded_templates(header), advice)
    sampling = sampling_defaults(generation_values(header))
    # llama.cpp adds the BOS to chats too, so some converters take it out of the template.
    opening = tokenizer.bos_token if tokenizer.add_bos_token else ""
    return Checkpoint(path, config, tokenizer, end_tokens(table), sampling, opening)


def read_folder(folder: Path, chat_template: Path | None) -> Checkpoint:
    config_path = folder / "config.json"
    generation_path = folder / "generation_config.json"
    whole = read_whole_config(folder)
    source = text_config(whole)
    try:
        config = model_config(source)
    except Exception as error:  # BadValue, or any kind from transformers' RoPE functions
        raise unusable(config_path, error) from error
    generation = read_values(generation_path, rules.GENERATION)
    tokenizer = read_tokenizer(folder, whole)
    if chat_template:
        tokenizer.chat_template = chosen_template(tokenizer, chat_template)
    else:
        advice = "Correct the template, or remove it to serve completions only"
        tokenizer.chat_template = working_templates(tokenizer, folder_templates(folder, tokenizer), advice)
    eos_ids = {
        generation_path: generation.get("eos_token_id"),
        config_path: getattr(source, "eos_token_id", None),
    }
    stops = stop_tokens(eos_ids, tokenizer, config.vocabulary)
    return Checkpoint(folder, config, tokenizer, stops, sampling_defaults(generation))
