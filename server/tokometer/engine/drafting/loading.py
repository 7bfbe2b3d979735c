"""Budgets and loads the network that drafts for a model."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokometer_kernels.interface import Kernels, Quantization

from ...models.config import DecoderConfig
from ...models.decoder import Decoder
from ...models.formats import open_weights
from ...models.loader import Loader
from ...models.mtp import MtpHead, load_mtp, mtp_config
from ...models.quantize_cache import quantize_cache
from ...models.safetensors_weights import SafetensorsWeights
from ...models.weights import Weights
from ...settings import EngineSettings
from ..sizing import row_bytes, wanted_context, weight_bytes
from .drafters import KEPT_STATE_TYPE, draft_rows, draft_state_slots


@dataclass(frozen=True)
class DraftModel:
    """The checkpoint of --draft."""

    path: Path
    config: DecoderConfig


@dataclass(frozen=True)
class DraftWeights:
    """A drafter whose files are open, and the memory that it will take."""

    config: DecoderConfig
    weights: Weights
    is_mtp: bool
    quantize: Quantization | None
    weight_bytes: int
    working_bytes: int  # its buffers, tables and recurrent states
    token_bytes: int  # beside each token of the served model's cache

    def load(self, model: Decoder, cache_folder: Path | None) -> Decoder | MtpHead:
        """It gets the context of the model, and may guess poorly past its own."""
        config = replace(self.config, positions=model.config.positions)
        if self.is_mtp:
            return load_mtp(config, self.weights, model, self.quantize)
        kernels = model.kernels
        with quantize_cache(cache_folder, self.weights.files, config, self.quantize, kernels) as cache:
            return Loader(config, self.weights, kernels, self.quantize, cache).decoder()


def open_drafter(
    path: Path, served: DecoderConfig, draft: DraftModel | None, settings: EngineSettings, kernels: Kernels
) -> DraftWeights:
    """The draft model, or else the MTP head of the model at `path`. Raises StartupError."""
    if draft:
        config = replace(
            draft.config, cache_format=served.cache_format, cache_step_bytes=served.cache_step_bytes
        )
        weights = open_weights(draft.path, draft.config)
    else:
        config = mtp_config(served)
        weights = SafetensorsWeights(path, mtp=True)
    # Four bits would cost a small network more right guesses than they save time.
    quantize: Quantization | None = "int8" if settings.quantize and weights.quantizable else None
    states = draft_state_slots(settings.max_batch) * config.state_bytes
    rope = config.rope_bytes(wanted_context(served, settings))
    kept_state = 0 if draft else config.width * KEPT_STATE_TYPE.itemsize
    return DraftWeights(
        config,
        weights,
        is_mtp=not draft,
        quantize=quantize,
        weight_bytes=weight_bytes(weights, config, quantize, kernels),
        working_bytes=draft_rows(settings.max_batch) * row_bytes(config) + states + rope,
        token_bytes=config.kv_bytes_per_token + config.window_bytes_per_token + kept_state,
    )
