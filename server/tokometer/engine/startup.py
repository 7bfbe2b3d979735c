"""Fits a model to this machine and builds its engine."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from tokometer_exporter.records import ModelFacts
from tokometer_kernels.interface import PAGE_SIZE, Kernels
from tokometer_kernels.select import select_kernels

from ..errors import StartupError
from ..models.config import DecoderConfig, FallbackConfig, ModelConfig
from ..models.decoder import Decoder
from ..models.fallback import FallbackModel
from ..models.loader import Loader
from ..models.safetensors_weights import SafetensorsWeights
from ..models.weights import Weights
from ..settings import EngineSettings
from .device import free_memory, with_gpu
from .engine import Engine
from .grammar import Grammars
from .hardware import usable_cores
from .messages import Allowance, Report
from .peaks import measure_peaks
from .sizing import fit_among_models, wanted_context, weight_bytes

log = logging.getLogger("tokometer.engine")

Alone = Callable[[], AbstractContextManager[None]]  # within it, no other engine steps


@dataclass(frozen=True)
class EngineConfig:
    """All that an engine process needs to be told."""

    path: Path  # a folder or a GGUF file
    config: ModelConfig
    grammars: Grammars
    settings: EngineSettings
    allowance: Allowance = field(default_factory=Allowance)


def load_model(
    engine_config: EngineConfig, config: ModelConfig, weights: Weights, kernels: Kernels
) -> Decoder | FallbackModel:
    quantize = engine_config.settings.quantize
    if isinstance(config, DecoderConfig):
        return Loader(config, weights, kernels, quantize).decoder()
    if quantize:
        raise StartupError(f"this model cannot be served with --quantize: {config.reason}")
    log.warning(
        "Taking the slow path, transformers' forward pass, with no batching, prefix cache or speculation: %s",
        config.reason,
    )
    return FallbackModel(config, engine_config.path, kernels)


def start_engine(
    engine_config: EngineConfig,
    emit: Callable[[Report], None],
    on_progress: Callable[[float], None],
    alone: Alone = nullcontext,
) -> tuple[Engine, ModelFacts]:
    """An engine that is warm and ready to step. Raises StartupError if the model cannot be served here."""
    settings = engine_config.settings
    weights = SafetensorsWeights(engine_config.path, on_progress)
    try:
        threads = settings.threads or usable_cores()
        kernels = select_kernels(threads, settings.instruction_set, settings.device, weights.dtype)
    except ValueError as error:
        raise StartupError(str(error)) from error
    try:
        engine, facts = build_engine(engine_config, weights, kernels, emit, alone)
    except torch.OutOfMemoryError as error:
        hint = "a smaller --kv-cache-tokens or --prefill-chunk, or --quantize"
        raise StartupError(f"the GPU ran out of memory while the model loaded; try {hint}") from error
    return engine, with_gpu(facts)


def build_engine(
    engine_config: EngineConfig,
    weights: Weights,
    kernels: Kernels,
    emit: Callable[[Report], None],
    alone: Alone,
) -> tuple[Engine, ModelFacts]:
    """Size the caches, measure the machine, load the weights and warm up, in that order."""
    config = engine_config.config
    on_gpu = kernels.device == "cuda"
    settings = replace(engine_config.settings, device="cuda" if on_gpu else "cpu")
    # PyTorch's own threads would spin on the cores that the compiled kernels need.
    fallback = isinstance(config, FallbackConfig)
    torch.set_num_threads(kernels.threads if fallback or kernels.instruction_set == "reference" else 1)

    available = free_memory(kernels.device)
    nbytes = weight_bytes(weights, config, settings.quantize, kernels)
    reservation = fit_among_models(config, settings, nbytes, available, engine_config.allowance)
    kv_tokens = reservation.footprint.pages * PAGE_SIZE
    config = replace(config, positions=min(wanted_context(config, settings), kv_tokens))

    dtype = torch.float32 if fallback else weights.dtype
    with alone():  # another engine's steps would lower the peaks
        peaks = measure_peaks(kernels, dtype, settings.quantize, available)

    model = load_model(engine_config, config, weights, kernels)
    if on_gpu:  # what the allocator wastes between the weights is known only now
        nbytes = max(nbytes, available - free_memory(kernels.device))
        reservation = fit_among_models(config, settings, nbytes, available, engine_config.allowance)

    pages = reservation.footprint.pages
    slots = reservation.footprint.state_slots
    engine = Engine(
        model,
        pages,
        emit,
        max_batch=settings.max_batch,
        prefill_chunk=settings.prefill_chunk,
        speculate=settings.speculate == "ngram",
        grammars=engine_config.grammars,
        state_slots=slots,
        graphs=settings.cuda_graphs,
        peaks=peaks,
    )
    engine.warm_up()
    return engine, ModelFacts(
        ctx=min(config.positions, pages * PAGE_SIZE),
        total_pages=pages,
        page_size=PAGE_SIZE,
        total_state_slots=slots,
        attn="hybrid_linear" if slots else "mha",
        moe=config.moe,
        architecture=config.architecture,
        weights=model.weight_format,
        parameters=weights.parameters,
        weight_bytes=model.weight_bytes,
        reserved_bytes=reservation.footprint.nbytes,
        least_bytes=reservation.least_bytes,
        budget_bytes=reservation.budget_bytes,
        device=kernels.device,
        instruction_set=kernels.instruction_set,
        threads=kernels.threads,
        peak_bytes_per_second=peaks.bytes_per_second,
        peak_operations_per_second=peaks.operations_per_second,
    )
