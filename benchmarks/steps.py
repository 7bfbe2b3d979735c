"""Where the CPU's time goes within the steps of a real model."""

import random
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import click
import torch

from tokometer.engine.hardware import usable_cores
from tokometer.engine.runner import Runner
from tokometer.engine.sequence import Chunk, Sequence, pages_for
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.config import CacheSizes, DecoderConfig
from tokometer.models.formats import open_weights
from tokometer.models.hub import locate
from tokometer.models.loader import Loader
from tokometer.settings import DEFAULT_MODEL
from tokometer_kernels.cpu import CpuKernels
from tokometer_kernels.interface import Quantization

CHUNK = 512
PROMPT = 4096
DEPTH = 2048
SHALLOW = 64
STREAMS = 8
REPEATS = 9
OPERATIONS = ("embed", "linear", "attend", "recur", "mix", "add_normed")

model_argument = click.argument("model", default=DEFAULT_MODEL)
quantize_option = click.option("--quantize", type=click.Choice(["int8", "int4"]))


class Steps:
    """Runs steps of random tokens, each sequence in pages of its own."""

    def __init__(self, model: str, quantize: Quantization | None, kernels: CpuKernels) -> None:
        torch.set_num_threads(1)
        path = locate(model)
        config = read_checkpoint(path).config
        if not isinstance(config, DecoderConfig):
            raise click.ClickException("this model runs on transformers' own forward pass")
        decoder = Loader(config, open_weights(path, config), kernels, quantize).decoder()
        self._runner = Runner(
            decoder, CacheSizes(pages_for(PROMPT), STREAMS), max_rows=CHUNK, max_sequences=STREAMS
        )
        self._vocabulary = range(config.vocabulary)

    def run(self, streams: int, start: int, tokens: int) -> None:
        end = start + tokens
        chunks = []
        for stream in range(streams):
            pages = list(range(stream * pages_for(end), (stream + 1) * pages_for(end)))
            sequence = Sequence(stream, [0], pages=pages, saves={end: stream})
            if start:
                sequence.slot = stream
            chunks.append(
                Chunk(sequence, start, random.choices(self._vocabulary, k=tokens), [], decoding=False)
            )
        self._runner.run(chunks, [1] * streams)

    def prefill(self, tokens: int) -> None:
        for start in range(0, tokens, CHUNK):
            self.run(1, start, CHUNK)


class TimedKernels(CpuKernels):
    """Runs each operation as it is called, and adds up their seconds."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.seconds = Counter[str]()
        for name in OPERATIONS:
            setattr(self, name, partial(self._timed, name, getattr(self, name)))

    def _timed(self, name: str, operation: Callable[..., None], *arguments: Any, **options: Any) -> None:
        started = time.perf_counter()
        operation(*arguments, **options)
        self.seconds[name] += time.perf_counter() - started

    def capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        return forward


def share_seconds(kernels: CpuKernels, step: Callable[[], None]) -> torch.Tensor:
    """[loops, threads]. A share takes microseconds, and noise only adds, so its best time counts."""
    repeats = []
    for _ in range(REPEATS):
        random.seed(0)  # the same tokens each time
        repeats.append(kernels.census(step).seconds)
    return torch.tensor(repeats).amin(dim=0)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@model_argument
@quantize_option
def operations(model: str, quantize: Quantization | None) -> None:
    """Each operation's share of a prefill of 4,096 tokens."""
    kernels = TimedKernels(usable_cores())
    steps = Steps(model, quantize, kernels)
    steps.prefill(CHUNK)  # a warm-up
    kernels.seconds.clear()
    steps.prefill(PROMPT)
    total = kernels.seconds.total()
    for name, seconds in kernels.seconds.most_common():
        click.echo(f"{name:10} {seconds:7.2f} s {seconds / total:6.1%}")


@main.command()
@model_argument
@quantize_option
@click.option("--threads", type=click.IntRange(min=1), multiple=True, default=(16, 64))
def balance(model: str, quantize: Quantization | None, threads: tuple[int, ...]) -> None:
    """Each thread's share of a step, on any number of cores: the shares run one after another.

    The balance is the mean share over the sum of each loop's longest share. At 100% no thread would wait.
    It leaves out that threads help each other, the cost of waking them, and the limit of the memory.
    """
    click.echo("| threads | step | least share | largest share | balance |\n| --- | --- | --- | --- | --- |")
    for count in threads:
        kernels = CpuKernels(count)
        steps = Steps(model, quantize, kernels)
        steps.prefill(DEPTH + CHUNK)
        cases = {
            "decode": partial(steps.run, 1, SHALLOW, 1),
            "decode at depth": partial(steps.run, 1, DEPTH, 1),
            f"{STREAMS} streams": partial(steps.run, STREAMS, SHALLOW, 1),
            "prefill": partial(steps.run, 1, 0, CHUNK),
        }
        for name, step in cases.items():
            seconds = share_seconds(kernels, step)
            shares = seconds.sum(dim=0)
            mean = shares.mean()
            least = shares.min() / mean
            largest = shares.max() / mean
            longest_path = seconds.amax(dim=1).sum()
            click.echo(f"| {count} | {name} | {least:.2f} | {largest:.2f} | {mean / longest_path:.0%} |")


if __name__ == "__main__":
    main()
