"""Divides the memory among a model's weights, its KV cache and its recurrent states, and among models."""

from dataclasses import dataclass

from tokometer_kernels.blocks import BLOCK_FORMATS, FLOAT_FORMATS
from tokometer_kernels.interface import PAGE_SIZE, Kernels, Quantization

from ..errors import ShortOfMemory, StartupError
from ..models.config import (
    BYTES_16_BIT,
    BYTES_32_BIT,
    DecoderConfig,
    EncoderConfig,
    FallbackConfig,
    ModelConfig,
)
from ..models.loader import HEAD, quantization_of
from ..models.weights import Weights
from ..settings import EngineSettings
from .messages import Allowance
from .runner import most_rows
from .sequence import pages_for
from .states import SLOTS_PER_SEQUENCE

WORKING_BYTES = 256 << 20  # activations, and the tensor being loaded
IMAGE_WORKING_BYTES = 1 << 30  # a decoded image, the tower's activations, and the embeddings that are kept
GPU_WORKING_BYTES = 1 << 30  # graphs, cuBLAS's workspaces, and code that is loaded on first use
GPU_ACTIVATION_BYTES = 64  # an allowance for one row's activations, for each unit of the model's width

STATE_SHARE = 0.25  # of the memory that the weights and the working memory leave
LEAST_STATE_SLOTS = 4
SPARE_STATE_SLOTS = 32  # for checkpoints and drafts

# The KV cache's shares are of the memory that is left after the states.
CPU_KV_SHARE = 0.5
CPU_KV_LARGEST_SHARE = 0.8  # if one context needs more than the usual share
GPU_KV_SHARE = 0.9  # little else wants a GPU's memory
CACHED_CONTEXTS = 8  # the prefix cache fills whatever it is given, so by default it is not given everything
LEAST_CACHED_CONTEXT = 4096  # a shorter context counts as this long, so that it still gets a useful cache
LEAST_KV_TOKENS = 256


class TooLarge(StartupError):
    """The weights leave no room for a KV cache."""


@dataclass(frozen=True)
class Footprint:
    """The size of a model's caches, and the memory that the whole model takes with them."""

    pages: int
    state_slots: int
    nbytes: int  # once every page and slot has been used


@dataclass(frozen=True)
class Reservation:
    """What one model takes of the memory that all models share."""

    footprint: Footprint
    least_bytes: int  # the least that it could have loaded in, with the same context
    budget_bytes: int  # for all models together


def weight_bytes(
    weights: Weights, config: ModelConfig, quantize: Quantization | None, kernels: Kernels
) -> int:
    """What the weights will take once they are loaded, but for padding."""
    if isinstance(config, FallbackConfig):
        return BYTES_32_BIT * weights.parameters
    bits = 0.0
    for name, tensor in weights.tensors.items():
        if name == HEAD and isinstance(config, DecoderConfig) and config.tied_embeddings:
            continue  # a copy of the embedding
        is_matrix = len(tensor.shape) > 1 and tensor.format in (*BLOCK_FORMATS, *FLOAT_FORMATS.values())
        format = tensor.format if is_matrix else "f32"
        if is_matrix and format not in BLOCK_FORMATS:
            format = quantization_of(name, quantize, config.depth) or format
        bits += tensor.count * kernels.bits_per_weight(format)
    return int(bits / 8)


def working_bytes(config: ModelConfig, settings: EngineSettings) -> int:
    """What the engine needs besides the weights and the caches."""
    for_images = IMAGE_WORKING_BYTES if isinstance(config, DecoderConfig) and config.vision else 0
    if settings.device != "cuda":
        return WORKING_BYTES + for_images
    # A GPU commits its buffers whole. A row's logits exist in 16 bits and in 32.
    row_bytes = 0 if isinstance(config, EncoderConfig) else (BYTES_16_BIT + BYTES_32_BIT) * config.vocabulary
    if not isinstance(config, FallbackConfig):
        row_bytes += GPU_ACTIVATION_BYTES * config.width
    rows = most_rows(config, settings.prefill_chunk, settings.max_batch)
    return GPU_WORKING_BYTES + for_images + row_bytes * rows


def cache_bytes(config: ModelConfig, pages: int, state_slots: int) -> int:
    return pages * PAGE_SIZE * config.kv_bytes_per_token + state_slots * config.state_bytes


