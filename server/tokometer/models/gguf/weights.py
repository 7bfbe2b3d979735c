"""Reads tensors from a GGUF file, one at a time, and leaves the quantised ones as they are."""

import logging
import math
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from gguf import LlamaFileType
from torch import Tensor

from tokometer_kernels.blocks import BLOCK_FORMATS, Blocks, Weight, block_size, stack

from ...errors import StartupError
from ..config import DecoderConfig
from ..weights import DTYPES, OnProgress, TensorInfo, Weights
from .data import check_decodable, read_floats, read_rows
from .header import GgufTensor, Header, damage, read_header, refusal
from .names import Source, misshapen, sources_in, unplaced

WIDENED_FORMAT = "q8_0"  # holds the types that have no kernel
WIDENED_WEIGHTS = 1 << 22  # decoded at a time, which bounds the memory that it needs

log = logging.getLogger("tokometer.engine")


def loaded_format(tensor: GgufTensor) -> str:
    if len(tensor.shape) != 2:
        return "f32"
    return tensor.format if tensor.format in (*DTYPES, *BLOCK_FORMATS) else WIDENED_FORMAT


def widened(blocks: Blocks) -> Weight:
    step = max(1, WIDENED_WEIGHTS // blocks.shape[1])
    return stack(
        [Blocks.rounded(blocks[first : first + step].float()) for first in range(0, len(blocks), step)]
    )


def warn_of_widening(tensors: Iterable[GgufTensor]) -> None:
    slow = [tensor for tensor in tensors if len(tensor.shape) == 2 and loaded_format(tensor) != tensor.format]
    if slow:
        weights, nbytes = block_size(WIDENED_FORMAT)
        log.warning(
            "There are no kernels for %s, so those weights are widened to Q8_0: they take %.0f MB, "
            "not %.0f MB, and both loading and decoding are slower. "
            "A Q4_K_M, IQ4_XS or Q3_K_M file needs no widening",
            ", ".join(sorted({tensor.format.upper() for tensor in slow})),
            sum(math.prod(tensor.shape) for tensor in slow) / weights * nbytes / 1e6,
            sum(tensor.nbytes for tensor in slow) / 1e6,
        )


def halves_apart(rows: int, head_dim: int) -> Tensor:
    """The order that takes each head's even rows first, and then its odd ones."""
    return torch.arange(rows).view(-1, head_dim // 2, 2).transpose(1, 2).flatten()


def recipe_of(header: Header) -> str | None:
    stated = header.metadata.get("general.file_type")
    names = [kind.name for kind in LlamaFileType if kind.value == stated and kind != LlamaFileType.GUESSED]
    return re.sub("^(mostly|all)_", "", names[0].lower()) if names else None


class GgufWeights(Weights):
    """The weights in a GGUF file, or in all the parts of a split one.

    Norms have their offset added, and value heads stay tiled. The config says so, as `gguf_config` makes it.
    """

    def __init__(self, path: Path, config: DecoderConfig, on_progress: OnProgress = lambda _: None) -> None:
        header = read_header(path)
        one_of_each_format = {tensor.format: name for name, tensor in header.tensors.items()}
        for name in one_of_each_format.values():
            check_decodable(name, header.tensors[name])
        self._path = path
        self._config = config
        self._sources = sources_in(header, config)
        stored = {name: source.stored for name, source in self._sources.items()}
        warn_of_widening(stored.values())
        tensors = {name: TensorInfo(tensor.shape, loaded_format(tensor)) for name, tensor in stored.items()}
        super().__init__(sorted({path, *(tensor.path for tensor in stored.values())}), tensors, on_progress)
        if self.quantized:
            self.recipe = recipe_of(header)

    def check_all_used(self) -> None:
        if self.unread:
            raise unplaced(self._sources[min(self.unread)], self._config)

    def _read(self, name: str, part: int | slice | None) -> Weight:
        source = self._sources[name]
        stored = source.stored
        if part is not None:
            assert isinstance(part, slice), "experts are tensors of their own here"
            assert not source.interleaved_dim, "queries and keys are read whole"
            first, end, _ = part.indices(stored.shape[0])
            stored = stored.rows(first, end - first)
        weight: Weight
        if len(stored.shape) != 2:
            weight = self._read_small(source)
        elif isinstance(weight := read_rows(stored), Blocks) and stored.format not in BLOCK_FORMATS:
            weight = widened(weight)
        if source.interleaved_dim:
            weight = weight[halves_apart(len(weight), source.interleaved_dim)]
        return weight

    def _read_small(self, source: Source) -> Tensor:
        path = source.stored.path
        values = read_floats(source.name, source.stored)
        # A download that stopped in a file of full size leaves zeros.
        if source.name.endswith("norm.weight") and not values.any():
            raise damage(path, f"{source.name} is all zeros, as in an unfinished download")
        if not source.negated_exp:
            return values
        if (values > 0).any():
            raise refusal(path, f"{source.name} has positive values, where llama.cpp has -exp(A_log)")
        return values.neg().log()

    def _misfit(self, name: str, shape: tuple[int, ...]) -> StartupError:
        if source := self._sources.get(name):
            return misshapen(source.name, source.stored)
        return refusal(
            self._path, f"its keys call for the tensor that transformers names {name}, and it has none"
        )
