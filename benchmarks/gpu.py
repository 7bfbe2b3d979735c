"""Checks the CUDA back end, then times random weights in Llama-3.1-8B's shape, and prints one table.

It runs from a bare checkout with torch, triton and transformers, on a GPU with 48 GB free, and exits with 1
if a check fails. --rehearse needs no GPU: it runs a small part in Triton's interpreter, to show that it runs.
"""

import argparse
import gc
import os
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any, NamedTuple

# The checkout's root stays off the path, where transformers would take kernels/ for a package that it knows.
ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("server", "exporter", "kernels")]
sys.modules["tests"] = module_from_spec(ModuleSpec("tests", None, is_package=True))
sys.modules["tests"].__path__ = [str(ROOT / "tests")]
os.environ["TRITON_INTERPRET"] = "1" if "--rehearse" in sys.argv else "0"  # read when Triton is imported

# ruff: noqa: E402
import torch
import transformers
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.cuda import checks, models
from tests.support.engines import Bench, order
from tokometer.engine.peaks import Peaks, measure_peaks
from tokometer.engine.sequence import pages_for
from tokometer.models.families import decoder_config
from tokometer.models.loader import Loader
from tokometer.models.weights import TensorInfo, Weights
from tokometer_kernels.blocks import format_of
from tokometer_kernels.cuda.attention import attend_cached
from tokometer_kernels.interface import Attention, Batch
from tokometer_kernels.select import select_kernels

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
}
TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
LARGEST_8B_DIVERGENCE = 0.05  # both sides round to bf16, through 32 layers
DECODE_TARGET = 0.75  # the least share of the memory bandwidth
PREFILL_TARGET = 0.6  # the least share of the matrix-product rate
THROUGHPUT_TARGET = 3  # the least multiple of the tokens that transformers makes
ATTENTION_TARGET = 1.25  # the largest multiple of flash attention's time
SPARE_BYTES = 16 << 30  # for measuring the peaks
REHEARSED_CHECKS = 3  # of each row
VERDICTS = {True: "yes", False: "NO", None: ""}


@dataclass(frozen=True)
class Workload:
    shape: Mapping[str, Any]
    prefill: int = 4096
    streams: int = 64
    prompt: int = 128
    output: int = 256
    repeats: int = 3
    calls: int = 20  # of attention, timed together


class Row(NamedTuple):
    name: str
    measured: str
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        return f"| {self.name} | {self.measured} | {self.target} | {VERDICTS[self.met]} |"


