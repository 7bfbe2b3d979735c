"""Any other causal model, on transformers' forward pass."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokometer_kernels.interface import Kernels

from ..errors import StartupError
from .config import FallbackConfig
from .quantization import CONFIG_KEYS, folder_scheme
from .quantized.assembly import ACTIVATION_SCALE, LogicalTensor, logical_tensors
from .quantized.mxfp4 import Mxfp4Tensor
from .quantized.tensor import QuantizedTensor
from .shards import weight_files
from .stored import stored_tensors
from .weights import warn_of_unused

CACHE_ARGUMENTS = ("past_key_values", "cache_params", "state")  # what models call their cache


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


def load_module(folder: Path) -> Any:
    """The model in fp32. Raises StartupError.

    We decode quantised weights ourselves, since transformers would want a GPU or other packages for them.
    """
    # transformers is slow to import, and an engine that runs our own decoder never needs it.
    from transformers import AutoModelForCausalLM, GenerationConfig, logging

    from .source import read_whole_config

    logging.disable_progress_bar()
    config = read_whole_config(folder)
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
                empty: Any = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
            state = {name: LazyTensor(tensor, faults) for name, tensor in tensors.items()}
            loaded = type(empty).from_pretrained(None, config=empty.config, state_dict=state, **options)
        else:
            loaded = AutoModelForCausalLM.from_pretrained(
                folder, config=config, use_safetensors=True, **options
            )
    except Exception as error:  # transformers raises many kinds
        if faults:
            raise faults[0] from error
        raise StartupError(f"transformers cannot load the model in {folder}: {error}") from error
    module, report = loaded
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise StartupError(f"the checkpoint has no tensor {min(report['missing_keys'])}")
    warn_of_unused(
        name for name in report["unexpected_keys"] if not (scheme and ACTIVATION_SCALE.search(name))
    )
    return module


def forget_quantization(config: Any) -> None:
    for part in (config, config.get_text_config()):
        for key in CONFIG_KEYS:
            vars(part).pop(key, None)


class FallbackModel:
    """Computes one sequence at a time. The caller keeps each sequence's cache, and never looks inside it."""

    weight_format = "f32"  # PyTorch's 16-bit products are several times slower on most processors

    def __init__(self, config: FallbackConfig, folder: Path, kernels: Kernels) -> None:
        module = load_module(folder)
        self.config = config
        self.kernels = kernels
        self._module = module.to(kernels.device)
        self._arguments = inspect.signature(module.forward).parameters
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if name in self._arguments), None)
        self.weight_bytes = sum(parameter.nbytes for parameter in module.parameters())

    @torch.inference_mode()
    def forward(self, tokens: list[int], start: int, cache: Any, wanted: int) -> tuple[Tensor, Any]:
        """The last `wanted` logits of one sequence, and its new cache. The old one covers tokens[:start]."""
        if cache is None:
            pieces = [tokens]
        elif self._module._is_stateful:  # some recurrent models go on only one token at a time
            pieces = [[token] for token in tokens[start:]]
        else:
            pieces = [tokens[start:]]
        logits = []
        for piece in pieces:
            options: dict[str, Any] = {}
            if self._cache_argument:
                options = {self._cache_argument: cache, "use_cache": True}
            if "logits_to_keep" in self._arguments:
                options["logits_to_keep"] = max(1, wanted)  # 0 would keep all
            output = self._module(torch.tensor([piece], device=self.kernels.device), **options)
            cache = output.get(self._cache_argument)
            logits.append(output.logits[0])
        rows = torch.cat(logits)
        return rows[len(rows) - wanted :], cache
