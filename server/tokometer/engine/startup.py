"""Fits a model to this machine and builds its engine."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from tokometer_exporter.records import Memory, ModelFacts
from tokometer_kernels.blocks import BLOCK_FORMATS
from tokometer_kernels.interface import PAGE_SIZE, Kernels
from tokometer_kernels.select import NoGpu, select_kernels

from ..errors import StartupError
from ..models.config import DecoderConfig, EncoderConfig, FallbackConfig, ModelConfig
from ..models.decoder import Decoder
from ..models.encoder import Encoder
from ..models.encoder_loader import EncoderLoader
from ..models.fallback import FallbackModel
from ..models.formats import open_weights
from ..models.loader import Loader
from ..models.mtp import MtpHead
from ..models.quantize_cache import quantize_cache
from ..models.vision.family import Vision
from ..models.vision.tower import Tower, load_tower, tower_bytes
from ..models.weights import Weights
from ..settings import EngineSettings
from .build import build_version
from .cache_folder import cache_folder
from .device import free_memory, gpu_expected, held_gpu_bytes, memory_of, with_gpu
from .drafting.loading import DraftModel, DraftWeights, open_drafter
from .engine import Engine
from .failures import explained
from .grammar import Grammars
from .hardware import usable_cores
from .image_encoder import ImageEncoder
from .loop import StepLoop
from .messages import Allowance, Checked, Proving, Report
from .peaks import Peaks, measure_peaks
from .pooling_engine import PoolingEngine
from .runner import most_rows
from .self_check.checks import check_graphs, check_kernels, check_logits
from .sizing import Footprint, Reservation, fit_among_models, wanted_context, weight_bytes

log = logging.getLogger("tokometer.engine")

TOO_LARGE_FOR_FP16 = ("gemma", "gpt_oss", "gpt-oss")  # how these architectures' names begin

Alone = Callable[[], AbstractContextManager[None]]  # within it, no other engine steps
Announce = Callable[[Proving | Checked], None]


@dataclass(frozen=True)
class EngineConfig:
    """All that an engine process needs to be told."""

    path: Path  # a folder or a GGUF file
    config: ModelConfig
    grammars: Grammars | None  # None for a model that generates nothing
    settings: EngineSettings
    allowances: Mapping[Memory, Allowance] = field(default_factory=dict)
    vision: Vision | None = None
    draft: DraftModel | None = None
    check_cpu: bool = False  # compare its kernels with the reference, as a GPU's always are


def ways_to_shrink(engine_config: EngineConfig, weights: Weights) -> str:
    if isinstance(engine_config.config, FallbackConfig):  # which is fp32, whatever the file holds
        return "a smaller model"
    ways = ["--max-image-tokens 0"] if engine_config.vision else []
    if engine_config.draft:
        ways.append("no --draft")
    if not weights.quantizable:
        ways.append("a file of fewer bits")
    elif engine_config.settings.quantize != "int4":
        ways.append("--quantize int8 or int4")
    return ", or ".join([*ways, "a smaller model"])


def gpu_dtype(config: ModelConfig, weights: Weights) -> torch.dtype:
    """That of the weights, unless the model's activations would overflow it."""
    return torch.bfloat16 if config.architecture.startswith(TOO_LARGE_FOR_FP16) else weights.dtype


def warn_of_long_rope(config: DecoderConfig) -> None:
    rope = config.layers[0].rope
    if rope.frequencies_for(config.positions) != rope.frequencies:
        log.warning(
            "With a context of %d tokens, every request gets this model's RoPE for long contexts. "
            "For the results that it was trained to give on short ones, use --context %d",
            config.positions,
            rope.short_positions,
        )


def with_cache_format(config: ModelConfig, settings: EngineSettings, kernels: Kernels) -> ModelConfig:
    format = settings.kv_cache
    if isinstance(config, FallbackConfig):
        if format != "16-bit":
            raise StartupError(f"this model cannot be served with --kv-cache {format}: {config.reason}")
        return config
    if isinstance(config, EncoderConfig):  # it keeps no keys, so fewer bits would save nothing
        return replace(config, cache_step_bytes=kernels.cache_step_bytes)
    if format not in kernels.cache_formats:
        raise StartupError(
            f"--kv-cache {format} needs the CPU's compiled kernels, and these are {kernels.instruction_set} "
            f"on {kernels.device}; leave it out, or use --device cpu with no --instruction-set"
        )
    return replace(config, cache_format=format, cache_step_bytes=kernels.cache_step_bytes)


