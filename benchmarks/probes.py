"""Watches a running server from outside."""

import random
import statistics
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import httpx
import psutil

from tokometer.client.stream import chunks

T = TypeVar("T")


class FamilyBytes(NamedTuple):
    front: int
    engines: int
    grammars: int


def timings_of(http: httpx.Client, path: str, body: dict[str, Any]) -> dict[str, float]:
    """Sends a request, and returns the server's own timings of it."""
    timings: dict[str, float] = list(chunks(http, path, body))[-1]["timings"]
    return timings


def metric(http: httpx.Client, name: str) -> float:
    """The sum of the samples whose names start so."""
    lines = http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"tokometer_{name}"))


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def spread(values: list[float]) -> str:
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.3f} (quartiles {low:.3f}-{high:.3f}, {len(values)} pairs)"


@contextmanager
def repeating(action: Callable[[], T], pause: float) -> Iterator[list[T]]:
    """Collects the action's results on another thread, for as long as the block runs."""
    results: list[T] = []
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause * random.uniform(0.5, 1.5)):
            results.append(action())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield results
        finally:
            done.set()
            running.result()


def own_bytes(process: psutil.Process) -> int:
    """Without the pages of libraries, which the system drops and reads again as it likes."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def engines(front: psutil.Process) -> list[psutil.Process]:
    found = []
    for child in front.children():
        with suppress(psutil.NoSuchProcess):
            if "tokometer.engine.process" in child.cmdline():
                found.append(child)
    return found


def family_bytes(front: psutil.Process) -> FamilyBytes:
    """The grammars' processes are forks, so each counts for its share of their common pages."""
    running = engines(front)
    grammars = 0
    for process in set(front.children(recursive=True)).difference(running):
        with suppress(psutil.NoSuchProcess):
            grammars += process.memory_full_info().pss
    return FamilyBytes(own_bytes(front), sum(map(own_bytes, running)), grammars)
