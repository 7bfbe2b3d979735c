"""An encoder's shape, from a transformers config that has been checked. It reads no file."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from tokometer_kernels.interface import Activation

from .config import EncoderConfig, Pooling
from .kinds import ROBERTA_FAMILIES

ACTIVATIONS: Mapping[str, Activation] = MappingProxyType(
    {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
)


def encoder_shape(source: Any, pooling: Pooling | None, sigmoid: bool) -> EncoderConfig:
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
        sigmoid=sigmoid,
    )
