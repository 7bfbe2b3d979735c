"""What things cost a running server: scrapes, a long prompt, a neighbour, speculation, memory."""

import inspect
import os
import random
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import httpx
import psutil
import torch
from probes import metric, repeating, spread, timings_of

from tokometer.client.local import local_server
from tokometer.client.stream import chunks, connect
from tokometer.engine.hardware import usable_cores
from tokometer.engine.runner import Runner
from tokometer.engine.sequence import Chunk, Sequence
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.config import CacheSizes, DecoderConfig
from tokometer.models.formats import open_weights
from tokometer.models.hub import locate
from tokometer.models.loader import Loader
from tokometer.settings import DEFAULT_MODEL
from tokometer_exporter.host import ProcessMeter
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.metrics import Sources
from tokometer_exporter.prometheus import LedgerCollector
from tokometer_kernels.interface import Quantization
from tokometer_kernels.select import select_kernels

EDIT = "Rename the variable `data` to `values` and print the whole function:\n\n```python\n{}```"
PROSE = (
    "Write a story about a lighthouse keeper.",
    "Explain how bread rises.",
    "Describe a walk through a city at night.",
)


class Target:
    def __init__(self, model: str, quantize: Quantization | None, http: httpx.Client, pid: int) -> None:
        self.model = model
        self.quantize = quantize
        self.http = http
        self.processes = [psutil.Process(pid), *psutil.Process(pid).children()]

    def body(self, prompt: int, output: int) -> dict[str, Any]:
        return {
            "prompt": random.choices(range(1000, 30000), k=prompt),
            "max_tokens": output,
            "ignore_eos": True,
            "top_p": 0.9,
        }

    def timings(self, path: str, body: dict[str, Any]) -> dict[str, float]:
        return timings_of(self.http, path, body)

    def decode_speed(self, prompt: int = 16, output: int = 64) -> float:
        return self.timings("/v1/completions", self.body(prompt, output))["predicted_per_second"]

    def metric(self, name: str) -> float:
        return metric(self.http, name)

    def scrape_seconds(self) -> float:
        started = time.perf_counter()
        self.http.get("/metrics", headers={"Accept": "application/openmetrics-text"}).raise_for_status()
        return time.perf_counter() - started


@contextmanager
def serving(model: str, **options: Any) -> Iterator[Target]:
    with local_server(model, options) as (url, pid), connect(url, None) as http:
        target = Target(model, options["quantize"], http, pid)
        target.decode_speed()
        yield target


def memory(target: Target) -> None:
    status = [Path(f"/proc/{process.pid}/status").read_text() for process in target.processes]
    peak = sum(int(text.partition("VmHWM:")[2].split()[0]) for text in status) * 1024
    resident = target.metric("process_resident_memory_bytes")
    print(
        f"weights {target.metric('model_weight_bytes') / 1e6:.0f} MB, "
        f"resident {resident / 1e6:.0f} MB, peaks {peak / 1e6:.0f} MB, "
        f"loaded in {target.metric('model_load_seconds'):.1f} s"
    )


def rendering(target: Target) -> None:
    """Here, without HTTP, from a ledger with exemplars in most buckets."""
    ledger = Ledger([target.model])
    for number in range(500):
        account, seconds = ledger.open(f"chatcmpl-{number:024}", target.model, 0), 10 ** random.uniform(-3, 2)
        account.admit(seconds)
        account.prefill(2 * seconds, 2 ** (number % 14))
        account.output(2 * seconds, 1)
        account.output(3 * seconds, 2 ** (number % 9))
        ledger.close(account, 3 * seconds, "stop")
    meters = {role: ProcessMeter(lambda: [os.getpid()]) for role in ("front", "engine")}
    collector = LedgerCollector(Sources(ledger, "1", meters))
    for accept in ("text/plain", "application/openmetrics-text"):
        seconds = statistics.median(timeit.repeat(partial(collector.render, accept), number=1, repeat=300))
        print(f"rendering /metrics as {accept}: median {seconds * 1e3:.2f} ms")


def scrapes(target: Target) -> None:
    idle = statistics.median(target.scrape_seconds() for _ in range(200))
    print(f"a scrape when idle, HTTP included: median {idle * 1e3:.2f} ms")
    with repeating(target.scrape_seconds, 0.02) as seconds:
        for _ in range(3):
            target.decode_speed(2000, 1)
    print(f"slowest of {len(seconds)} scrapes during 2,000-token prefills: {max(seconds) * 1e3:.1f} ms")
    # One scrape a second is lost in the noise, so twenty are timed.
    losses = []
    for _ in range(30):
        quiet, started = target.decode_speed(), time.perf_counter()
        with repeating(target.scrape_seconds, 0.05) as seconds:
            scraped = target.decode_speed()
        losses.append(100 * (1 - scraped / quiet) * (time.perf_counter() - started) / len(seconds))
    print(f"per cent of decode speed lost for each scrape a second: {spread(losses)}")


