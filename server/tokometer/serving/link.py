"""Carries messages to and from an engine process. Only an EngineClient uses it."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any, Protocol, Self

import psutil

from ..engine.messages import Inbox, encode


class Link(Protocol):
    """One engine, from its start to its end. Tests put a fake one here."""

    pid: int
    closed: asyncio.Event  # set when the engine can say no more, whoever ended it

    def listen(self, on_message: Callable[[Any], None]) -> None:
        """Call this before the first `send`. An engine never speaks first."""

    def send(self, message: object) -> None:
        """Never blocks, and does nothing once the link is closed."""

    def cpu_seconds(self) -> float:
        """That the engine has used, or 0 if that cannot be read."""

    def intake(self) -> tuple[int, ...]:
        """Figures that change as the engine imports, reads or allocates anything, or waits for a compiler."""

    async def stop(self) -> int:
        """End the engine and return its exit status. It may be called again, even meanwhile."""


Spawn = Callable[[], Awaitable[Link]]  # raises OSError


class ProcessLink(asyncio.Protocol):
    """A child process, at the other end of a private socket pair."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.pid = process.pid
        self.closed = asyncio.Event()
        self._process = process
        self._inbox = Inbox()
        self._on_message: Callable[[Any], None]
        self._transport: asyncio.Transport

    @classmethod
    async def spawn(cls) -> Self:
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            command = [sys.executable, "-P", "-m", "tokometer.engine.process", str(theirs.fileno())]
            # Nothing is written to its standard input. The engine exits when that pipe closes.
            process = await asyncio.to_thread(
                subprocess.Popen, command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()]
            )
            on_failure.pop_all()
        link = cls(process)
        link._transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: link, sock=ours)
        return link

    def listen(self, on_message: Callable[[Any], None]) -> None:
        self._on_message = on_message

    def send(self, message: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(encode(message))

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error, OSError):
            times = psutil.Process(self.pid).cpu_times()
            return times.user + times.system
        return 0

    def intake(self) -> tuple[int, ...]:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(self.pid)
            reads = process.io_counters().read_count if psutil.LINUX else 0
            # It stands still while a compiler of GPU kernels runs.
            compilers = [int(child.cpu_times().user) for child in process.children()]
            return process.memory_info().rss, reads, *compilers
        return ()

    async def stop(self) -> int:
        self._transport.abort()
        self._process.kill()  # it holds nothing worth saving
        assert self._process.stdin
        self._process.stdin.close()
        return await asyncio.to_thread(self._process.wait)

    def data_received(self, data: bytes) -> None:
        for message in self._inbox.feed(data):
            self._on_message(message)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()
