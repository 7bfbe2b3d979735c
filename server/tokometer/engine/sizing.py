"""Divides the memory among a model's weights, its KV cache and its recurrent states, and among models."""

from dataclasses import dataclass
from typing import NamedTuple

from tokometer_exporter.records import Memory
from tokometer_kernels.blocks import BLOCK_FORMATS, FLOAT_FORMATS
from tokometer_kernels.interface import PAGE_SIZE, Kernels, Quantization

from ..errors import ShortOfMemory, StartupError
from ..models.config import (
    BYTES_16_BIT,
    BYTES_32_BIT,
    CacheSizes,
    DecoderConfig,
    EncoderConfig,
    FallbackConfig,
    ModelConfig,
)
from ..models.loader import quantization_of
from ..models.tensor_names import HEAD
from ..models.weights import Weights
from ..settings import EngineSettings
from .kv_cache import step_tokens
from .messages import Allowance
from .runner import most_rows
from .sequence import pages_for
from .states import SLOTS_PER_SEQUENCE
from .windows import QUESTION_TOKENS, pages_held

WORKING_BYTES = 256 << 20  # activations, and the tensor being loaded
IMAGE_WORKING_BYTES = 1 << 30  # a decoded image, the tower's activations, and the embeddings that are kept
GPU_WORKING_BYTES = 1 << 30  # graphs, cuBLAS's workspaces, and code that is loaded on first use
ACTIVATION_BYTES = 64  # an allowance for one row's activations, for each unit of the model's width

STATE_SHARE = 0.25  # of the memory that the weights and the working memory leave
LEAST_STATE_SLOTS = 4
SPARE_STATE_SLOTS = 32  # for checkpoints and drafts

# The KV cache's shares are of the memory that is left after the states.
HOST_KV_SHARE = 0.5
HOST_KV_LARGEST_SHARE = 0.8  # if one context needs more than the usual share
GPU_KV_SHARE = 0.9  # little else wants a GPU's memory
CACHED_CONTEXTS = 8  # the prefix cache fills whatever it is given, so by default it is not given everything
LEAST_CACHED_CONTEXT = 4096  # a shorter context counts as this long, so that it still gets a useful cache
LEAST_KV_TOKENS = 256
LEAST_PAGE_BYTES = 256  # the scheduler's records of it, which is all if every layer has a window

# Sliding windows get pages for a full batch, and for the ends of cached prompts.
CACHED_WINDOWS = 16
LEAST_CACHED_WINDOWS = 2  # for a model that shares the memory with others
WINDOW_SHARE = 0.5  # of the KV cache, if one whole context would leave them less


class TooLarge(StartupError):
    """The weights leave no room for a KV cache."""


@dataclass(frozen=True)
class Footprint:
    """The size of a model's caches, and the memory that the whole model takes with them."""

    pages: int
    state_slots: int
    window_pages: int
    nbytes: int  # once every page and slot has been used

    @property
    def sizes(self) -> CacheSizes:
        return CacheSizes(self.pages, self.state_slots, self.window_pages)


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


def row_bytes(config: ModelConfig) -> int:
    """Of a step's buffers. On a GPU, a row's logits exist in 16 bits and in 32."""
    logits = 0 if isinstance(config, EncoderConfig) else (BYTES_16_BIT + BYTES_32_BIT) * config.vocabulary
    activations = 0 if isinstance(config, FallbackConfig) else ACTIVATION_BYTES * config.width
    return logits + activations


def working_bytes(config: ModelConfig, settings: EngineSettings) -> int:
    """What the engine needs besides the weights and the caches."""
    for_images = IMAGE_WORKING_BYTES if isinstance(config, DecoderConfig) and config.vision else 0
    if settings.device != "cuda":
        return WORKING_BYTES + for_images
    rows = most_rows(config, settings.prefill_chunk, settings.max_batch)  # a GPU commits its buffers whole
    return GPU_WORKING_BYTES + for_images + row_bytes(config) * rows


def wanted_context(config: ModelConfig, settings: EngineSettings) -> int:
    """The context that the model gets if its KV cache can hold it."""
    return min(settings.context or config.positions, config.positions)


def state_slots(config: ModelConfig, settings: EngineSettings, spare_bytes: int) -> int:
    if not config.state_bytes:
        return 0
    affordable = int(spare_bytes * STATE_SHARE) // config.state_bytes
    most_useful = SLOTS_PER_SEQUENCE * settings.max_batch + SPARE_STATE_SLOTS
    return max(LEAST_STATE_SLOTS, min(affordable, most_useful))


