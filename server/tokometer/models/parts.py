"""Reads the norms, matrices and other small parts that a decoder's blocks are made of."""

from collections.abc import Callable, Mapping

from torch import Tensor

from tokometer_kernels.interface import Gate, Kernels, Matrix, Norm, Quantization

from .config import DecoderConfig
from .packer import Packer, Piece
from .quantize_cache import QuantizeCache
from .tensor_names import Place, with_modules
from .weights import Weights


def pieces_of(module: Place, outputs: Mapping[str, int], inputs: int) -> list[Piece]:
    """The projections of one input, by their keys in the table of names."""
    return [Piece(module[part].weight, (size, inputs)) for part, size in outputs.items()]


class Parts:
    """One checkpoint's tensors, as the kernels take them.

    Each method raises StartupError if a tensor is missing, or has another shape than it asks for.
    """

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        kernels: Kernels,
        quantization_of: Callable[[str], Quantization | None],
        cache: QuantizeCache,
    ) -> None:
        self.config = config
        self.weights = weights
        self.device = kernels.device
        self._quantization_of = quantization_of
        self._packer = Packer(weights, kernels, cache)
        self._stored = with_modules(weights.tensors)

    def place(self, name: str) -> Place:
        return Place(name, self._stored)

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(name, *shape).float().to(self.device)

    def norm(self, module: Place, size: int | None = None) -> Norm:
        """As wide as the hidden state, unless a size is given."""
        config = self.config
        return Norm(self.floats(module.weight, size or config.width) + config.norm_offset, config.norm_eps)

    def matrix(self, module: Place, outputs: int, inputs: int) -> Matrix:
        return self.pack([Piece(module.weight, (outputs, inputs))])

    def pack(self, pieces: list[Piece], gate: Gate | None = None) -> Matrix:
        return self._packer.pack(pieces, gate, self._quantization_of(pieces[0].name))

    def tables(self, piece: Piece, count: int) -> list[Matrix]:
        """That many matrices, which are stored side by side."""
        return self._packer.pack_columns(piece, count, self._quantization_of(piece.name))

    def mlp(self, module: Place, inner: int) -> tuple[Matrix, Matrix]:
        """Its gate and up projections as one, and its down projection."""
        width = self.config.width
        outputs = {"gate_up": 2 * inner} if module["gate_up"].exists else {"gate": inner, "up": inner}
        gate_up = self.pack(pieces_of(module, outputs, width), self.config.gate)
        return gate_up, self.matrix(module["down"], width, inner)
