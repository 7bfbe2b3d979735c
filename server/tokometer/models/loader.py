"""Builds a decoder from a checkpoint's tensors."""

import math
import re
from functools import partial

import torch

from tokometer_kernels.interface import Kernels, Matrix, Quantization

from ..errors import StartupError
from .blocks import AttentionBlock, Block
from .config import DecoderConfig, LayerConfig
from .decoder import Decoder
from .gemma_blocks import PerLayerEmbeddingBlock, ScalarBlock
from .mixer_loader import AttentionLoader, delta_block
from .mlp_loader import ExpertsLoader, mlp_block
from .packer import Piece
from .parts import Parts
from .quantize_cache import QuantizeCache
from .tensor_names import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    LAYERS,
    NAMES,
    PER_LAYER_EMBEDDING,
    PER_LAYER_NORM,
    PER_LAYER_PROJECTION,
    Place,
)
from .weights import Weights

TIE_CHECK_ROWS = 64  # how much of the head is compared with the embedding
ROUTERS = tuple(f".{router}.weight" for router in NAMES["router"])
DOWN_PROJECTION = re.compile(rf"{LAYERS}\.(?P<layer>\d+)\..*\.({'|'.join(NAMES['down'])})(\.weight)?")
OUTER_LAYERS_SHARE = 0.1  # at each end


def quantization_of(name: str, quantize: Quantization | None, layers: int) -> Quantization | None:
    """What --quantize makes of a matrix of floats, in a model of this many layers."""
    if name.endswith(ROUTERS):
        return None  # a small error here picks other experts
    if name.endswith("bias"):
        return None  # those of stacked experts only look like a matrix
    if quantize and name in (EMBEDDING, HEAD):
        return "int8"  # at four bits, it would cost two thirds as much accuracy as all the layers
    if quantize and name == PER_LAYER_EMBEDDING:
        return "int8"  # it is only looked up, so fewer bits would not make a step faster
    if quantize and (down := DOWN_PROJECTION.fullmatch(name)):
        depth = int(down["layer"]) / layers
        if not OUTER_LAYERS_SHARE <= depth < 1 - OUTER_LAYERS_SHARE:
            return "int8"  # errors at either end of the model cost most
    return quantize


class Loader:
    """Puts a checkpoint's parts together as the config says, and packs each for the kernels as it is read.

    `decoder` raises StartupError if a tensor is missing, or has another shape than the config implies.
    `layer` and `parts` serve a network that is stored beside the decoder, under names of its own.
    """

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        kernels: Kernels,
        quantize: Quantization | None,
        cache: QuantizeCache | None = None,
    ):
        self._config = config
        self._weights = weights
        self._kernels = kernels
        policy = partial(quantization_of, quantize=quantize, layers=config.depth)
        self.parts = Parts(config, weights, kernels, policy, cache or QuantizeCache())
        self.experts_read = torch.zeros(1, dtype=torch.int32, device=kernels.device)
        self._attention = AttentionLoader(self.parts)

    def decoder(self) -> Decoder:
        config = self._config
        # The largest tensors come first, while there is most room beside them.
        tables = self._per_layer_tables()
        embedding = self._vocabulary_matrix(EMBEDDING)
        head = self._head(embedding)
        layers: list[list[Block]] = []
        for index, layer in enumerate(config.layers):
            place = self.parts.place(f"{LAYERS}.{index}")
            blocks = self.layer(place, layer, None if layer.kv_source is None else layers[layer.kv_source][0])
            if tables:
                blocks.append(self._per_layer_embedding(place, index, tables[index]))
            if config.layer_scalars:
                blocks.append(self._scalar(place))
            layers.append(blocks)
        norm = self.parts.norm(self.parts.place(FINAL_NORM))
        self._weights.check_all_used()
        return Decoder(
            config=config,
            kernels=self._kernels,
            embedding=embedding,
            blocks=tuple(block for blocks in layers for block in blocks),
            final_norm=norm,
            head=head,
            experts_read=self.experts_read if config.experts else None,
        )

    def layer(self, place: Place, layer: LayerConfig, kv_source: Block | None = None) -> list[Block]:
        """The block that mixes tokens, and then the MLP or the experts."""
        return [self._mixer(place, layer, kv_source), self._feed_forward(place, layer)]

    def _mixer(self, place: Place, layer: LayerConfig, kv_source: Block | None) -> Block:
        if self._config.delta and layer.recurrent:
            return delta_block(self.parts, place, self._config.delta)
        assert kv_source is None or isinstance(kv_source, AttentionBlock)
        return self._attention.block(place, layer, kv_source)

    def _feed_forward(self, place: Place, layer: LayerConfig) -> Block:
        shape = self._config.experts
        inner = self._config.shape_of(layer).mlp_width
        if not (shape and layer.routed):
            return mlp_block(self.parts, place, inner)
        experts = ExpertsLoader(self.parts, shape, self.experts_read)
        return experts.beside_mlp(place, inner) if shape.beside_mlp else experts.block(place)

    def _per_layer_tables(self) -> list[Matrix]:
        config = self._config
        if not config.per_layer_width:
            return []
        shape = (config.vocabulary, config.depth * config.per_layer_width)
        return self.parts.tables(Piece(PER_LAYER_EMBEDDING, shape), config.depth)

    def _per_layer_embedding(self, place: Place, index: int, table: Matrix) -> Block:
        config = self._config
        parts = self.parts
        inner = config.per_layer_width
        own_rows = slice(index * inner, (index + 1) * inner)
        return PerLayerEmbeddingBlock(
            table=table,
            projection=parts.pack(
                [Piece(PER_LAYER_PROJECTION, (config.depth * inner, config.width), own_rows)]
            ),
            projection_norm=parts.norm(parts.place(PER_LAYER_NORM), inner),
            gate=parts.matrix(place["per_layer_gate"], inner, config.width),
            output=parts.matrix(place["per_layer_output"], config.width, inner),
            post_norm=parts.norm(place["per_layer_post_norm"]),
        )

    def _scalar(self, place: Place) -> Block:
        name = place["scalar"].name
        scalar = float(self._weights.read(name, 1).float())
        if not (scalar and math.isfinite(scalar)):
            raise StartupError(f"{name} is {scalar}, so the checkpoint is damaged; download it again")
        return ScalarBlock(scalar)

    def _head(self, embedding: Matrix) -> Matrix | None:
        if not self._config.pooling:
            return embedding if self._head_is_tied() else self._vocabulary_matrix(HEAD)
        if HEAD in self._weights:
            self._weights.ignore(HEAD)
        return None

    def _head_is_tied(self) -> bool:
        """As in transformers, a stored head that differs from the embedding overrules the config."""
        config = self._config
        if not config.tied_embeddings or HEAD not in self._weights:
            return config.tied_embeddings
        head, embedding = (
            self._weights.read(name, config.vocabulary, config.width, part=slice(TIE_CHECK_ROWS))
            for name in (HEAD, EMBEDDING)
        )
        return torch.equal(head.float(), embedding.float())

    def _vocabulary_matrix(self, name: str) -> Matrix:
        return self.parts.pack([Piece(name, (self._config.vocabulary, self._config.width))])
