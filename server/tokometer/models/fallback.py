"""Any other causal model, on transformers' forward pass."""

import inspect
import logging
import math
from enum import Enum
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokometer_kernels.interface import Kernels

from ..errors import StartupError
from .config import FallbackConfig
from .fallback_config import ROBERTA_KIN
from .fallback_loader import load_module, one_line

log = logging.getLogger("tokometer.engine")

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")  # what models call their cache

PROBE_CUTS = (0, 3, 6, 7, 8)  # two chunks of a prompt, and two steps of decoding
PROBE_TOLERANCE = 0.02  # of a log-probability: far above fp32's rounding, and far below a lost cache


class Continuation(Enum):
    """The ways to add tokens to a sequence, fastest first."""

    CHUNKS = "takes a chunk at a time"
    TOKENS = "takes one token at a time"
    RECOMPUTE = "computes the whole sequence again for each token"


def rope_switches(source: Any) -> set[int]:
    """LongRoPE rotates every position differently once a sequence is longer than one of these."""
    parameters = getattr(source, "rope_parameters", None) or {}
    return {
        rope["original_max_position_embeddings"]
        for rope in (parameters, *parameters.values())  # there may be one for each kind of layer
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope"
    }


def window_is_unstated(source: Any) -> bool:
    """Without layer_types, transformers' cache takes any sliding_window to hold, though the model may not."""
    return bool(getattr(source, "sliding_window", None)) and not getattr(source, "layer_types", None)


def limits_time_steps(module: Any) -> bool:
    """transformers' Mamba 2 layers forget their limit when they decode, which a short probe may not show."""
    limits = (getattr(part, "time_step_limit", None) for part in module.modules())
    return any(limit and tuple(limit) != (0, math.inf) for limit in limits)


class FallbackModel:
    """Computes one sequence at a time. The caller keeps each sequence's cache, and never looks inside it.

    Not every model in transformers continues rightly from its cache, so each is probed when it loads.
    Raises StartupError if it cannot be loaded, or no continuation gives the logits of one whole pass.
    """

    weight_format = "f32"  # PyTorch's 16-bit products are several times slower on most processors

    def __init__(self, config: FallbackConfig, folder: Path, kernels: Kernels) -> None:
        module = load_module(folder)
        self.config = config
        self.kernels = kernels
        self._module = module.to(kernels.device)
        self._arguments = inspect.signature(module.forward).parameters
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if name in self._arguments), None)
        self._takes_positions = "position_ids" in self._arguments and config.architecture not in ROBERTA_KIN
        self._rope_switches = rope_switches(module.config.get_text_config())
        self.weight_bytes = sum(parameter.nbytes for parameter in module.parameters())
        self.continuation = self._fastest_continuation()
        if self.continuation is not Continuation.CHUNKS:
            log.warning(
                "transformers does not continue %s rightly from its cache by chunks, so it %s",
                config.architecture,
                self.continuation.value,
            )

    def forward(self, tokens: list[int], start: int, cache: Any, wanted: int) -> tuple[Tensor, Any]:
        """The last `wanted` logits of one sequence, and its new cache. The old one covers tokens[:start]."""
        return self._continue(self.continuation, tokens, start, cache, wanted)

    def _continue(
        self, way: Continuation, tokens: list[int], start: int, cache: Any, wanted: int
    ) -> tuple[Tensor, Any]:
        if way is Continuation.RECOMPUTE:
            if not wanted:  # nothing of this chunk would be kept
                return torch.empty(0, self.config.vocabulary, device=self.kernels.device), None
            return self._pass(tokens, wanted, use_cache=False)[0], None
        stale = any(start <= switch < len(tokens) for switch in self._rope_switches)
        if cache is None or stale:
            return self._cached_pass(tokens, 0, self._new_cache(), wanted)
        if way is Continuation.CHUNKS:
            return self._cached_pass(tokens[start:], start, cache, wanted)
        rows = []
        for position in range(start, len(tokens)):
            row, cache = self._cached_pass([tokens[position]], position, cache, 1)
            rows.append(row)
        return torch.cat(rows)[len(rows) - wanted :], cache

    def _new_cache(self) -> Any:
        """None lets the model make its own."""
        from transformers import DynamicCache  # it is slow to import

        if window_is_unstated(self._module.config.get_text_config()):
            return DynamicCache()  # it keeps every token, and leaves any window to the model's mask
        return None

    def _cached_pass(self, tokens: list[int], start: int, cache: Any, wanted: int) -> tuple[Tensor, Any]:
        options: dict[str, Any] = {"use_cache": True}
        if self._cache_argument:
            options[self._cache_argument] = cache
        if self._takes_positions and start:  # Bamba would count from 0 again
            positions = torch.arange(start, start + len(tokens), device=self.kernels.device)
            options["position_ids"] = positions[None]
        return self._pass(tokens, wanted, **options)

    @torch.inference_mode()
    def _pass(self, tokens: list[int], wanted: int, **options: Any) -> tuple[Tensor, Any]:
        if "logits_to_keep" in self._arguments:
            options["logits_to_keep"] = max(1, wanted)  # 0 would keep all
        input_ids = torch.tensor([tokens], device=self.kernels.device)
        output = self._module(input_ids=input_ids, return_dict=True, **options)
        logits = output.logits[0]
        logits = logits[len(logits) - wanted :]
        unscored = self.config.vocabulary - logits.shape[-1]  # some heads leave out the padding's rows
        if unscored > 0:
            logits = pad(logits, (0, unscored), value=-torch.inf)
        return logits, output.get(self._cache_argument)

    def _fastest_continuation(self) -> Continuation:
        name = self._module.config.model_type
        length = min(PROBE_CUTS[-1], self.config.positions)
        # Spread over the vocabulary, and clear of the special tokens at its ends.
        tokens = [self.config.vocabulary * (index + 1) // (length + 2) for index in range(length)]
        try:
            expected = self._pass(tokens, length, use_cache=False)[0].log_softmax(-1)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # transformers raises many kinds
            raise StartupError(f"transformers cannot run {name} on text alone: {one_line(error)}") from error
        if expected.isnan().any():
            raise StartupError(f"the logits of this {name} model are not numbers; download it again")
        ways = [Continuation.RECOMPUTE] if limits_time_steps(self._module) else list(Continuation)
        for way in ways:
            if self._reproduces(way, tokens, expected):
                return way
        raise StartupError(
            f"{name} is not a causal language model: later tokens change an earlier one's logits"
        )

    def _reproduces(self, way: Continuation, tokens: list[int], expected: Tensor) -> bool:
        rows = []
        cache = None
        for start, end in pairwise(sorted({min(cut, len(tokens)) for cut in PROBE_CUTS})):
            try:
                logits, cache = self._continue(way, tokens[:end], start, cache, end - start)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # a model may refuse a chunk after its first
                return False
            if cache is None and way is not Continuation.RECOMPUTE:
                return False
            rows.append(logits.log_softmax(-1))
        found = torch.cat(rows)
        return found.shape == expected.shape and torch.allclose(found, expected, rtol=0, atol=PROBE_TOLERANCE)
