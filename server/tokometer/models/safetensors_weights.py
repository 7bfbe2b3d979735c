"""Reads tensors from safetensors files, one at a time."""

import logging
import re
from pathlib import Path

from tokometer_kernels.blocks import FLOAT_FORMATS, Blocks, Weight

from ..errors import StartupError
from .quantization import folder_scheme
from .quantized.assembly import ACTIVATION_SCALE, logical_tensors
from .quantized.scales import underflows
from .quantized.tensor import QuantizedTensor
from .shards import weight_files
from .stored import Part, stored_tensors
from .weights import MTP, NOT_TEXT, OnProgress, TensorInfo, Weights

log = logging.getLogger("tokometer.engine")

# From the names that checkpoints have to those that loaders know.
RENAMES = (
    (r"^language_model\.|(?<=^model\.)(language|text)_model\.", ""),  # the text part of a multimodal model
    (r"^(?=(embed_tokens|layers|norm)\.)", "model."),  # a decoder that was saved without its head
    (r"^model\.(?=mtp\.)", ""),
    (r"^(bert|roberta)\.", ""),  # an encoder that was saved with one
    (r"(?<=LayerNorm\.)gamma$", "weight"),
    (r"(?<=LayerNorm\.)beta$", "bias"),
)


def text_name(stored: str) -> str:
    for pattern, replacement in RENAMES:
        stored = re.sub(pattern, replacement, stored)
    return stored


class SafetensorsWeights(Weights):
    """The weights in a checkpoint's folder, quantised or not.

    gpt-oss's MXFP4 experts are [experts, outputs, inputs], as they are stored. transformers transposes them.
    With `mtp`, it holds only the tensors of the MTP head, whose names start with `mtp.`.
    """

    def __init__(self, folder: Path, on_progress: OnProgress = lambda _: None, *, mtp: bool = False) -> None:
        scheme = folder_scheme(folder)
        files = weight_files(folder)
        stored = {
            name: tensor
            for name, tensor in stored_tensors(files).items()
            if (MTP.match(name) if mtp else not NOT_TEXT.match(name))
            if not (scheme and ACTIVATION_SCALE.search(name))
        }
        if not stored:
            raise StartupError(f"the checkpoint in {folder} holds no {'MTP head' if mtp else 'tensors'}")
        self._sources = {text_name(name): tensor for name, tensor in logical_tensors(stored, scheme).items()}
        self._warned_of_underflow = False
        if scheme and any(isinstance(source, QuantizedTensor) for source in self._sources.values()):
            self.recipe = scheme.recipe
        tensors = {name: TensorInfo(source.shape, source.format) for name, source in self._sources.items()}
        super().__init__(files, tensors, on_progress)

    def _read(self, name: str, part: Part) -> Weight:
        source = self._sources[name]
        if isinstance(source, QuantizedTensor):
            weight = source.read(part)
            if isinstance(weight, Blocks) and underflows(weight):
                self._warn_of_underflow(name)
            return weight
        if source.format not in FLOAT_FORMATS.values():
            raise StartupError(f"{name} is stored as {source.format}, but should be bf16, f16 or f32")
        return source.read(part)

    def _warn_of_underflow(self, name: str) -> None:
        """Trained models have dead experts, so this is no reason to refuse one."""
        if not self._warned_of_underflow:
            log.warning(
                "%s is too close to zero for 16-bit scales to hold it precisely, and later tensors "
                "may be too. If the replies are poor, serve the model's 16-bit files",
                name,
            )
        self._warned_of_underflow = True