class Table:
    """Shows each row on stderr as it is measured, so that a run that is killed still gives figures."""

    def __init__(self) -> None:
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        self.rows.append(row)
        print(row, file=sys.stderr, flush=True)

    def extend(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.add(row)

    def __str__(self) -> str:
        return "\n".join(["| | measured | target | met |", "| --- | --- | --- | --- |", *map(str, self.rows)])


class ModuleWeights(Weights):
    """A transformers model's own tensors, in the place of a checkpoint's."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._state = module.state_dict()
        tensors = {name: TensorInfo(tuple(each.shape), format_of(each)) for name, each in self._state.items()}
        super().__init__([], tensors, on_progress=lambda _: None)

    def _read(self, name: str, part: int | slice | None) -> torch.Tensor:
        return self._state[name] if part is None else self._state[name][part]


def check_row(name: str, cases: Mapping[str, Callable[[], float]], limit: float) -> Row:
    """A check that raises does not stop the others: one run should show all that is wrong."""
    errors = {}
    for case, run in cases.items():
        torch.manual_seed(0)
        try:
            errors[case] = run()
        except Exception:
            traceback.print_exc()
            errors[case] = float("inf")
        print(f"{name}: {case}: {errors[case]:.2g}", file=sys.stderr, flush=True)
    passed = sum(error < limit for error in errors.values())
    measured = f"{passed} of {len(errors)} pass, the worst at {max(errors.values()):.2g}"
    return Row(name, measured, f"all under {limit:.2g}", passed == len(errors))


def kernels_row(name: str, kernels: Any, all_checks: Mapping[str, Any], rehearse: bool) -> Row:
    chosen = list(all_checks)[:REHEARSED_CHECKS] if rehearse else all_checks
    cases = {case: partial(all_checks[case], kernels) for case in chosen}
    return check_row(f"{name}, relative error", cases, checks.tolerance(kernels))


def blocks_row(kernels: Any, rehearse: bool) -> Row:
    name = "GGUF's types against the gguf package"
    if not find_spec("gguf"):
        return Row(name, "skipped: the gguf package is not installed")
    return kernels_row(name, kernels, checks.BLOCK_CHECKS | checks.FULL_SIZE_BLOCK_CHECKS, rehearse)


def small_checks(kernels: Any, rehearse: bool) -> Iterator[Row]:
    all_checks = checks.CHECKS | checks.FULL_SIZE_CHECKS
    yield kernels_row("kernels against the reference", kernels, all_checks, rehearse)
    yield blocks_row(kernels, rehearse)
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            f"{name}, graphs {graphs}": partial(
                models.divergence, kernels.gpu, name, Path(folder, name), graphs
            )
            for name in (["dense"] if rehearse else models.MODELS)
            for graphs in ((True,) if rehearse else (True, False))
        }
        yield check_row("tiny models against transformers, KL", cases, models.LARGEST_DIVERGENCE)


class ModelBenchmark:
    """Checks and times the engine beside transformers, on one model whose random weights they share."""

    def __init__(self, kernels: Any, workload: Workload) -> None:
        self._kernels = kernels
        self._workload = workload
        self._random = random.Random(0)
        config = transformers.LlamaConfig(**workload.shape, bos_token_id=None, eos_token_id=None)
        with torch.device(kernels.device):
            self._reference = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16
            ).eval()

    def load(self, quantize: Any = None) -> Any:
        config = decoder_config(self._reference.config)
        weights = ModuleWeights(self._reference)
        return Loader(config, weights, self._kernels, quantize).decoder()

    def engine(self, model: Any, graphs: bool = True) -> Bench:
        work = self._workload
        pages = work.streams * pages_for(work.prompt + work.output) + pages_for(work.prefill + 1)
        gc.collect()  # the last engine's caches
        return Bench(model, pages, max_batch=work.streams, prefill_chunk=work.prefill, graphs=graphs)

    def prompts(self, count: int, length: int) -> list[list[int]]:
        """Always new ones, which the prefix cache cannot help with."""
        return [
            self._random.choices(range(self._workload.shape["vocab_size"]), k=length) for _ in range(count)
        ]

    def divergence(self, model: Any, graphs: bool) -> float:
        prompts = self.prompts(3, self._workload.prompt + 1)
        return self.engine(model, graphs).divergence(self._reference, prompts, min(4, self._workload.output))

    def generate(self, bench: Bench, streams: int, prompt: int, output: int) -> None:
        bench.run(*(order(number, each, output) for number, each in enumerate(self.prompts(streams, prompt))))

    def decode(self, bench: Bench) -> tuple[float, float]:
        """Tokens and bytes a second, from the first token to the last, with all of the host's time."""
        self.generate(bench, 1, self._workload.prompt, self._workload.output)
        first, *others = (report for report in bench.reports if report.step)
        seconds = others[-1].at - first.at
        return len(others) / seconds, sum(report.step.bytes_read for report in others) / seconds

    def prefill(self, bench: Bench) -> tuple[float, float]:
        """Tokens and operations a second."""
        self.generate(bench, 1, self._workload.prefill, 1)
        steps = [report.step for report in bench.reports if report.step]
        seconds = sum(step.seconds for step in steps)
        return self._workload.prefill / seconds, sum(step.operations for step in steps) / seconds

    def median(self, measure: Callable[[Bench], tuple[float, float]], bench: Bench) -> tuple[float, float]:
        measure(bench)  # a warm-up
        return statistics.median_low(measure(bench) for _ in range(self._workload.repeats))

    def throughputs(self, bench: Bench) -> tuple[float, float]:
        """Generated tokens a second, prefill included: ours, and that of transformers' generate."""
        work = self._workload

        def theirs() -> None:
            tokens = torch.tensor(self.prompts(work.streams, work.prompt), device=self._kernels.device)
            options = {"attention_mask": torch.ones_like(tokens), "do_sample": False, "pad_token_id": 0}
            result = self._reference.generate(tokens, max_new_tokens=work.output, **options)
            assert result.shape == (work.streams, work.prompt + work.output)

        ours = partial(self.generate, bench, work.streams, work.prompt, work.output)
        tokens = work.streams * work.output
        return tokens / self.best_seconds(ours), tokens / self.best_seconds(theirs)

    def attention_seconds(self, attention: Attention) -> tuple[float, float]:
        """One layer's causal prefill: ours over shuffled pages, and PyTorch's flash attention."""
        kernels = self._kernels
        length = self._workload.prefill
        calls = self._workload.calls
        normal = partial(torch.randn, dtype=kernels.dtype, device=kernels.device)
        queries = normal(1, length, attention.heads, attention.head_dim)
        keys, values = normal(2, 1, length, attention.kv_heads, attention.head_dim).transpose(2, 3)
        cache = kernels.new_cache(attention, pages_for(length)).normal_()
        out = torch.empty_like(queries[0]).flatten(1)
        unused = checks.int32([])
        batch = Batch(
            tokens=unused,
            starts=checks.int32([0, length]),
            lengths=checks.int32([length]),
            page_table=torch.randperm(len(cache)).int()[None],
            sample_rows=unused,
            load_slots=unused,
            save_slots=unused,
        )
        ours = partial(
            attend_cached,
            kernels.gpu,
            queries=queries[0].flatten(1),
            gates=None,
            attention=attention,
            cache=cache,
            batch=checks.moved(kernels, batch),
            out=out,
        )
        flash = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            flash_seconds = self.best_seconds(partial(flash, queries.transpose(1, 2), keys, values), calls)
        return self.best_seconds(ours, calls), flash_seconds

    def best_seconds(self, action: Callable[[], object], calls: int = 1) -> float:
        seconds = []
        for _ in range(self._workload.repeats):
            self._kernels.synchronize()
            started = time.perf_counter()
            for _ in range(calls):
                action()
            self._kernels.synchronize()
            seconds.append((time.perf_counter() - started) / calls)
        return min(seconds)


def decode_row(name: str, speeds: tuple[float, float], peaks: Peaks, target: float | None = None) -> Row:
    tokens, bytes_read = speeds
    share = bytes_read / peaks.bytes_per_second
    row = Row(f"decode, one stream, {name}", f"{tokens:,.1f} tok/s, {share:.1%} of the bandwidth")
    return row._replace(target=f"at least {target:.0%}", met=share >= target) if target else row


def timings(benchmark: ModelBenchmark, model: Any, work: Workload, peaks: Peaks) -> Iterator[Row]:
    bench = benchmark.engine(model)
    yield decode_row("bf16", benchmark.median(benchmark.decode, bench), peaks, DECODE_TARGET)

    tokens, operations = benchmark.median(benchmark.prefill, bench)
    share = operations / peaks.operations_per_second
    yield Row(
        name=f"prefill, {work.prefill:,} tokens",
        measured=f"{tokens:,.0f} tok/s, {share:.1%} of the product rate",
        target=f"at least {PREFILL_TARGET:.0%}",
        met=share >= PREFILL_TARGET,
    )

    ours, theirs = benchmark.throughputs(bench)
    yield Row(
        name=f"{work.streams} streams, {work.prompt} in, {work.output} out",
        measured=f"{ours:,.0f} tok/s, {ours / theirs:.2f}x generate's {theirs:,.0f}",
        target=f"at least {THROUGHPUT_TARGET}x",
        met=ours >= THROUGHPUT_TARGET * theirs,
    )

    ours, theirs = benchmark.attention_seconds(model.blocks[0].mixer)
    yield Row(
        name=f"prefill attention, {work.prefill:,} tokens",
        measured=f"{1e3 * ours:.3f} ms, {ours / theirs:.2f}x flash attention's {1e3 * theirs:.3f}",
        target=f"at most {ATTENTION_TARGET}x",
        met=ours <= ATTENTION_TARGET * theirs,
    )

    del bench
    speeds = benchmark.median(benchmark.decode, benchmark.engine(model, graphs=False))
    yield decode_row("bf16, no graphs", speeds, peaks)


def run(kernels: Any, rehearse: bool, timings_only: bool, table: Table) -> bool:
    """Adds each row as it is measured. Says whether the checks passed."""
    work = Workload(LLAMA_8B)
    if rehearse:
        work = replace(work, shape=TINY, prefill=36, streams=2, prompt=1, output=2, repeats=1, calls=1)
    if not timings_only:
        table.extend(small_checks(kernels, rehearse))
    peaks = measure_peaks(kernels, torch.bfloat16, None, SPARE_BYTES)
    benchmark = ModelBenchmark(kernels, work)
    model = benchmark.load()
    cases = {f"graphs {graphs}": partial(benchmark.divergence, model, graphs) for graphs in (True, False)}
    table.add(check_row("the timed model against transformers, KL", cases, LARGEST_8B_DIVERGENCE))
    passed = all(row.met is not False for row in table.rows)  # a skipped row has no verdict

    table.add(Row("memory bandwidth", f"{peaks.bytes_per_second / 1e9:,.0f} GB/s"))
    table.add(Row("matrix-product rate", f"{peaks.operations_per_second / 1e12:,.0f} TFLOP/s"))
    table.extend(timings(benchmark, model, work, peaks))
    del model, cases
    for quantize in ("int8", "int4"):
        speeds = benchmark.median(benchmark.decode, benchmark.engine(benchmark.load(quantize)))
        table.add(decode_row(quantize, speeds, peaks))
    return passed


def back_end(rehearse: bool) -> AbstractContextManager[Any]:
    if rehearse:
        from tests.cuda.interpreter import interpreting  # puts off Triton's interpreter

        return interpreting()
    try:
        return nullcontext(select_kernels(1, device="cuda"))
    except ValueError as error:
        sys.exit(f"{error}. To try this script without a GPU, add --rehearse.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rehearse", action="store_true", help="run a small part in Triton's interpreter")
    parser.add_argument("--timings-only", action="store_true", help="check only the model that is timed")
    arguments = parser.parse_args()
    rehearse = arguments.rehearse
    started = time.monotonic()
    table = Table()
    transformers.logging.disable_progress_bar()
    with back_end(rehearse) as kernels:
        where = "A rehearsal, whose timings mean nothing" if rehearse else torch.cuda.get_device_name()
        try:
            passed = run(kernels, rehearse, arguments.timings_only, table)
        finally:  # what was measured before a crash is still worth having
            versions = ", ".join(
                f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers)
            )
            print(f"{where}; {versions}; {time.monotonic() - started:.0f} s\n")
            print(table)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
