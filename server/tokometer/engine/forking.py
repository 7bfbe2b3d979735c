"""Runs work whose cost a client chooses in processes of its own, where it can be limited and ended.

A thread would not do. llguidance cannot be interrupted, holds the GIL in places, and can overflow its stack.
Starting Python and reading a tokenizer are slow, so one process does that and forks for each job.
"""

import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

from .messages import Inbox, encode

RECEIVE_BYTES = 1 << 16
FIRST_TO_BE_KILLED = "1000"  # when the machine runs out of memory

Cause = Literal["time", "memory", "stack", "fault"]
# Rust aborts when an allocation fails.
CAUSES: dict[int, Cause] = {
    -signal.SIGPROF: "time",
    -signal.SIGABRT: "memory",
    -signal.SIGSEGV: "stack",
    -signal.SIGBUS: "stack",
}


@dataclass(frozen=True)
class Died:
    """The last message from a job that did not end by itself. A fault is ours, and not the job's."""

    cause: Cause
    detail: str = ""  # holds no text of a client's


class Channel:
    """One end of a socket pair that carries pickled messages."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._inbox = Inbox()
        self._messages: deque[Any] = deque()
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)

    def send(self, message: object) -> None:
        """Does nothing if the other end has gone, which `receive` will say."""
        with suppress(ConnectionError):
            self.socket.sendall(encode(message))

    def ready(self, seconds: float) -> bool:
        """Whether `receive` would return at once. This waits up to `seconds` for that."""
        deadline = time.monotonic() + seconds
        while not self._messages and self._poll.poll(max(0, deadline - time.monotonic()) * 1000):
            self._read()
        return bool(self._messages)

    def receive(self) -> Any:
        """The next message, or a `Died` once the other end has gone."""
        while not self._messages:
            self._read()
        return self._messages.popleft()

    def _read(self) -> None:
        try:
            data = self.socket.recv(RECEIVE_BYTES)
        except ConnectionError:
            data = b""
        self._messages += self._inbox.feed(data) if data else [Died("fault", "its process has gone")]


Job = Callable[[Channel], None]


def hand_over(control: socket.socket, end: socket.socket) -> None:
    """Have the `Forker` at the other end of `control` run a job on `end`. Raises OSError."""
    socket.send_fds(control, [b"."], [end.fileno()])


class ForkServer:
    """A process that calls `setup` once, and runs the job that it returns in a fork for each `start`.

    It is started when first needed, and again if it has died. It ends when this object or this process does.
    `setup` is pickled, and its module must not import PyTorch.
    """

    def __init__(self, setup: Callable[[], Job]) -> None:
        self._setup = setup
        self._lock = threading.Lock()
        self._control: socket.socket | None = None
        self._stop: Callable[[], object] = lambda: None

    def start(self, end: socket.socket) -> None:
        """Run a job on this end of a socket pair, until the other is closed. Blocks, and raises OSError."""
        with self._lock:
            if self._control:
                with suppress(ConnectionError):
                    hand_over(self._control, end)
                    return
            hand_over(self._spawn(), end)

    def _spawn(self) -> socket.socket:
        self._stop()
        self._control = None
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {__name__} import main; main()"],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,  # llguidance's panics may quote a client's text
                    start_new_session=True,
                )
        except OSError:
            ours.close()
            raise
        self._stop = weakref.finalize(self, stop_server, process, ours)
        channel = Channel(ours)
        channel.send(self._setup)
        if isinstance(channel.receive(), Died):
            raise ChildProcessError(f"the process for grammars exited with status {process.wait()}")
        self._control = ours
        return ours


def stop_server(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


class Forker:
    """Runs a job in a fork for each socket that is handed over. Its process must have no other thread.

    It kills a job whose peer has hung up, and sends the peer a `Died` if a job is killed in any other way.
    """

    def __init__(self, control: socket.socket, job: Job) -> None:
        self._control = control
        self._job = job
        self._ends: dict[int, socket.socket] = {}  # by the pid of the job
        self._exits, self._exits_writer = socket.socketpair()

    def run(self) -> None:
        """Returns when the other end of `control` is closed."""
        self._exits_writer.setblocking(False)
        signal.set_wakeup_fd(self._exits_writer.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            events = self._wait()
            self._end_jobs(events)
            if self._control.fileno() in events:
                data, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
                if not data:
                    return
                for descriptor in descriptors:
                    self._fork(socket.socket(fileno=descriptor))

    def _wait(self) -> set[int]:
        poll = select.poll()
        poll.register(self._control, select.POLLIN)
        poll.register(self._exits, select.POLLIN)
        for end in self._ends.values():
            poll.register(end, select.POLLHUP)
        return {descriptor for descriptor, _ in poll.poll()}

    def _end_jobs(self, events: set[int]) -> None:
        for pid, end in list(self._ends.items()):
            if end.fileno() in events:
                os.kill(pid, signal.SIGKILL)
                self._ends.pop(pid).close()
        if self._exits.fileno() not in events:
            return
        self._exits.recv(RECEIVE_BYTES)
        for pid, status in exited_children():
            if pid in self._ends:
                with self._ends.pop(pid) as end, suppress(OSError):
                    died = Died(CAUSES.get(status, "fault"), f"its process exited with status {status}")
                    end.send(encode(died), socket.MSG_DONTWAIT)

    def _fork(self, end: socket.socket) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            with end:
                Channel(end).send(Died("fault", f"its process could not start: {error.strerror}"))
            return
        if not pid:
            self._run_job(Channel(end))
        self._ends[pid] = end

    def _run_job(self, channel: Channel) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            for inherited in (self._control, self._exits, self._exits_writer, *self._ends.values()):
                inherited.close()
            self._job(channel)
        except MemoryError:
            channel.send(Died("memory"))
        except BaseException as error:  # a panic in Rust is no Exception
            place = traceback.extract_tb(error.__traceback__)[-1]
            channel.send(Died("fault", f"{type(error).__name__} in {place.name}, line {place.lineno}"))
        finally:
            os._exit(0)


def exited_children() -> Iterator[tuple[int, int]]:
    """The pid and the exit status of each."""
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            yield child[0], os.waitstatus_to_exitcode(child[1])


def main() -> None:
    """Standard input is the socket to a ForkServer."""
    # Service managers signal every process, but only the front knows when the requests have drained.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(FIRST_TO_BE_KILLED)
    control = Channel(socket.socket(fileno=sys.stdin.fileno()))
    setup = control.receive()
    job = setup()
    control.send("ready")
    Forker(control.socket, job).run()
