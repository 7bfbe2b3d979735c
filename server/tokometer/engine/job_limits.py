"""The limits that a forked job puts on itself. Those on memory and on cores hold on Linux only."""

import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
DATA_FIELD = 5  # of /proc/self/statm
SECONDS_PER_CALL = 0.01
BURST_SECONDS = 0.1
WATCH_SECONDS = 0.02
SLOW_NICENESS = 5


def data_bytes() -> int:
    """The memory that this process can write to."""
    if sys.platform != "linux":
        return 0
    return int(Path("/proc/self/statm").read_text().split()[DATA_FIELD]) * resource.getpagesize()


def limit_memory(more_bytes: int) -> None:
    """Allocations fail once the process has grown by this much."""
    if sys.platform == "linux":
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        soft = data_bytes() + more_bytes
        resource.setrlimit(
            resource.RLIMIT_DATA, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard)
        )


@contextmanager
def limit_time(seconds: float) -> Iterator[None]:
    """Kills the process after this much processor time, so a busy or suspended machine refuses no more."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


class Throttle:
    """Runs calls on a thread, which it moves to the last core, at a low priority, while they are slow.

    So all slow jobs together get one core at most. Each call earns SECONDS_PER_CALL of processor time, up to
    BURST_SECONDS can be saved, and calls are slow from when that is spent until it has been saved again.
    """

    def __init__(self) -> None:
        self._saved = BURST_SECONDS
        self._start_thread()

    def run(self, call: Callable[[], T]) -> T:
        spent_at = time.process_time() + self._saved
        future = self._executor.submit(call)
        done = False
        while not done:
            done = bool(wait([future], WATCH_SECONDS).done)
            if not self._slow and time.process_time() > spent_at:
                self._slow_down()
        left = max(0, spent_at - time.process_time())
        self._saved = min(left + SECONDS_PER_CALL, BURST_SECONDS)
        if self._slow and self._saved == BURST_SECONDS:  # a thread may not raise its priority again
            self.close()
            self._start_thread()
        return future.result()

    def close(self) -> None:
        self._executor.shutdown()

    def _start_thread(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._thread_id = self._executor.submit(threading.get_native_id).result()
        self._slow = False

    def _slow_down(self) -> None:
        self._slow = True
        if sys.platform == "linux":
            os.sched_setaffinity(self._thread_id, {max(os.sched_getaffinity(0))})
            os.setpriority(os.PRIO_PROCESS, self._thread_id, os.nice(0) + SLOW_NICENESS)
