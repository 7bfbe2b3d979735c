"""Checks that a model can be drafted for as its settings ask."""

from pathlib import Path
from typing import Any

from ..engine.drafting.loading import DraftModel
from ..errors import StartupError
from ..models.checkpoint import Checkpoint, read_checkpoint
from ..models.config import DecoderConfig, FallbackConfig
from ..models.mtp import MTP_FAMILIES

LEAST_SHARED_TOKENS = 0.99  # the models of one family often differ in a few control tokens


def decoder_of(checkpoint: Checkpoint, role: str) -> DecoderConfig:
    config = checkpoint.config
    if isinstance(config, FallbackConfig):
        raise StartupError(f"{checkpoint.path} cannot {role}: {config.reason}")
    if not isinstance(config, DecoderConfig) or config.pooling:
        raise StartupError(f"{checkpoint.path} cannot {role}: it generates no text")
    return config


def check_vocabulary(served: Any, draft: Any, draft_path: Path) -> None:
    """Both are tokenizers."""
    own = served.get_vocab()
    other = draft.get_vocab()
    differing = len(own.items() - other.items())
    if differing > (1 - LEAST_SHARED_TOKENS) * len(own):
        raise StartupError(
            f"{draft_path} cannot draft for this model: it has another vocabulary, in which {differing:,} of "
            f"the model's {len(own):,} tokens are missing or have other ids. Take a model of the same family"
        )


def check_mtp(served: Checkpoint) -> None:
    config = served.config
    if not served.path.is_dir():
        raise StartupError(
            f"--speculate mtp needs safetensors, and {served.path} is a GGUF file; try --draft"
        )
    if config.architecture not in MTP_FAMILIES:
        raise StartupError(
            f"--speculate mtp needs Qwen3.5's architecture, and {served.path} is {config.architecture}"
        )
    decoder_of(served, "be served with --speculate mtp")


def read_draft_model(served: Checkpoint, path: Path) -> DraftModel:
    """Raises StartupError."""
    decoder_of(served, "be served with --draft")
    draft = read_checkpoint(path)
    config = decoder_of(draft, "draft")
    check_vocabulary(served.tokenizer, draft.tokenizer, path)
    return DraftModel(path, config)