def large_bodies(target: Target) -> None:
    for name, body in {
        "text": {"prompt": "word " * 1_600_000},
        "token ids": {"prompt": [1] * 500_000},
    }.items():
        request = target.http.build_request("POST", "/v1/completions", json=body)
        with repeating(target.scrape_seconds, 0.02) as seconds:
            target.http.send(request)
        print(
            f"slowest scrape while {len(request.content) / 1e6:.0f} MB of {name} is refused: "
            f"{max(seconds) * 1e3:.0f} ms"
        )


def token_gap(target: Target) -> None:
    arrivals = []
    with ThreadPoolExecutor(1) as pool:
        long_prompt = None
        for _ in chunks(target.http, "/v1/completions", target.body(16, 4000)):
            arrivals.append(time.perf_counter())
            long_prompt = long_prompt or pool.submit(target.decode_speed, 6000, 1)
            if long_prompt.done():
                break
    print(f"longest token gap beside a 6,000-token prompt: {max(b - a for a, b in pairwise(arrivals)):.2f} s")


def neighbour(target: Target) -> None:
    ratios: dict[str, list[float]] = {"prompt_per_second": [], "predicted_per_second": []}
    for _ in range(7):
        alone = target.timings("/v1/completions", target.body(512, 64))
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                shared = target.timings("/v1/completions", target.body(512, 64))
            finally:
                busy.kill()
        for name, values in ratios.items():
            values.append(shared[name] / alone[name])
    print("speed kept beside a busy process: prefill {}, decode {}".format(*map(spread, ratios.values())))


def speculation(plain: Target, drafting: Target) -> None:
    edits = [
        EDIT.format(inspect.getsource(function))
        for function in (statistics.median, statistics.mean, statistics.median_low)
    ]
    for name, prompts in {"editing a function": edits * 3, "prose": PROSE * 8}.items():
        ratios = []
        for seed, prompt in enumerate(prompts):
            temperature = 0.7 if name == "prose" else 0
            body = {
                "messages": [{"role": "user", "content": prompt}],
                "max_tokens": 128,
                "temperature": temperature,
                "seed": seed,
            }
            order = random.sample([plain, drafting], 2)
            speeds = {
                each: each.timings("/v1/chat/completions", body)["predicted_per_second"] for each in order
            }
            ratios.append(speeds[drafting] / speeds[plain])
        print(f"speculation, {name}: x{spread(ratios)}")


def outside_kernels(target: Target) -> None:
    """The kernels' own time is that of the same steps, replayed here with no engine, sampler or HTTP."""
    checkpoint = read_checkpoint(locate(target.model))
    assert isinstance(checkpoint.config, DecoderConfig)
    torch.set_num_threads(1)
    decoder = Loader(
        checkpoint.config,
        open_weights(checkpoint.path, checkpoint.config),
        select_kernels(usable_cores()),
        target.quantize,
    ).decoder()
    runner = Runner(decoder, CacheSizes(pages=3, state_slots=1), max_rows=48, max_sequences=1)
    sequence = Sequence(0, [1000] * 48, pages=[0, 1, 2], saves={48: 0})
    runner.run([Chunk(sequence, 0, sequence.tokens, [], decoding=False)], [1])
    step = [Chunk(sequence, 47, [1000], [], decoding=True)]  # at the mean length of the served steps
    shares = []
    for _ in range(25):
        bare = timeit.timeit(lambda: runner.run(step, [1]), number=63) / 63
        shares.append(100 * (1 - bare * target.decode_speed()))
    print(f"per cent of a decode step outside the forward pass: {spread(shares)}")


CASES = (memory, outside_kernels, rendering, scrapes, large_bodies, token_gap, neighbour)


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice([*(case.__name__ for case in CASES), "speculation"]))
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--quantize", type=click.Choice(["int8", "int4"]))
def main(cases: tuple[str, ...], model: str, quantize: str | None) -> None:
    with serving(model, quantize=quantize, speculate="off") as target:
        for case in CASES:
            if not cases or case.__name__ in cases:
                case(target)
        if not cases or "speculation" in cases:
            with serving(model, quantize=quantize, speculate="ngram") as drafting:
                speculation(target, drafting)


if __name__ == "__main__":
    main()
