"""Races Tokometer against llama.cpp and ik_llama.cpp on one GGUF file, and prints a table of ratios.

Each peer is its own llama-batched-bench, which has no HTTP and no sampling to pay for, in the better of two
modes. Tokometer is a server, timed by a client on the same cores. They take turns, so run nothing else.

Build the peers from source for this processor (GGML_NATIVE). Their programs do not say how they were built,
and a packaged one can be several times slower.
"""

import random
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import httpx

from tokometer.client.local import local_server
from tokometer.client.stream import chunks, connect, first_model
from tokometer.engine.hardware import usable_cores

ORDINARY_TOKENS = range(1000, 30000)
PEER_BATCH = 4096  # prompt tokens in one call
SPARE_CONTEXT = 256  # for each stream, since the peers round their caches
HOPELESS_SHARE = 2 / 3  # a mode that has less of the best one's speed in the first round does not run again
PROGRAM = click.Path(exists=True, dir_okay=False, executable=True, path_type=Path)


@dataclass(frozen=True)
class Case:
    streams: int
    prompt: int
    output: int

    def speed(self, to_first: float, after_first: float) -> float:
        """Tokens a second, from the seconds to the first token and from there to the last."""
        if self.output == 1:
            return self.prompt / to_first
        if self.streams == 1:
            return (self.output - 1) / after_first
        return self.streams * self.output / (to_first + after_first)


CASES = {
    "prefill": Case(streams=1, prompt=512, output=1),
    "decode": Case(streams=1, prompt=16, output=64),
    "batch8": Case(streams=8, prompt=16, output=48),
    "deep": Case(streams=1, prompt=2048, output=32),
    "long": Case(streams=1, prompt=4096, output=1),
}

Runner = Callable[[Case], float]


def arrivals(http: httpx.Client, model: str, case: Case) -> list[float]:
    """When each piece of one stream's reply came."""
    body = {
        "model": model,
        "prompt": random.choices(ORDINARY_TOKENS, k=case.prompt),  # in no prefix cache
        "max_tokens": case.output,
        "temperature": 0,
        "ignore_eos": True,
        "stream_options": {"include_usage": True},
    }
    times = []
    counts = None
    for chunk in chunks(http, "/v1/completions", body):
        if usage := chunk.get("usage"):
            counts = usage["prompt_tokens"], usage["completion_tokens"]
        if any(choice.get("text") or choice.get("finish_reason") for choice in chunk["choices"]):
            times.append(time.perf_counter())
    if counts != (case.prompt, case.output):
        raise click.ClickException(f"the server's prompt and output were {counts}, which is not {case}")
    return times


def server_speed(http: httpx.Client, model: str, case: Case) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(case.streams) as pool:
        streams = list(pool.map(partial(arrivals, http, model), [case] * case.streams))
    first = min(times[0] for times in streams)
    last = max(times[-1] for times in streams)
    return case.speed(first - started, last - first)


def peer_speed(program: Path, file: Path, mode: list[str], case: Case) -> float:
    options = {
        "-m": file,
        "-t": usable_cores(),
        "-ngl": 0,
        "-b": PEER_BATCH,
        "-c": case.streams * (case.prompt + case.output + SPARE_CONTEXT),
        "-npl": case.streams,
        "-npp": case.prompt,
        "-ntg": max(1, case.output - 1),
    }
    command = [str(program.absolute()), *(str(word) for pair in options.items() for word in pair), *mode]
    with TemporaryDirectory() as folder:  # ik_llama.cpp leaves a log where it runs
        result = subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
    table = [line.split("|") for line in result.stdout.splitlines() if line.startswith("|")]
    if result.returncode or not table:
        raise click.ClickException(f"{' '.join(command)} failed:\n{result.stdout[-1000:]}")
    row = {name.strip(): value for name, value in zip(table[0], table[-1], strict=True)}
    return case.speed(float(row["T_PP s"]), float(row["T_TG s"]))


def race(
    case: Case, peers: dict[str, Runner], servers: dict[str, Runner], rounds: int
) -> dict[str, list[float]]:
    """Each runner's speed in each round."""
    speeds: dict[str, list[float]] = {}
    for _ in range(rounds):
        for name, run in (peers | servers).items():
            speeds.setdefault(name, []).append(run(case))
        best = max(speeds[name][0] for name in peers)
        peers = {name: run for name, run in peers.items() if speeds[name][0] >= HOPELESS_SHARE * best}
    return speeds


def rows(case: str, speeds: dict[str, list[float]], servers: list[str]) -> list[str]:
    medians = {name: statistics.median(each) for name, each in speeds.items()}
    click.echo(f"{case}: " + ", ".join(f"{name} {speed:.1f}" for name, speed in medians.items()), err=True)
    finishers = [
        name for name in speeds if name not in servers and len(speeds[name]) == len(speeds[servers[0]])
    ]
    fastest = max(finishers, key=medians.__getitem__)
    lines = []
    for name in servers:
        ratios = [ours / theirs for ours, theirs in zip(speeds[name], speeds[fastest], strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        lines.append(
            f"| {case} | {name} | {medians[name]:.1f} | {fastest} | {medians[fastest]:.1f} | {ratio} |"
        )
    return lines


@click.command(help=__doc__)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--llama", type=PROGRAM, required=True, help="llama.cpp's llama-batched-bench.")
@click.option("--ik", type=PROGRAM, required=True, help="ik_llama.cpp's llama-batched-bench.")
@click.option("--quantized", type=(str, str), metavar="MODEL FORMAT", help="Race MODEL with --quantize too.")
@click.option("--case", "cases", type=click.Choice(CASES), multiple=True, help="Default: all.")
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
def main(
    file: Path, llama: Path, ik: Path, quantized: tuple[str, str] | None, cases: tuple[str, ...], rounds: int
) -> None:
    file = file.absolute()
    peers: dict[str, Runner] = {
        "llama.cpp -fa on": partial(peer_speed, llama, file, ["-fa", "on"]),
        "llama.cpp -fa off": partial(peer_speed, llama, file, ["-fa", "off"]),
        "ik_llama.cpp": partial(peer_speed, ik, file, []),
        "ik_llama.cpp -rtr": partial(peer_speed, ik, file, ["-rtr"]),
    }
    models: list[tuple[str, str | None]] = [(str(file), None)]
    if quantized:
        models.append(quantized)
    with ExitStack() as stack:
        servers: dict[str, Runner] = {}
        for model, quantize in models:
            name = quantize or file.name
            # Random prompts make a model repeat itself, which would flatter speculation.
            options = {"quantize": quantize, "device": "cpu", "speculate": "off"}
            url, _ = stack.enter_context(local_server(model, options))
            http = stack.enter_context(connect(url, api_key=None))
            servers[name] = partial(server_speed, http, first_model(http))
            servers[name](CASES["decode"])  # a warm-up
        click.echo(
            "| case | ours | tok/s | faster peer | tok/s | ratio |\n| --- | --- | --- | --- | --- | --- |"
        )
        for case in cases or CASES:
            click.echo("\n".join(rows(case, race(CASES[case], peers, servers, rounds), list(servers))))


if __name__ == "__main__":
    main()
