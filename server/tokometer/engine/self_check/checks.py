"""The checks that a start runs. Each raises Mismatch, or whatever a kernel or its compiler raises."""

import time
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from tokometer_kernels.interface import GREEDY

from ...models.config import CacheSizes
from ...models.decoder import Decoder
from ...models.encoder import Encoder
from ...models.fallback import FallbackModel
from ..device_runner import DeviceRunner
from ..messages import Checked
from ..runner import Runner
from .probe import LARGEST_ERROR, Mismatch, Probe, relative_error
from .tracer import Comparison, Tracer


def comparisons_for(model: Decoder | Encoder | FallbackModel) -> dict[str, Comparison]:
    """A warm-up asks for every operation that a step can, so one on the tracer finds them all."""
    tracer = Tracer(model.kernels)
    if isinstance(model, FallbackModel):  # PyTorch computes all the rest
        tracer.sample(torch.empty(1, model.config.vocabulary), [GREEDY])
    else:
        traced = replace(model, kernels=tracer, experts_read=None)
        sizes = CacheSizes(pages=1, state_slots=1, window_pages=1)
        DeviceRunner(traced, sizes, max_rows=1, max_sequences=1, graphs=False).warm_up()
    return tracer.comparisons


def check_kernels(model: Decoder | Encoder | FallbackModel, max_rows: int) -> Checked:
    """Compares each form of operation that the model has with the reference, in steps of up to `max_rows`."""
    started = time.monotonic()
    probe = Probe(model.kernels, max_rows)
    errors = []
    for name, compare in comparisons_for(model).items():
        try:
            error = compare(probe)
        except Exception as failure:
            failure.add_note(f"in {name}")
            raise
        if not error <= LARGEST_ERROR:
            raise Mismatch(f"{name} differs from the reference, with a relative error of {error:.2g}")
        errors.append(error)
    torch.cuda.empty_cache()  # so that the caches get what the comparisons have used
    return Checked(operations=len(errors), worst_error=max(errors), seconds=time.monotonic() - started)


def has_finite_row(logits: Tensor) -> bool:
    return bool(logits.isfinite().all(dim=1).any())


def check_logits(runner: Runner) -> None:
    """Sound kernels do not keep a whole model from overflowing its 16-bit type."""
    prompt = runner.trial_prompt(runner.max_rows)
    if not has_finite_row(runner.run([prompt], [prompt.rows])):
        raise Mismatch("the model's logits are not finite")


def check_graphs(runners: list[Runner]) -> None:
    """Compares each graph with its own kernels when they are launched one by one."""
    for rows, replayed, launched in chain.from_iterable(runner.try_graphs() for runner in runners):
        if not has_finite_row(replayed):
            raise Mismatch(f"the graph of {rows} rows gives no finite logits")
        error = relative_error(replayed, launched)
        if not error <= LARGEST_ERROR:
            raise Mismatch(
                f"the graph of {rows} rows differs from its kernels, with a relative error of {error:.2g}"
            )
