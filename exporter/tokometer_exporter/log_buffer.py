"""Stands between the log and its reader, so that a reader that is slow or gone holds up nobody."""

import io
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

CAPACITY_BYTES = 1 << 20
RESUME_BYTES = CAPACITY_BYTES // 2  # so that a slow reader sees a few long gaps, and not many short ones
ATOMIC_BYTES = getattr(select, "PIPE_BUF", 512)  # Windows names no limit, so it gets POSIX's least


class LogBuffer(io.RawIOBase):
    """A file whose `write` never waits and never fails. A thread of its own writes to the descriptor.

    Each write comes out whole and in order, or is dropped whole: when the buffer is full, or when the
    descriptor refuses it. `dropped` counts those lines. Once the descriptor takes data again,
    `describe_gap` is given the number that are missing, and makes the line that says so.
    """

    def __init__(self, descriptor: int, describe_gap: Callable[[int], bytes]) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._describe_gap = describe_gap
        self._changed = threading.Condition()
        self._lines: deque[bytes] = deque()
        self._bytes = 0  # in `_lines`, and on their way out
        self._full = False
        self._gap = 0  # dropped lines that no line has told of yet
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def write(self, data: Any) -> int:
        line = bytes(data)
        with self._changed:
            if self._bytes >= CAPACITY_BYTES:
                self._full = True
            if self._full:
                self._drop(line)
            else:
                self._append(line)
        return len(line)

    def drain(self, seconds: float) -> None:
        """Wait until all is written, for at most `seconds`."""
        with self._changed:
            self._changed.wait_for(lambda: not self._bytes, seconds)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def _append(self, line: bytes) -> None:
        self._lines.append(line)
        self._bytes += len(line)
        self._changed.notify_all()

    def _drop(self, lines: bytes) -> None:
        count = lines.count(b"\n")
        self.dropped += count
        self._gap += count

    def _run(self) -> None:
        while True:
            batch = self._take_batch()
            unwritten = self._write_out(batch)
            with self._changed:
                self._drop(unwritten)
                self._bytes -= len(batch)
                if self._bytes <= RESUME_BYTES:
                    self._full = False
                    if self._gap and not unwritten:
                        self._append(self._describe_gap(self._gap))
                        self._gap = 0
                self._changed.notify_all()

    def _take_batch(self) -> bytes:
        """A pipe takes up to PIPE_BUF bytes in one piece, so no exit and no other writer cuts a line."""
        with self._changed:
            self._changed.wait_for(lambda: self._lines)
            batch = self._lines.popleft()
            while self._lines and len(batch) + len(self._lines[0]) <= ATOMIC_BYTES:
                batch += self._lines.popleft()
            return batch

    def _write_out(self, data: bytes) -> bytes:
        """Returns what the descriptor refused."""
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # another holder of the descriptor has made it non-blocking
                select.select([], [self._descriptor], [])
            except OSError:  # a closed pipe, or a full disk
                break
        return data