class CacheCosts(NamedTuple):
    """The bytes of a page of each kind and of a slot, and how many pages of windows are of use."""

    page: int
    state_slot: int
    window_page: int
    least_window_pages: int  # for one sequence
    few_window_pages: int  # also for its next turn
    most_window_pages: int

    def of(self, sizes: CacheSizes) -> int:
        kv_bytes = sizes.pages * self.page + sizes.window_pages * self.window_page
        return kv_bytes + sizes.state_slots * self.state_slot

    def pages_within(self, nbytes: float, window_pages: int) -> int:
        """How many fit, if the windows get as many too, up to `window_pages`."""
        if nbytes < window_pages * (self.page + self.window_page):
            return int(nbytes // (self.page + self.window_page))
        return int((nbytes - window_pages * self.window_page) // self.page)

    def window_pages_within(self, nbytes: float) -> int:
        """But enough for one sequence, and no more than are of use."""
        affordable = int(nbytes) // max(1, self.window_page)
        return min(max(affordable, self.least_window_pages), self.most_window_pages)

    def with_windows(self, pages: int, nbytes: float) -> tuple[int, int]:
        """These pages, and those of windows that they leave room for."""
        return pages, min(pages, self.window_pages_within(nbytes - pages * self.page))


def cache_costs(config: ModelConfig, settings: EngineSettings, draft_token_bytes: int) -> CacheCosts:
    least = cached = decoding = 0
    if config.window:
        least = pages_held(config.window, step_tokens(config, settings.prefill_chunk))
        cached = pages_held(config.window, QUESTION_TOKENS)
        decoding = pages_held(config.window, 1)
    return CacheCosts(
        page=max(PAGE_SIZE * (config.kv_bytes_per_token + draft_token_bytes), LEAST_PAGE_BYTES),
        state_slot=config.state_bytes,
        window_page=PAGE_SIZE * config.window_bytes_per_token,
        least_window_pages=least,
        few_window_pages=least + LEAST_CACHED_WINDOWS * cached,
        most_window_pages=least + CACHED_WINDOWS * cached + settings.max_batch * decoding,
    )


def kv_pages(
    config: ModelConfig, settings: EngineSettings, costs: CacheCosts, spare: int, memory: Memory
) -> tuple[int, int]:
    """The pages of the KV cache and of its windows, if they could have `spare` bytes at the most."""
    if settings.kv_cache_tokens:
        return costs.with_windows(pages_for(settings.kv_cache_tokens), spare)
    context = wanted_context(config, settings)
    on_gpu = settings.device == "cuda"
    usual_bytes = spare * (GPU_KV_SHARE if memory == "gpu" else HOST_KV_SHARE)
    usual = costs.pages_within(usual_bytes, costs.most_window_pages)
    if usual >= pages_for(context):
        contexts = CACHED_CONTEXTS + settings.max_batch if on_gpu else CACHED_CONTEXTS
        most_useful = pages_for(contexts * max(context, LEAST_CACHED_CONTEXT))
        return costs.with_windows(min(usual, most_useful), usual_bytes)

    largest_bytes = spare * (GPU_KV_SHARE if memory == "gpu" else HOST_KV_LARGEST_SHARE)
    largest = costs.pages_within(largest_bytes, costs.window_pages_within(largest_bytes * WINDOW_SHARE))
    return costs.with_windows(min(pages_for(context), largest), largest_bytes)


def fit(
    config: ModelConfig,
    settings: EngineSettings,
    weights: int,
    available: int,
    draft_token_bytes: int = 0,
    memory: Memory = "host",
) -> Footprint:
    """Size a model that has `available` bytes of `memory` to itself, and whose weights take `weights` bytes.

    The weights and the working memory come first, then the recurrent states, and then the KV cache.
    A drafter's weights are among `weights`, and it keeps `draft_token_bytes` beside each cached token.
    """
    costs = cache_costs(config, settings, draft_token_bytes)
    fixed = weights + working_bytes(config, settings)
    slots = state_slots(config, settings, available - fixed)
    before_kv = fixed + slots * config.state_bytes
    spare = available - before_kv
    fitting = costs.pages_within(spare, costs.least_window_pages) * PAGE_SIZE
    if fitting < LEAST_KV_TOKENS:
        kind = "GPU memory" if memory == "gpu" else "memory"
        raise TooLarge(
            f"the model needs {before_kv / 1e9:.1f} GB of {kind} and {available / 1e9:.1f} GB is available"
        )
    if settings.kv_cache_tokens and settings.kv_cache_tokens > fitting:
        raise StartupError(
            f"--kv-cache-tokens {settings.kv_cache_tokens} does not fit in memory; {fitting} would"
        )
    pages, window_pages = kv_pages(config, settings, costs, spare, memory)
    sizes = CacheSizes(pages, slots, window_pages)
    return Footprint(*sizes, nbytes=fixed + costs.of(sizes))


def fit_among_models(
    config: ModelConfig,
    settings: EngineSettings,
    weights: int,
    free: int,
    allowance: Allowance,
    draft_token_bytes: int = 0,
    memory: Memory = "host",
) -> Reservation:
    """Size a model between the least that keeps its context and all that it would take alone.

    Raises ShortOfMemory if it would fit once other models were unloaded, and StartupError if it never would.
    """
    budget = allowance.budget or free
    if not allowance.taken:  # no model is loaded, so unloading cannot free any more
        budget = min(budget, free)
    alone = fit(config, settings, weights, budget, draft_token_bytes, memory)
    costs = cache_costs(config, settings, draft_token_bytes)
    fixed = alone.nbytes - costs.of(alone.sizes)

    least_tokens = settings.kv_cache_tokens or wanted_context(config, settings)
    least_pages = min(alone.pages, pages_for(least_tokens))
    least = CacheSizes(
        least_pages,
        min(alone.state_slots, LEAST_STATE_SLOTS),
        min(least_pages, alone.window_pages, costs.few_window_pages),
    )
    least_bytes = fixed + costs.of(least)
    if allowance.models == 1:
        return Reservation(alone, least_bytes, budget)

    spare = min(free, budget - allowance.taken) - least_bytes
    if spare < 0 and allowance.taken:
        raise ShortOfMemory(least_bytes, memory)

    # Its part of the spare memory takes each cache the same fraction of the way from `least` to `alone`.
    own_part = max(0, spare) / allowance.models
    growth = min(1, own_part / max(1, alone.nbytes - least_bytes))
    sizes = CacheSizes(
        *(low + int(growth * (high - low)) for low, high in zip(least, alone.sizes, strict=True))
    )
    return Reservation(Footprint(*sizes, nbytes=fixed + costs.of(sizes)), least_bytes, budget)