def load_model(
    path: Path, config: ModelConfig, settings: EngineSettings, weights: Weights, kernels: Kernels
) -> Decoder | Encoder | FallbackModel:
    quantize = settings.quantize
    if not isinstance(config, FallbackConfig):
        with quantize_cache(cache_folder(settings), weights.files, config, quantize, kernels) as cache:
            if isinstance(config, EncoderConfig):
                return EncoderLoader(config, weights, kernels, quantize, cache).encoder()
            warn_of_long_rope(config)
            return Loader(config, weights, kernels, quantize, cache).decoder()
    if quantize:
        raise StartupError(f"this model cannot be served with --quantize: {config.reason}")
    log.warning(
        "Taking the slow path, transformers' forward pass, with no batching, prefix cache or speculation: %s",
        config.reason,
    )
    return FallbackModel(config, path, kernels)


def weights_label(weights: Weights, packed_format: str, settings: EngineSettings) -> str:
    """Such as bf16, q4_k_m, or mxfp4+int8 where --quantize has taken what the file left in floats."""
    if weights.recipe and settings.quantize:
        return f"{weights.recipe}+{settings.quantize}"
    return weights.recipe or packed_format


def draft_weights(engine_config: EngineConfig, config: ModelConfig, kernels: Kernels) -> DraftWeights | None:
    settings = engine_config.settings
    wanted = engine_config.draft or settings.speculate == "mtp"
    if not wanted or not isinstance(config, DecoderConfig) or config.pooling:
        return None
    return open_drafter(engine_config.path, config, engine_config.draft, settings, kernels)


def new_engine(
    model: Decoder | Encoder | FallbackModel,
    tower: Tower | None,
    drafter: Decoder | MtpHead | None,
    engine_config: EngineConfig,
    footprint: Footprint,
    peaks: Peaks,
    emit: Callable[[Report], None],
) -> StepLoop:
    settings = engine_config.settings
    options: dict[str, Any] = {
        "max_batch": settings.max_batch,
        "prefill_chunk": settings.prefill_chunk,
        "state_slots": footprint.state_slots,
        "window_pages": footprint.window_pages,
        "peaks": peaks,
    }
    if isinstance(model, Encoder) or (isinstance(model, Decoder) and model.config.pooling):
        return PoolingEngine(model, footprint.pages, emit, **options)
    return Engine(
        model,
        footprint.pages,
        emit,
        speculate=settings.speculate != "off",
        drafter=drafter,
        grammars=engine_config.grammars,
        graphs=settings.cuda_graphs,
        images=ImageEncoder(tower, model.kernels) if tower else None,
        **options,
    )


def open_kernels(settings: EngineSettings, dtype: torch.dtype, announce: Announce) -> Kernels:
    """It never gives a GPU up. That is for the front to do, with a new process."""
    threads = settings.threads or usable_cores()
    if settings.device == "cuda" or (settings.device == "auto" and not settings.instruction_set):
        announce(Proving("gpu"))
        try:
            return select_kernels(threads, settings.instruction_set, "cuda", dtype)
        except NoGpu:
            if settings.device == "cuda" or gpu_expected():
                raise
        announce(Proving(None))
    return select_kernels(threads, settings.instruction_set, "cpu")


def start_engine(
    engine_config: EngineConfig,
    emit: Callable[[Report], None],
    on_progress: Callable[[float], None],
    alone: Alone = nullcontext,
    announce: Announce = lambda _: None,
) -> tuple[StepLoop, ModelFacts]:
    """An engine that is warm and ready to step. Raises StartupError if the model cannot be served here."""
    weights = open_weights(engine_config.path, engine_config.config, on_progress)
    try:
        kernels = open_kernels(engine_config.settings, gpu_dtype(engine_config.config, weights), announce)
    except ValueError as error:
        raise StartupError(" ".join(str(error).split())) from error
    with explained(ways_to_shrink(engine_config, weights), on_gpu=kernels.asynchronous):
        engine, facts = build_engine(engine_config, weights, kernels, emit, alone, announce)
        if kernels.asynchronous and isinstance(engine, Engine) and engine.runners:
            check_logits(engine.runners[0])
            if engine_config.settings.cuda_graphs:
                announce(Proving("graphs"))
                engine.record_graphs()
                check_graphs(engine.runners)
        return engine, with_gpu(facts)


