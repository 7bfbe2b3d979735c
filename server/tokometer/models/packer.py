"""Makes one matrix for the kernels from a checkpoint's tensors, or takes it from the cache."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tokometer_kernels.blocks import BLOCK_FORMATS, Weight
from tokometer_kernels.interface import Gate, Kernels, Matrix, Quantization

from .quantize_cache import QuantizeCache
from .weights import Weights


@dataclass(frozen=True)
class Piece:
    """Where some rows of a matrix come from."""

    name: str
    shape: tuple[int, ...]
    part: int | None = None  # the expert, in a tensor that holds them all
    rows: Tensor | None = None  # those to take, if not all

    @property
    def bias_name(self) -> str:
        return self.name.removesuffix(".weight") + (".bias" if self.name.endswith(".weight") else "_bias")

    @property
    def count(self) -> int:
        return math.prod(self.shape[-2:])


def projections(module: str, outputs: dict[str, int], inputs: int) -> list[Piece]:
    """Several projections of one input, so that one product serves them all."""
    return [Piece(f"{module}.{name}.weight", (size, inputs)) for name, size in outputs.items()]


class Packer:
    """Joins pieces, with any biases that the checkpoint has for them. They may differ in format."""

    def __init__(self, weights: Weights, kernels: Kernels, cache: QuantizeCache) -> None:
        self._weights = weights
        self._kernels = kernels
        self._cache = cache

    def pack(self, pieces: list[Piece], gate: Gate | None, quantize: Quantization | None) -> Matrix:
        formats = {self._weights.check(piece.name, *piece.shape).format for piece in pieces}
        cacheable = quantize and len(formats) == 1 and formats.isdisjoint(BLOCK_FORMATS)
        key = f"{pieces[0].name} {pieces[0].part}"
        bias = self._bias(pieces)
        if cacheable and (matrix := self._cache.restore(key, bias, gate)):
            for name, count in {piece.name: piece.count for piece in pieces}.items():
                self._weights.skip(name, count)
            return matrix
        matrix = self._kernels.pack(self._read(pieces), bias, gate, quantize)
        if cacheable:
            self._cache.keep(key, matrix)
        return matrix

    def _read(self, pieces: list[Piece]) -> list[Weight]:
        distinct = {piece.name: piece for piece in pieces}.values()
        wholes = {
            piece.name: self._weights.read(piece.name, *piece.shape, part=piece.part) for piece in distinct
        }
        return [
            wholes[piece.name] if piece.rows is None else wholes[piece.name][piece.rows] for piece in pieces
        ]

    def _bias(self, pieces: list[Piece]) -> Tensor | None:
        if not any(piece.bias_name in self._weights for piece in pieces):
            return None
        biases = []
        for piece in pieces:
            bias = self._weights.read(piece.bias_name, *piece.shape[:-1], part=piece.part).float()
            biases.append(bias if piece.rows is None else bias[piece.rows])
        return torch.cat(biases)
