"""Builds an encoder from a checkpoint's tensors."""

import torch
from torch import Tensor

from tokometer_kernels.interface import Attention, Kernels, LayerNorm, Matrix, Quantization

from .config import EncoderConfig
from .encoder import Encoder, ScoreHead
from .encoder_block import EncoderBlock
from .packer import Packer, Piece, projections
from .quantize_cache import QuantizeCache
from .weights import Weights

WORD_EMBEDDING = "embeddings.word_embeddings.weight"
# Heads that were used in training, and tables of indices that older checkpoints store.
NOT_NEEDED = ("pooler.", "cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids")


class EncoderLoader:
    """Knows the names of BERT's tensors, and packs each for the kernels as it is read.

    `encoder` raises StartupError if a tensor is missing, or has another shape than the config implies.
    """

    def __init__(
        self,
        config: EncoderConfig,
        weights: Weights,
        kernels: Kernels,
        quantize: Quantization | None,
        cache: QuantizeCache | None = None,
    ) -> None:
        self._config = config
        self._weights = weights
        self._kernels = kernels
        self._quantize = quantize
        self._packer = Packer(weights, kernels, cache or QuantizeCache())
        self._attention = Attention(
            heads=config.heads,
            kv_heads=config.heads,
            head_dim=config.head_dim,
            rope=torch.empty(config.positions, 0, device=kernels.device),  # nothing rotates
            scale=config.head_dim**-0.5,
        )

    def encoder(self) -> Encoder:
        config = self._config
        words = Piece(WORD_EMBEDDING, (config.vocabulary, config.width))
        positions = self._table("position_embeddings", config.stored_positions)
        encoder = Encoder(
            config=config,
            kernels=self._kernels,
            embedding=self._packer.pack([words], None, "int8" if self._quantize else None),
            positions=positions[config.first_position :],
            token_types=self._table("token_type_embeddings", config.token_types),
            embedding_norm=self._norm("embeddings.LayerNorm"),
            blocks=tuple(self._block(f"encoder.layer.{index}") for index in range(config.depth)),
            score_head=None if config.pooling else self._score_head(),
        )
        for name in [name for name in self._weights.unread if name.startswith(NOT_NEEDED)]:
            self._weights.ignore(name)
        self._weights.check_all_used()
        return encoder

    def _block(self, name: str) -> EncoderBlock:
        config = self._config
        width = config.width
        qkv = dict.fromkeys(("query", "key", "value"), width)
        return EncoderBlock(
            qkv=self._matrix(f"{name}.attention.self", qkv, width),
            mixer=self._attention,
            attention_output=self._matrix(f"{name}.attention.output", {"dense": width}, width),
            attention_norm=self._norm(f"{name}.attention.output.LayerNorm"),
            up=self._matrix(f"{name}.intermediate", {"dense": config.mlp_width}, width),
            activation=config.activation,
            down=self._matrix(f"{name}.output", {"dense": width}, config.mlp_width),
            mlp_norm=self._norm(f"{name}.output.LayerNorm"),
            kv_bytes=config.kv_bytes_per_token,
        )

    def _score_head(self) -> ScoreHead:
        width = self._config.width
        if self._config.architecture == "bert":
            dense, output = "pooler.dense", "classifier"
        else:
            dense, output = "classifier.dense", "classifier.out_proj"
        return ScoreHead(
            dense=self._floats(f"{dense}.weight", width, width),
            dense_bias=self._floats(f"{dense}.bias", width),
            output=self._floats(f"{output}.weight", 1, width),
            output_bias=self._floats(f"{output}.bias", 1),
            sigmoid=self._config.sigmoid,
        )

    def _matrix(self, module: str, outputs: dict[str, int], inputs: int) -> Matrix:
        return self._packer.pack(projections(module, outputs, inputs), None, self._quantize)

    def _table(self, name: str, rows: int) -> Tensor:
        return self._floats(f"embeddings.{name}.weight", rows, self._config.width).to(self._kernels.dtype)

    def _norm(self, name: str) -> LayerNorm:
        width = self._config.width
        weight = self._floats(f"{name}.weight", width)
        return LayerNorm(weight, self._floats(f"{name}.bias", width), self._config.norm_eps)

    def _floats(self, name: str, *shape: int) -> Tensor:
        return self._weights.read(name, *shape).float().to(self._kernels.device)