def build_engine(
    engine_config: EngineConfig,
    weights: Weights,
    kernels: Kernels,
    emit: Callable[[Report], None],
    alone: Alone,
    announce: Announce = lambda _: None,
) -> tuple[StepLoop, ModelFacts]:
    """In this order: size the caches, measure the machine, load, check the kernels and warm up."""
    config = with_cache_format(engine_config.config, engine_config.settings, kernels)
    on_gpu = kernels.device == "cuda"
    settings = replace(engine_config.settings, device="cuda" if on_gpu else "cpu")
    if settings.quantize and not weights.quantizable:
        log.warning("%s is quantised already, so --quantize does not apply to it", engine_config.path)
        settings = replace(settings, quantize=None)
    # PyTorch's own threads would spin on the cores that the compiled kernels need.
    fallback = isinstance(config, FallbackConfig)
    torch.set_num_threads(kernels.threads if fallback or kernels.instruction_set == "reference" else 1)

    if settings.kv_cache == "int8" and any(name.endswith("k_proj.bias") for name in weights.tensors):
        log.warning(
            "This model's keys have a bias. A large one takes most of the levels of "
            "--kv-cache int8, so compare its answers with those of the 16-bit cache"
        )

    memory = memory_of(kernels.device)
    allowance = engine_config.allowances.get(memory, Allowance())
    available = free_memory(kernels.device)
    nbytes = weight_bytes(weights, config, settings.quantize, kernels)
    vision = engine_config.vision
    if vision:
        nbytes += tower_bytes(engine_config.path)
    draft = draft_weights(engine_config, config, kernels)
    if draft:
        nbytes += draft.weight_bytes

    def reserve(all_weights: int) -> Reservation:
        fixed = all_weights + draft.working_bytes if draft else all_weights
        if isinstance(config, DecoderConfig):
            fixed += config.rope_bytes(wanted_context(config, settings))
        token_bytes = draft.token_bytes if draft else 0
        return fit_among_models(config, settings, fixed, available, allowance, token_bytes, memory)

    reservation = reserve(nbytes)
    kv_tokens = reservation.footprint.pages * PAGE_SIZE
    config = replace(config, positions=min(wanted_context(config, settings), kv_tokens))

    dtype = torch.float32 if fallback else weights.dtype
    quantization = weights.format if weights.format in BLOCK_FORMATS and not fallback else settings.quantize
    with alone():  # another engine's steps would lower the peaks
        peaks = measure_peaks(kernels, dtype, quantization, available)

    model = load_model(engine_config.path, config, settings, weights, kernels)
    tower = load_tower(vision, engine_config.path, kernels) if vision else None
    drafter = draft.load(model, cache_folder(settings)) if draft and isinstance(model, Decoder) else None
    all_weight_bytes = sum(network.weight_bytes for network in (model, tower, drafter) if network)
    # Padding, and what a GPU's allocator wastes between the weights, are known only now.
    loaded_bytes = held_gpu_bytes() if on_gpu else all_weight_bytes
    if loaded_bytes > nbytes:
        reservation = reserve(loaded_bytes)

    if kernels.asynchronous or engine_config.check_cpu:  # before the caches take the memory
        announce(check_kernels(model, most_rows(config, settings.prefill_chunk, settings.max_batch)))

    pages = reservation.footprint.pages
    slots = reservation.footprint.state_slots
    engine = new_engine(model, tower, drafter, engine_config, reservation.footprint, peaks, emit)
    engine.warm_up()
    kernels.synchronize()  # a kernel's fault shows only once it has run
    return engine, ModelFacts(
        ctx=min(config.positions, pages * PAGE_SIZE),
        total_pages=pages,
        page_size=PAGE_SIZE,
        total_state_slots=slots,
        total_window_pages=reservation.footprint.window_pages,
        attn="hybrid_linear" if slots else "mha",
        moe=config.moe,
        architecture=config.architecture,
        weights=model.weight_format if fallback else weights_label(weights, model.weight_format, settings),
        parameters=weights.parameters,
        weight_bytes=all_weight_bytes,
        reserved_bytes=reservation.footprint.nbytes,
        least_bytes=reservation.least_bytes,
        budget_bytes=reservation.budget_bytes,
        device=kernels.device,
        instruction_set=kernels.instruction_set,
        threads=kernels.threads,
        peak_bytes_per_second=peaks.bytes_per_second,
        peak_operations_per_second=peaks.operations_per_second,
        version=build_version(),
        kv_cache=settings.kv_cache,
        speculate="draft" if engine_config.draft else settings.speculate,
        max_batch=settings.max_batch,
        prefill_chunk=settings.prefill_chunk,
        memory=memory,
    )
