"""Decode's share of the memory bandwidth, and the KV memory of a long context, for gpt-oss and Gemma 4."""

import ctypes
import mmap
import random
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click
import torch
from probes import spread
from random_families import SHAPES, Shape, narrowed, save_random
from torch import Tensor

from tokometer.engine.device import free_memory
from tokometer.engine.hardware import usable_cores
from tokometer.engine.messages import Report, Submit
from tokometer.engine.peaks import measure_peaks
from tokometer.engine.startup import EngineConfig, build_engine, with_cache_format
from tokometer.models.config import DecoderConfig
from tokometer.models.families import decoder_config
from tokometer.models.formats import open_weights
from tokometer.sampling import SamplingParams
from tokometer.settings import OFF, EngineSettings
from tokometer_kernels.cpu import CpuKernels
from tokometer_kernels.interface import PAGE_SIZE, Attention, Quantization

DECODE_PROMPT = 64
DECODED = 16  # tokens in each round
DECODE_CONTEXT = 2048
MB = 1e6


def resident_bytes(mapped: Tensor) -> int:
    """How much of a tensor that starts at a page of the system's takes up memory."""
    flags = (ctypes.c_ubyte * -(-mapped.nbytes // mmap.PAGESIZE))()
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mincore(ctypes.c_void_p(mapped.data_ptr()), ctypes.c_size_t(mapped.nbytes), flags):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return mmap.PAGESIZE * sum(flag & 1 for flag in flags)


class WatchedKernels(CpuKernels):
    """Remembers the KV caches that it makes."""

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        super().__init__(threads, instruction_set)
        self.caches: list[Tensor] = []

    def new_cache(self, attention: Attention, pages: int) -> Tensor:
        self.caches.append(super().new_cache(attention, pages))
        return self.caches[-1]


class Served:
    """An engine in this process, which is sized and started as a server's is."""

    def __init__(
        self, folder: Path, config: DecoderConfig, context: int, quantize: Quantization | None
    ) -> None:
        settings = EngineSettings(
            device="cpu", context=context, quantize=quantize, quantize_cache=OFF, speculate="off"
        )
        self.kernels = WatchedKernels(usable_cores())
        self.config = with_cache_format(config, settings, self.kernels)
        self._reports: list[Report] = []
        self._engine, _ = build_engine(
            EngineConfig(folder, config, None, settings),
            open_weights(folder, config),
            self.kernels,
            self._reports.append,
            nullcontext,
        )

    def generate(self, prompt_tokens: int, new_tokens: int) -> list[Report]:
        """The reports of its steps."""
        prompt = random.choices(range(self.config.vocabulary), k=prompt_tokens)
        self._reports.clear()
        self._engine.submit(Submit(0, prompt, new_tokens, SamplingParams(temperature=0), frozenset()))
        while self._engine.busy:
            self._engine.step()
        if errors := [each.error for report in self._reports for each in report.progress if each.error]:
            raise click.ClickException(f"the engine failed: {errors[0]}")
        return [report for report in self._reports if report.step]


@contextmanager
def saved(shape: Shape) -> Iterator[tuple[Path, DecoderConfig]]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder), decoder_config(save_random(shape, Path(folder)))


def decode_row(served: Served, rounds: int) -> str:
    """Each round's decode is compared with the bandwidth just before it."""
    served.generate(DECODE_PROMPT, DECODED)  # a warm-up
    shares, speeds, limits = [], [], []
    for _ in range(rounds):
        limit = measure_peaks(served.kernels, torch.bfloat16, None, free_memory("cpu")).bytes_per_second
        reports = served.generate(DECODE_PROMPT, DECODED)
        steps = [report.step for report in reports if report.step and report.step.decode_tokens]
        seconds = statistics.mean(step.seconds for step in steps)
        step_bytes = statistics.mean(step.bytes_read for step in steps)
        shares.append(step_bytes / seconds / limit)
        speeds.append(1 / seconds)
        limits.append(limit)
    speed = statistics.median(speeds)
    bandwidth = statistics.median(limits)
    return f"{step_bytes / MB:,.0f} MB | {speed:.1f} | {bandwidth / 1e9:.1f} GB/s | {spread(shares)}"


def memory_row(served: Served, tokens: int) -> str:
    """What is needed is the context in each full layer, and the window in each other."""
    config = served.config
    full = config.kv_bytes_per_token
    windowed = config.window_bytes_per_token
    reports = served.generate(tokens - DECODED, DECODED)
    needed = tokens * full + min(tokens, config.window) * windowed
    measured = (
        max(
            PAGE_SIZE * (report.used_pages * full + report.used_window_pages * windowed) for report in reports
        ),
        sum(resident_bytes(cache) for cache in served.kernels.caches),
        tokens * (full + windowed),
    )
    return " | ".join(
        [f"{needed / MB:.1f} MB", *(f"{each / MB:.1f} MB, {each / needed:.2f}" for each in measured)]
    )


@click.group(help=__doc__, chain=True)
def main() -> None:
    pass


models_option = click.option(
    "--model", "models", type=click.Choice(list(SHAPES)), multiple=True, default=list(SHAPES)
)


@main.command()
@models_option
@click.option("--rounds", type=click.IntRange(min=2), default=7)
def decode(models: tuple[str, ...], rounds: int) -> None:
    """One stream, with the weights as published and with --quantize int8."""
    click.echo("| model | weights | read in a step | tok/s | bandwidth | share of it |")
    click.echo("| --- | --- | --- | --- | --- | --- |")
    formats: tuple[Quantization | None, ...] = (None, "int8")
    for name in models:
        with saved(SHAPES[name]()) as (folder, config):
            for quantize in formats:
                row = decode_row(Served(folder, config, DECODE_CONTEXT, quantize), rounds)
                click.echo(f"| {name} | {quantize or 'as published'} | {row} |")


@main.command()
@models_option
@click.option("--tokens", type=click.IntRange(min=2 * DECODED), default=16_000)
def memory(models: tuple[str, ...], tokens: int) -> None:
    """One sequence's KV memory, also as a multiple of what the windows need. The model is narrowed."""
    click.echo("| model | needed | pages held between steps | resident | if no page were freed |")
    click.echo("| --- | --- | --- | --- | --- |")
    for name in models:
        with saved(narrowed(SHAPES[name]())) as (folder, config):
            click.echo(f"| {name} | {memory_row(Served(folder, config, tokens + 1, None), tokens)} |")


if __name__ == "__main__":
    main()
