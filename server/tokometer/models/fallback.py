"""Any other causal model, on transformers' forward pass."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokometer_kernels.interface import Kernels

from ..errors import StartupError
from .config import FallbackConfig
from .weights import warn_of_unused

CACHE_ARGUMENTS = ("past_key_values", "cache_params", "state")  # what models call their cache


class FallbackModel:
    """Computes one sequence at a time. The caller keeps each sequence's cache, and never looks inside it."""

    weight_format = "f32"  # PyTorch's 16-bit products are several times slower on most processors

    def __init__(self, config: FallbackConfig, folder: Path, kernels: Kernels) -> None:
        # transformers is slow to import, and an engine that runs our own decoder never needs it.
        from transformers import AutoModelForCausalLM, GenerationConfig, logging

        from .source import read_whole_config

        logging.disable_progress_bar()
        try:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder,
                config=read_whole_config(folder),
                generation_config=GenerationConfig(),  # we sample ourselves, so the file is not read again
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except Exception as error:  # transformers raises many kinds
            raise StartupError(f"transformers cannot load the model in {folder}: {error}") from error
        module, report = loaded
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise StartupError(f"the checkpoint has no tensor {min(report['missing_keys'])}")
        warn_of_unused(report["unexpected_keys"])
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
