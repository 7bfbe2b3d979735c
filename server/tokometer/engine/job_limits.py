"""The limits that a forked job puts on itself. Those on memory and on cores hold on Linux only."""

import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DATA_FIELD = 5  # of /proc/self/statm
SECONDS_PER_CALL = 0.01
BURST_SECONDS = 0.1
SPENT = signal.SIGVTALRM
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


def step_aside() -> None:
    """Moves this thread, and those that it starts, to the core and the priority of `Throttle`'s slow jobs."""
    os.nice(SLOW_NICENESS)
    if sys.platform == "linux":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


class Throttle:
    """Moves the thread that made it to the last core, and lowers its priority, when its calls are slow.

    So all slow jobs together get one core at most. Each call earns SECONDS_PER_CALL of processor time, and up
    to BURST_SECONDS can be saved. The thread is moved when that is spent, even in the middle of a call, and
    gets its cores back once it has saved that much again. Its priority cannot be raised again.

    Every thread of the process must have blocked SPENT.
    """

    def __init__(self) -> None:
        self._saved = BURST_SECONDS
        self._slow = False
        self._closed = False
        self._thread_id = threading.get_native_id()
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()

    @contextmanager
    def call(self) -> Iterator[None]:
        """What runs inside must release the GIL."""
        spent_at = time.process_time() + self._saved
        signal.setitimer(signal.ITIMER_VIRTUAL, self._saved)
        yield
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        left = spent_at - time.process_time()
        self._saved = min(max(left, 0) + SECONDS_PER_CALL, BURST_SECONDS)
        if left < 0 and not self._slow:  # the timer is only as fine as the kernel's tick
            self._set_slow(True)
        elif self._slow and self._saved == BURST_SECONDS:
            self._set_slow(False)

    def close(self) -> None:
        self._closed = True
        os.kill(os.getpid(), SPENT)
        self._watcher.join()

    def _watch(self) -> None:
        while True:
            signal.sigwait({SPENT})
            if self._closed:
                return
            self._set_slow(True)

    def _set_slow(self, slow: bool) -> None:
        self._slow = slow
        if sys.platform == "linux":
            usual = self._watcher.native_id or 0  # that thread is never throttled
            cores = os.sched_getaffinity(usual)
            os.sched_setaffinity(self._thread_id, {max(cores)} if slow else cores)
            niceness = os.getpriority(os.PRIO_PROCESS, usual) + SLOW_NICENESS
            os.setpriority(os.PRIO_PROCESS, self._thread_id, niceness)
