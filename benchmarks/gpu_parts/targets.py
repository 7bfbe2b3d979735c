"""Measures the targets of docs/gpu.md, on one model whose random weights transformers shares."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.cuda import checks
from tests.cuda.shapes import Shape
from tests.support.engines import Bench
from tokometer.engine.peaks import Peaks
from tokometer.engine.sequence import pages_for
from tokometer.models.families import decoder_config
from tokometer.models.loader import Loader
from tokometer.models.weights import TensorInfo, Weights
from tokometer_kernels.blocks import format_of
from tokometer_kernels.cuda.attention import attend_cached
from tokometer_kernels.interface import Attention, Batch

from .table import Row
from .timing import Rates, Timer, Workload

LLAMA_3_1 = {
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "bos_token_id": None,
    "eos_token_id": None,
}
DECODE_TARGET = 0.75  # the least share of the memory bandwidth
PREFILL_TARGET = 0.6  # the least share of the matrix-product rate
THROUGHPUT_TARGET = 3  # the least multiple of the tokens that transformers makes
ATTENTION_TARGET = 1.25  # the largest multiple of flash attention's time


class ModuleWeights(Weights):
    """A transformers model's own tensors, in the place of a checkpoint's."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._state = module.state_dict()
        tensors = {name: TensorInfo(tuple(each.shape), format_of(each)) for name, each in self._state.items()}
        super().__init__([], tensors, on_progress=lambda _: None)

    def _read(self, name: str, part: int | slice | None) -> torch.Tensor:
        return self._state[name] if part is None else self._state[name][part]


class ModelBenchmark:
    """Checks and times the engine beside transformers."""

    def __init__(self, kernels: Any, shape: Shape, work: Workload) -> None:
        self._kernels = kernels
        self._work = work
        config = transformers.AutoConfig.for_model(**shape.values, **LLAMA_3_1)
        self.timer = Timer(work, config.vocab_size)
        with torch.device(kernels.device):
            self._reference = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16
            ).eval()

    def load(self) -> Any:
        config = decoder_config(self._reference.config)
        return Loader(config, ModuleWeights(self._reference), self._kernels, quantize=None).decoder()

    def divergence(self, model: Any, graphs: bool) -> float:
        prompts = self.timer.prompts(3, self._work.prompt + 1)
        bench = self.timer.engine(model, graphs=graphs)
        return bench.divergence(self._reference, prompts, min(4, self._work.output))

    def throughputs(self, bench: Bench) -> tuple[float, float]:
        """Generated tokens a second, prefill included: ours, and that of transformers' generate."""
        work = self._work

        def theirs() -> None:
            tokens = torch.tensor(self.timer.prompts(work.streams, work.prompt), device=self._kernels.device)
            options = {"attention_mask": torch.ones_like(tokens), "do_sample": False, "pad_token_id": 0}
            result = self._reference.generate(tokens, max_new_tokens=work.output, **options)
            assert result.shape == (work.streams, work.prompt + work.output)

        ours = partial(self.timer.generate, bench, work.streams, work.prompt, work.output)
        tokens = work.streams * work.output
        return tokens / self.best_seconds(ours), tokens / self.best_seconds(theirs)

    def attention_seconds(self, attention: Attention) -> tuple[float, float]:
        """One layer's causal prefill: ours over shuffled pages, and PyTorch's flash attention."""
        kernels = self._kernels
        length = self._work.prefill
        calls = self._work.calls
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
        for _ in range(self._work.repeats):
            self._kernels.synchronize()
            started = time.perf_counter()
            for _ in range(calls):
                action()
            self._kernels.synchronize()
            seconds.append((time.perf_counter() - started) / calls)
        return min(seconds)


def decode_row(name: str, speeds: Rates, peaks: Peaks, target: float | None = None) -> Row:
    tokens, bytes_read = speeds
    share = bytes_read / peaks.bytes_per_second
    row = Row(f"decode, one stream, {name}", f"{tokens:,.1f} tok/s, {share:.1%} of the bandwidth")
    return row._replace(target=f"at least {target:.0%}", met=share >= target) if target else row


def timings(benchmark: ModelBenchmark, model: Any, work: Workload, peaks: Peaks) -> Iterator[Row]:
    timer = benchmark.timer
    bench = timer.engine(model)
    yield decode_row("bf16", timer.median(timer.decode, bench), peaks, DECODE_TARGET)

    tokens, operations = timer.median(timer.prefill, bench)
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
    speeds = timer.median(timer.decode, timer.engine(model, graphs=False))
    yield decode_row("bf16, no graphs", speeds, peaks)
