"""What the front process reads from a model's folder or GGUF file: all but the weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..chat.formats import reply_ends
from ..errors import BadValue, StartupError
from ..generation import Capability
from ..sampling import SamplingParams
from . import rules
from .config import DecoderConfig, EncoderConfig, FallbackConfig, ModelConfig, Pooling
from .encoder_families import encoder_config, is_encoder
from .families import FAMILIES, model_config
from .files import Values, read_values, unusable
from .gguf.architectures import gguf_config
from .gguf.generation import generation_values
from .gguf.header import read_header, refusal
from .gguf.token_table import read_token_table
from .gguf.tokenizer import build_tokenizer, embedded_templates, end_tokens
from .kinds import ENCODER_FAMILIES
from .sentence_files import InputRules, read_input_rules, read_pooling
from .source import read_whole_config, text_config
from .templates import chosen_template, working_templates
from .tokenizer import folder_templates, read_tokenizer
from .vision.family import Vision
from .vision.reading import read_vision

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
    input_rules: InputRules = field(default_factory=InputRules)  # an embedder's or a reranker's
    vision: Vision | None = None

    @property
    def capabilities(self) -> tuple[Capability, ...]:
        config = self.config
        if not isinstance(config, FallbackConfig) and config.pooling:
            return ("embedding",)
        if isinstance(config, EncoderConfig):
            return ("rerank",)
        return ("completion", "vision") if self.vision else ("completion",)


def sampling_defaults(generation: Values) -> SamplingParams:
    """The checkpoint's values, and OpenAI's where it has none."""
    given = {name: generation[name] for name in rules.SAMPLING if generation.get(name) is not None}
    if generation.get("do_sample") == 0:
        given["temperature"] = 0.0
    return SamplingParams(**given, suppressed=tuple(generation.get("suppress_tokens") or ()))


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


def with_reply_ends(stops: frozenset[int], tokenizer: Any) -> frozenset[int]:
    """Some of gpt-oss's files lack the end of a call, or name that of a message, which ends no reply."""
    ends, inner = reply_ends(tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else "")
    ids = tokenizer.get_added_vocab()
    known = {ids[tag] for tag in ends if tag in ids}
    return (stops - {ids.get(tag) for tag in inner}) | known if known else stops


def read_checkpoint(path: Path, chat_template: Path | None = None, max_image_tokens: int = 0) -> Checkpoint:
    """Raises StartupError, with what to do about it, if the path holds no model that can be served.

    With `chat_template`, the model's own templates are not even tried. Without `max_image_tokens`, a
    multimodal model is read as its text part.
    """
    if not path.is_dir():
        return read_gguf(path, chat_template)
    whole = read_whole_config(path)
    pooling = read_pooling(path)
    if pooling or is_encoder(whole):
        return read_pooler(path, whole, pooling)
    return read_generator(path, whole, chat_template, max_image_tokens)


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
    stops = with_reply_ends(end_tokens(table), tokenizer)
    return Checkpoint(path, config, tokenizer, stops, sampling, opening)


@contextmanager
def blaming(config_path: Path) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # BadValue, or any kind from transformers' RoPE functions
        raise unusable(config_path, error) from error


def embedding_decoder(folder: Path, whole: Any, pooling: Pooling) -> DecoderConfig:
    if whole.model_type not in FAMILIES:
        families = ", ".join(ENCODER_FAMILIES)
        raise StartupError(
            f"{whole.model_type} embedders are not supported. "
            f"These are: {families}, and decoders such as qwen3"
        )
    config = model_config(whole)
    if isinstance(config, FallbackConfig):
        raise StartupError(f"the embedder in {folder} is not supported: {config.reason}")
    if hasattr(whole, "auto_map") or not getattr(whole, "is_causal", True):
        raise StartupError(
            f"the embedder in {folder} has custom code or is not causal, which is not supported"
        )
    if pooling.modes != ("lasttoken",):
        raise StartupError(
            f"{folder} pools by {' and '.join(pooling.modes)}; a decoder must use its last token"
        )
    return replace(config, pooling=pooling)


def read_pooler(folder: Path, whole: Any, pooling: Pooling | None) -> Checkpoint:
    """An embedder, or without a pooling a cross-encoder."""
    config: DecoderConfig | EncoderConfig
    with blaming(folder / "config.json"):
        if pooling and not is_encoder(whole):
            config = embedding_decoder(folder, whole, pooling)
        else:
            config = encoder_config(folder, whole, pooling)
    tokenizer = read_tokenizer(folder, whole)
    tokenizer.chat_template = None
    input_rules = read_input_rules(folder)
    longest = min(config.positions, input_rules.most_tokens or tokenizer.model_max_length)
    config = replace(config, positions=int(longest))
    return Checkpoint(folder, config, tokenizer, frozenset(), SamplingParams(), input_rules=input_rules)


def read_generator(folder: Path, whole: Any, chat_template: Path | None, max_image_tokens: int) -> Checkpoint:
    config_path = folder / "config.json"
    generation_path = folder / "generation_config.json"
    source = text_config(whole)
    with blaming(config_path):
        config = model_config(source)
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
    stops = with_reply_ends(stop_tokens(eos_ids, tokenizer, config.vocabulary), tokenizer)
    vision = None
    if isinstance(config, DecoderConfig):
        vision = read_vision(folder, whole, tokenizer, max_image_tokens)
        config = replace(config, vision=vision.config if vision else None)
    return Checkpoint(folder, config, tokenizer, stops, sampling_defaults(generation), vision=vision)
