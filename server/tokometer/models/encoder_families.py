"""Turns the transformers config of BERT or one of its kin into ours."""

from pathlib import Path
from typing import Any

from ..errors import BadValue, StartupError
from .config import EncoderConfig, Pooling
from .config_checks import check_divides
from .encoder_shape import ACTIVATIONS, encoder_shape
from .kinds import CROSS_ENCODER_CLASS, ENCODER_FAMILIES, MODULES
from .sentence_files import scores_by_sigmoid


def is_encoder(source: Any) -> bool:
    return source.model_type in ENCODER_FAMILIES and not getattr(source, "is_decoder", False)


def check_cross_encoder(folder: Path, source: Any) -> None:
    if not any(str(name).endswith(CROSS_ENCODER_CLASS) for name in source.architectures or ()):
        raise StartupError(
            f"{source.model_type} is not a causal language model, and {folder} has neither a cross-encoder's "
            f"head nor a pooling in {MODULES}; to make it an embedder, save it with sentence-transformers"
        )
    if source.num_labels != 1:
        raise StartupError(f"{folder} is a classifier of {source.num_labels} labels, and a reranker has one")


def encoder_config(folder: Path, source: Any, pooling: Pooling | None) -> EncoderConfig:
    """Without a pooling it must be a cross-encoder. Raises StartupError, or BadValue for a key."""
    if not pooling:
        check_cross_encoder(folder, source)
    positioning = getattr(source, "position_embedding_type", None) or "absolute"
    if positioning != "absolute":
        raise StartupError(f"{folder} has {positioning} positions, and only absolute ones are supported")
    if source.hidden_act not in ACTIVATIONS:
        raise BadValue("hidden_act", source.hidden_act, f"should be one of {', '.join(ACTIVATIONS)}")
    check_divides(source, "num_attention_heads", "hidden_size")
    return encoder_shape(source, pooling, sigmoid=not pooling and scores_by_sigmoid(folder, source))
