"""Processes that share the checks."""

from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from queue import SimpleQueue

FAILED = float("inf")

Job = Callable[[], float]  # gives an error, or FAILED


class Worker:
    """One process. After a job that fails it is replaced, since a CUDA error spoils all that follows it."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self._prepare = prepare
        self._process: ProcessPoolExecutor | None = None

    def run(self, job: Job) -> float:
        self._process = self._process or ProcessPoolExecutor(1, get_context("spawn"), self._prepare)
        try:
            error = self._process.submit(job).result()
        except BrokenExecutor:
            error = FAILED
        if error == FAILED:
            self.stop()
        return error

    def stop(self) -> None:
        if self._process:
            self._process.shutdown()
        self._process = None


@contextmanager
def workers(count: int, prepare: Callable[[], None]) -> Iterator[Callable[[Job], Future[float]]]:
    """Gives a function that queues a job. Each new process calls `prepare` first."""
    idle: SimpleQueue[Worker] = SimpleQueue()
    for _ in range(count):
        idle.put(Worker(prepare))

    def run(job: Job) -> float:
        worker = idle.get()
        try:
            return worker.run(job)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(count)
    try:
        yield lambda job: threads.submit(run, job)
    finally:
        threads.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().stop()
