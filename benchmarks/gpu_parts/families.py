"""Times the other formats and families, each on random weights in a real model's shape."""

import gc
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tests.cuda.models import always_drafting
from tests.cuda.random_networks import MIXED, RandomCheckpoint, Storage
from tests.cuda.shapes import FULL, SHAPES, Shape, only, sizes
from tokometer.engine.loop import UNMEASURED
from tokometer.engine.messages import Report, Submit
from tokometer.engine.peaks import Peaks
from tokometer.engine.pooling_engine import PoolingEngine
from tokometer.engine.sequence import pages_for

from .back_end import back_end
from .table import Row, Table
from .timing import Rates, Timer, Workload

LLAMA_8B = SHAPES["Llama-3.1-8B"]
TINY = Shape(sizes("llama", 1, 32, 32, 2, 1, 64), few_layers={})
TINY_HYBRID = Shape(sizes("qwen3_5_text", 1, 32, 32, 1, 1, 64, head_dim=16) | only(FULL), few_layers={})
TINY_ENCODER = Shape(sizes("bert", 1, 32, 32, 1, 1, 64), few_layers={}, task="embed")
BRIEF_OUTPUT = 4
SKIPPED = "skipped: out of time"


def generation(checkpoint: RandomCheckpoint, model: Any, work: Workload, peaks: Peaks) -> str:
    timer = Timer(replace(work, streams=1), checkpoint.config.vocabulary)
    bench = timer.engine(model)
    decoded, bytes_read = timer.median(timer.decode, bench)
    prefilled, operations = timer.median(timer.prefill, bench)
    return (
        f"decode {decoded:,.1f} tok/s, {bytes_read / peaks.bytes_per_second:.1%} of the bandwidth; "
        f"prefill {prefilled:,.0f} tok/s, {operations / peaks.operations_per_second:.1%} of the product rate"
    )


def drafting(checkpoint: RandomCheckpoint, model: Any, work: Workload, peaks: Peaks) -> str:
    """A random head is hardly ever right, so this is what drafting costs where it does not help."""
    timer = Timer(replace(work, streams=1), checkpoint.config.vocabulary)
    plain, _ = timer.median(timer.decode, timer.engine(model, peaks=peaks))
    bench = timer.engine(model, peaks=peaks, drafter=checkpoint.load_mtp(model, Storage()))
    drafted, _ = timer.median(timer.decode, bench)
    return f"decode {drafted:,.1f} tok/s, {drafted / plain:.2f}x that with no head"


def embedding(checkpoint: RandomCheckpoint, model: Any, work: Workload, peaks: Peaks) -> str:
    timer = Timer(work, checkpoint.config.vocabulary)
    reports: list[Report] = []
    pages = work.streams * pages_for(work.prompt + 1)
    engine = PoolingEngine(model, pages, reports.append, work.streams, work.prefill, peaks=peaks)

    def embed(engine: PoolingEngine) -> Rates:
        reports.clear()
        inputs = timer.prompts(work.streams, work.prompt)
        started = time.perf_counter()
        for number, tokens in enumerate(inputs):
            engine.submit(Submit(number, tokens, 0))
        while engine.busy:
            engine.step()
        seconds = time.perf_counter() - started
        if errors := [each.error for report in reports for each in report.progress if each.error]:
            raise RuntimeError(errors[0])
        operations = sum(report.step.operations for report in reports if report.step)
        return work.streams * work.prompt / seconds, operations / seconds

    tokens, operations = timer.median(embed, engine)
    return f"{tokens:,.0f} tok/s, {operations / peaks.operations_per_second:.1%} of the product rate"


class Case(NamedTuple):
    shape: Shape
    storage: Storage = Storage()
    measure: Callable[[RandomCheckpoint, Any, Workload, Peaks], str] = generation

    def timed(self, kernels: Any, work: Workload, peaks: Peaks) -> str:
        checkpoint = RandomCheckpoint(self.shape)
        return self.measure(checkpoint, checkpoint.load(kernels, self.storage), work, peaks)

    def run_briefly(self, kernels: Any, work: Workload) -> None:
        """A few layers launch the same forms as all, so this leaves those in Triton's cache."""
        brief = replace(work, output=min(work.output, BRIEF_OUTPUT), repeats=1, warm_ups=0)
        with always_drafting():
            self._replace(shape=self.shape.cut()).timed(kernels, brief, UNMEASURED)


# Where time runs out, the last are left out.
CASES = {
    "Llama-3.1-8B, int8": Case(LLAMA_8B, Storage(quantize="int8")),
    "Llama-3.1-8B, int4": Case(LLAMA_8B, Storage(quantize="int4")),
    "Llama-3.1-8B, Q4_K_M": Case(LLAMA_8B, Storage(gguf=MIXED)),
    "gpt-oss-20b, MXFP4 experts": Case(SHAPES["gpt-oss-20b"]),
    "Gemma 4 E4B": Case(SHAPES["gemma-4-E4B"]),
    "Qwen3.5-9B, a hybrid": Case(SHAPES["Qwen3.5-9B"]),
    "Llama-3.1-8B, Q8_0": Case(LLAMA_8B, Storage(gguf="q8_0")),
    "bge-reranker-v2-m3, an encoder": Case(SHAPES["bge-reranker-v2-m3"], measure=embedding),
    "Qwen3.5-9B with a random MTP head": Case(SHAPES["Qwen3.5-9B"], measure=drafting),
    "Ministral 3 8B": Case(SHAPES["Ministral-3-8B"]),
    "Phi-4-mini": Case(SHAPES["Phi-4-mini"]),
}
REHEARSED_CASES = {
    "a tiny model, Q8_0": Case(TINY, Storage(gguf="q8_0")),
    "a tiny encoder": Case(TINY_ENCODER, measure=embedding),
    "a tiny model with a random MTP head": Case(TINY_HYBRID, measure=drafting),
}


def time_cases(
    cases: Mapping[str, Case], work: Workload, rehearse: bool, peaks: Peaks, deadline: float, table: Table
) -> bool:
    """Says whether all that there was time for ran to their end."""
    passed = True
    for name, case in cases.items():
        if time.monotonic() > deadline:
            table.add(Row(name, SKIPPED))
            continue
        gc.collect()  # the last model
        try:
            torch.cuda.empty_cache()
            with back_end(rehearse) as kernels:
                table.add(Row(name, case.timed(kernels, work, peaks)))
        except Exception as error:
            traceback.print_exc()
            table.add(Row(name, f"failed: {type(error).__name__}", met=False))
            passed = False
    return passed