def wanted_context(config: ModelConfig, settings: EngineSettings) -> int:
    """The context that the model gets if its KV cache can hold it."""
    return min(settings.context or config.positions, config.positions)


def state_slots(config: ModelConfig, settings: EngineSettings, spare_bytes: int) -> int:
    if not config.state_bytes:
        return 0
    affordable = int(spare_bytes * STATE_SHARE) // config.state_bytes
    most_useful = SLOTS_PER_SEQUENCE * settings.max_batch + SPARE_STATE_SLOTS
    return max(LEAST_STATE_SLOTS, min(affordable, most_useful))


def default_kv_tokens(config: ModelConfig, settings: EngineSettings, fitting: int) -> int:
    """The size of the KV cache without --kv-cache-tokens, if the memory could hold `fitting` tokens."""
    context = wanted_context(config, settings)
    cached_context = max(context, LEAST_CACHED_CONTEXT)
    if settings.device == "cuda":
        most_useful = (CACHED_CONTEXTS + settings.max_batch) * cached_context
        return min(int(fitting * GPU_KV_SHARE), most_useful)
    most_useful = CACHED_CONTEXTS * cached_context
    usual = int(fitting * CPU_KV_SHARE)
    for_one_context = min(context, int(fitting * CPU_KV_LARGEST_SHARE))
    return min(max(usual, for_one_context), most_useful)


def fit(config: ModelConfig, settings: EngineSettings, weights: int, available: int) -> Footprint:
    """Size a model that has `available` bytes to itself, and whose weights take `weights` bytes.

    The weights and the working memory come first, then the recurrent states, and then the KV cache.
    """
    fixed = weights + working_bytes(config, settings)
    slots = state_slots(config, settings, available - fixed)
    before_kv = fixed + slots * config.state_bytes
    fitting = (available - before_kv) // max(1, config.kv_bytes_per_token)
    if fitting < LEAST_KV_TOKENS:
        raise TooLarge(
            f"the model needs {before_kv / 1e9:.1f} GB of memory and {available / 1e9:.1f} GB is available"
        )
    if settings.kv_cache_tokens and settings.kv_cache_tokens > fitting:
        raise StartupError(
            f"--kv-cache-tokens {settings.kv_cache_tokens} does not fit in memory; {fitting} would"
        )
    pages = pages_for(settings.kv_cache_tokens or default_kv_tokens(config, settings, fitting))
    return Footprint(pages, slots, fixed + cache_bytes(config, pages, slots))


def fit_among_models(
    config: ModelConfig, settings: EngineSettings, weights: int, free: int, allowance: Allowance
) -> Reservation:
    """Size a model between the least that keeps its context and all that it would take alone.

    Raises ShortOfMemory if it would fit once other models were unloaded, and StartupError if it never would.
    """
    budget = allowance.budget or free
    if not allowance.taken:  # no model is loaded, so unloading cannot free any more
        budget = min(budget, free)
    alone = fit(config, settings, weights, budget)

    least_tokens = settings.kv_cache_tokens or wanted_context(config, settings)
    least_pages = min(alone.pages, pages_for(least_tokens))
    least = resized(config, alone, least_pages, min(alone.state_slots, LEAST_STATE_SLOTS))
    if allowance.models == 1:
        return Reservation(alone, least.nbytes, budget)

    spare = min(free, budget - allowance.taken) - least.nbytes
    if spare < 0 and allowance.taken:
        raise ShortOfMemory(least.nbytes)

    # Its part of the spare memory takes both caches the same fraction of the way from `least` to `alone`.
    own_part = max(0, spare) / allowance.models
    growth = min(1, own_part / max(1, alone.nbytes - least.nbytes))
    pages = least.pages + int(growth * (alone.pages - least.pages))
    slots = least.state_slots + int(growth * (alone.state_slots - least.state_slots))
    return Reservation(resized(config, alone, pages, slots), least.nbytes, budget)


def resized(config: ModelConfig, footprint: Footprint, pages: int, slots: int) -> Footprint:
    """The same model with caches of another size."""
    fixed = footprint.nbytes - cache_bytes(config, footprint.pages, footprint.state_slots)
    return Footprint(pages, slots, fixed + cache_bytes(config, pages, slots))
