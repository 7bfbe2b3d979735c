"""Turns the transformers config of BERT or one of its kin into ours."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from tokometer_kernels.interface import Activation

from ..errors import BadValue, StartupError
from .config import EncoderConfig, Pooling
from .config_checks import check_divides
from .kinds import CROSS_ENCODER_CLASS, ENCODER_FAMILIES, MODULES, ROBERTA_FAMILIES
from .sentence_files import scores_by_sigmoid

ACTIVATIONS: Mapping[str, Activation] = MappingProxyType(
    {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
)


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
    first_position = source.pad_token_id + 1 if source.model_type in ROBERTA_FAMILIES else 0
    return EncoderConfig(
        architecture=source.model_type,
        depth=source.num_hidden_layers,
        vocabulary=source.vocab_size,
        positions=source.max_position_embeddings - first_position,
        stored_positions=source.max_position_embeddings,
        first_position=first_position,
        token_types=source.type_vocab_size,
        width=source.hidden_size,
        mlp_width=source.intermediate_size,
        heads=source.num_attention_heads,
        norm_eps=source.layer_norm_eps,
        activation=ACTIVATIONS[source.hidden_act],
        pooling=pooling,
        sigmoid=not pooling and scores_by_sigmoid(folder, source),
    )
