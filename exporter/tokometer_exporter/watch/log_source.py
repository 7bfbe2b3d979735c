"""Gives a log's lines as they are written: from a file, through its rotations, or from a pipe."""

import codecs
import os
import re
from pathlib import Path
from typing import BinaryIO

READ_BYTES = 1 << 18
LONGEST_LINE = 1 << 16  # a longer one is a prompt or a reply
BACKLOG_BYTES = 1 << 24  # of what a file held before the watch, which may name the engine and its model
MARK_BYTES = 256
NOISE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\0\ufeff]")  # colours, the hole that truncation leaves, a BOM


def encoding_of(start: bytes) -> str:
    """Windows PowerShell's `>` writes UTF-16."""
    return "utf-16-le" if start.startswith(codecs.BOM_UTF16_LE) else "utf-8"


class Lines:
    """Joins the pieces of a log into lines. One that has no end yet waits for it."""

    def __init__(self) -> None:
        self._decoder: codecs.IncrementalDecoder | None = None
        self._unfinished = ""
        self._too_long = False  # the unfinished line is being skipped

    def begin(self, start: bytes) -> None:
        """A file or a stream that starts with these bytes comes next."""
        self._decoder = codecs.getincrementaldecoder(encoding_of(start))("replace")

    def add(self, data: bytes) -> list[str]:
        if not self._decoder:
            self.begin(data)
        assert self._decoder
        *lines, self._unfinished = (self._unfinished + self._decoder.decode(data).lstrip("\0")).split("\n")
        if lines and self._too_long:
            self._too_long = False
            del lines[0]
        if len(self._unfinished) > LONGEST_LINE:
            self._unfinished = ""
            self._too_long = True
        return [NOISE.sub("", line).rstrip() for line in lines if len(line) <= LONGEST_LINE]

    def end(self) -> list[str]:
        """The last line, if nothing ended it."""
        return [] if self._too_long else [NOISE.sub("", self._unfinished).rstrip()]


class LogFile:
    """Follows a path, as `tail -F` does. Its methods block, and raise OSError.

    A file that is renamed is read on until its successor has content, since the writer may not have let go.
    One that no longer has the bytes last read, at the place where they were, has been truncated.
    """

    def __init__(self, path: Path, stays_open: bool = os.name != "nt") -> None:
        self._path = path
        self._stays_open = stays_open  # on Windows, nobody can rename a file that we hold
        self._file: BinaryIO | None = None
        self._identity: tuple[int, int] | None = None
        self._offset = 0
        self._mark = b""  # the bytes just before the offset
        self._lines = Lines()

    def backlog(self) -> list[str]:
        """The last lines that the file already has. Call this first, if at all."""
        file = self._open()
        self._lines.begin(file.read(len(codecs.BOM_UTF16_LE)))
        size = os.fstat(file.fileno()).st_size
        self._offset = max(0, size - BACKLOG_BYTES) // 2 * 2  # not within a unit of UTF-16
        return self._read(file, size - self._offset) or []

    def read(self) -> list[str] | None:
        """Some new lines, or None if nothing more has been written."""
        try:
            lines = self._read(self._file or self._open(), READ_BYTES)
            if lines is None and self._has_successor():
                self.close()
                lines = self._read(self._open(), READ_BYTES)
            return lines
        except FileNotFoundError:  # not yet, or between a rotation's two steps
            return None
        finally:
            if not self._stays_open:
                self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _open(self) -> BinaryIO:
        self._file = self._path.open("rb", buffering=0)
        status = os.fstat(self._file.fileno())
        if self._identity != (status.st_dev, status.st_ino):
            self._identity = (status.st_dev, status.st_ino)
            self._offset = 0
            self._mark = b""
        return self._file

    def _has_successor(self) -> bool:
        status = self._path.stat()
        return self._identity != (status.st_dev, status.st_ino) and status.st_size > 0

    def _read(self, file: BinaryIO, most: int) -> list[str] | None:
        file.seek(self._offset - len(self._mark))
        if file.read(len(self._mark)) != self._mark:
            self._offset = file.seek(0)
            self._mark = b""
            self._lines = Lines()
        data = file.read(most)
        if not data:
            return None
        if not self._offset:
            self._lines.begin(data)
        self._offset += len(data)
        self._mark = (self._mark + data)[-MARK_BYTES:]
        return self._lines.add(data)
