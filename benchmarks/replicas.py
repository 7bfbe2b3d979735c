"""What going through Ray costs: the same model, served directly and as one replica."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress

import click
import httpx
import psutil

from tokometer.client.local import local_server
from tokometer.client.stream import chunks, connect
from tokometer.settings import DEFAULT_MODEL

REQUESTS, STREAMS, TOKENS, IDLE_SECONDS = 100, 5, 128, 5


def beside_the_engine(pid: int) -> list[psutil.Process]:
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return [process for process in family if "tokometer.engine.process" not in process.cmdline()]


def cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def timed(
    action: Callable[[], object], times: int, processes: list[psutil.Process]
) -> tuple[float, float, float]:
    """The median seconds of one run, its mean seconds, and its mean CPU seconds."""
    before, seconds = cpu_seconds(processes), []
    for _ in range(times):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), statistics.mean(seconds), (cpu_seconds(processes) - before) / times


def measure(http: httpx.Client, pid: int) -> dict[str, float]:
    def stream(tokens: int) -> Callable[[], object]:
        body = {"prompt": [5], "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        return lambda: list(chunks(http, "/v1/completions", body))

    stream(TOKENS)()
    processes = beside_the_engine(pid)
    *_, idle_cores = timed(lambda: time.sleep(1), IDLE_SECONDS, processes)
    short, short_mean, short_cpu = timed(stream(1), REQUESTS, processes)
    long, long_mean, long_cpu = timed(stream(1 + TOKENS), STREAMS, processes)
    short_cpu, long_cpu = short_cpu - idle_cores * short_mean, long_cpu - idle_cores * long_mean
    return {
        "a request for one token, ms": 1000 * short,
        "each further token, ms": 1000 * (long - short) / TOKENS,
        "CPU outside the engine, ms a request": 1000 * short_cpu,
        "CPU outside the engine, ms a token": 1000 * (long_cpu - short_cpu) / TOKENS,
        "CPU while idle, cores": idle_cores,
        "memory outside the engine, MB": sum(process.memory_full_info().pss for process in processes) / 1e6,
    }


@click.command(help=__doc__)
@click.argument("model", default=DEFAULT_MODEL)
@click.option("--threads", type=click.IntRange(min=1), help="The engine's. Default: every core.")
def main(model: str, threads: int | None) -> None:
    columns = []
    for replicas in (None, 1):
        options = {"replicas": replicas, "threads": threads, "speculate": "off"}
        with local_server(model, options) as (url, pid), connect(url, None) as http:
            columns.append(measure(http, pid))
    click.echo("| | direct | through Ray |\n| --- | --- | --- |")
    for name in columns[0]:
        click.echo(f"| {name} | {columns[0][name]:,.2f} | {columns[1][name]:,.2f} |")


if __name__ == "__main__":
    main()
