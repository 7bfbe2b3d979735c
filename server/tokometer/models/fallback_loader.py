"""Loads a checkpoint into transformers' own module for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import StartupError
from .quantization import CONFIG_KEYS, folder_scheme
from .quantized.assembly import ACTIVATION_SCALE, LogicalTensor, logical_tensors
from .quantized.mxfp4 import Mxfp4Tensor
from .quantized.tensor import QuantizedTensor
from .shards import weight_files
from .stored import stored_tensors
from .weights import warn_of_unused


class MissingTensor(StartupError):
    """The files lack a tensor that this class of module has."""


@dataclass(frozen=True)
class LazyTensor:
    """Stands in a state dict, and is read when transformers indexes it, as it does a slice of a file.

    So no second copy of the model is held while transformers joins tensors, such as those of the experts.
    """

    source: LogicalTensor
    faults: list[StartupError]  # transformers would hide the message among its own

    def __getitem__(self, index: Any) -> Tensor:
        source = self.source
        try:
            values = source.floats() if isinstance(source, QuantizedTensor) else source.read()
        except StartupError as error:
            self.faults.append(error)
            raise
        if isinstance(source, Mxfp4Tensor) and source.by_block:
            values = values.mT.contiguous()  # gpt-oss's experts are [experts, inputs, outputs] as floats
        return values[index]


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def auto_classes(config: Any) -> list[Any]:
    """The class for text alone takes less memory. Mistral 3 has none, and Emu3's does not fit its files."""
    # transformers is slow to import, and an engine that runs our own decoder never needs it.
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
    )

    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return [AutoModelForCausalLM]
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return [AutoModelForImageTextToText]
    return [AutoModelForCausalLM, AutoModelForImageTextToText]


def load_module(folder: Path) -> Any:
    """The model in fp32. Raises StartupError."""
    from .source import read_whole_config

    config = read_whole_config(folder)
    missing = []
    for auto_class in auto_classes(config):
        try:
            return load_as(auto_class, config, folder)
        except MissingTensor as error:
            missing.append(str(error))
    raise StartupError(missing[0])


def load_as(auto_class: Any, config: Any, folder: Path) -> Any:
    """We decode quantised weights ourselves, since transformers would want a GPU or other packages."""
    from transformers import GenerationConfig, logging

    logging.disable_progress_bar()
    scheme = folder_scheme(folder)
    # Even with no scheme, since transformers would take FP8's levels for weights.
    tensors = logical_tensors(stored_tensors(weight_files(folder)), scheme)
    faults: list[StartupError] = []
    options: dict[str, Any] = {
        "generation_config": GenerationConfig(),  # we sample ourselves, so the file is not read again
        "dtype": torch.float32,
        "trust_remote_code": False,
        "output_loading_info": True,
    }
    try:
        if scheme:
            forget_quantization(config)
            with torch.device("meta"):  # only a model's own class takes a state dict
                empty: Any = auto_class.from_config(config, trust_remote_code=False)
            state = {name: LazyTensor(tensor, faults) for name, tensor in tensors.items()}
            loaded = type(empty).from_pretrained(None, config=empty.config, state_dict=state, **options)
        else:
            loaded = auto_class.from_pretrained(folder, config=config, use_safetensors=True, **options)
    except Exception as error:  # transformers raises many kinds
        if faults:
            raise faults[0] from error
        raise StartupError(f"transformers cannot load the model in {folder}: {one_line(error)}") from error
    module, report = loaded
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise MissingTensor(f"the checkpoint has no tensor {min(report['missing_keys'])}")
    warn_of_unused(
        name for name in report["unexpected_keys"] if not (scheme and ACTIVATION_SCALE.search(name))
    )
    return module


def forget_quantization(config: Any) -> None:
    for part in (config, config.get_text_config()):
        for key in CONFIG_KEYS:
            vars(part).pop(key, None)
