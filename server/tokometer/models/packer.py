"""Makes one matrix for the kernels from a checkpoint's tensors, or takes it from the cache."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tokometer_kernels.blocks import BLOCK_FORMATS, Weight
from tokometer_kernels.interface import Gate, Kernels, Matrix, Quantization

from .columns import side_by_side
from .quantize_cache import QuantizeCache
from .weights import Weights


@dataclass(frozen=True)
class Piece:
    """Where some rows of a matrix come from."""

    name: str
    shape: tuple[int, ...]
    part: int | slice | None = None  # the expert, in a tensor that holds them all, or the only rows to read
    rows: Tensor | None = None  # those to take, if not all
    transposed: bool = False  # it is stored with its inputs first. Only floats can be.

    @property
    def bias_name(self) -> str:
        return self.name.removesuffix(".weight") + (".bias" if self.name.endswith(".weight") else "_bias")

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.shape[-1]) if self.transposed else self.shape[:-1]

    @property
    def count(self) -> int:
        if isinstance(self.part, slice):
            return len(range(self.shape[0])[self.part]) * self.shape[1]
        return math.prod(self.shape[-2:])

    def taken_from(self, stored: Weight) -> Weight:
        if self.transposed:
            assert isinstance(stored, Tensor)
            stored = stored.T.contiguous()
        return stored if self.rows is None else stored[self.rows]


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

    def pack_columns(self, piece: Piece, count: int, quantize: Quantization | None) -> list[Matrix]:
        """That many matrices of equal width, which are stored side by side."""
        if self._weights.check(piece.name, *piece.shape).format in BLOCK_FORMATS:
            quantize = None
        keys = [f"{piece.name} columns {index}" for index in range(count)]
        matrices = []
        for key in keys:
            matrix = self._cache.restore(key, None, None) if quantize else None
            if not matrix:
                break
            matrices.append(matrix)
            self._weights.skip(piece.name, piece.count // count)
        for weight in side_by_side(self._weights, piece.name, count, first=len(matrices)):
            matrix = self._kernels.pack(weight, quantize=quantize)
            if quantize:
                self._cache.keep(keys[len(matrices)], matrix)
            matrices.append(matrix)
            self._weights.skip(piece.name, piece.count // count)
        return matrices

    def _read(self, pieces: list[Piece]) -> list[Weight]:
        distinct = {piece.name: piece for piece in pieces}.values()
        wholes = {
            piece.name: self._weights.read(piece.name, *piece.shape, part=piece.part) for piece in distinct
        }
        return [piece.taken_from(wholes[piece.name]) for piece in pieces]

    def _bias(self, pieces: list[Piece]) -> Tensor | None:
        if not any(piece.bias_name in self._weights for piece in pieces):
            return None
        biases = []
        for piece in pieces:
            bias = self._weights.read(piece.bias_name, *piece.bias_shape, part=piece.part).float()
            biases.append(bias if piece.rows is None else bias[piece.rows])
        return torch.cat(biases)
