"""Books the requests in an engine's log."""

import asyncio
import logging
import os
import stat
import threading
from collections.abc import Iterable
from pathlib import Path

from ..engines.engine import LogReader, Observation
from ..engines.kinds import LOG_READERS
from ..errors import StartupError
from .ledger import WatchLedger
from .log_source import READ_BYTES, Lines, LogFile
from .settings import STANDARD_INPUT

log = logging.getLogger("tokometer.watch")

STANDARD_INPUT_DESCRIPTOR = 0
LOOK_SECONDS = 0.1  # between looks at a file that has not grown
QUIET_SECONDS = 0.2  # after which no further line belongs to a request that has ended
LINES_IN_A_TURN = 200  # of the event loop
EXPECTED = ("completed", "aborted", "seconds", "slo_met", "slo_missed")


class Follower:
    """Finds out whose log it is, and hands that engine's reader each line. No line is kept or logged.

    What a file holds at the start names the engine and the model, and is not booked: an earlier watcher may
    have done that. Raises StartupError if the file cannot be read.
    """

    def __init__(self, given: str, ledger: WatchLedger, names_engine: bool) -> None:
        self._ledger = ledger
        self._names_engine = names_engine  # if no lookout does
        self._path = None if given == STANDARD_INPUT else Path(given).expanduser()
        self._file: LogFile | None = None
        self._pipe = STANDARD_INPUT_DESCRIPTOR
        self._reader: LogReader | None = None
        self._advised: str | None = None
        self._quiet: asyncio.TimerHandle | None = None
        if self._path:
            self._open(self._path)

    async def run(self) -> None:
        await (self._follow(self._file) if self._file else self._follow_pipe())

    def settle(self) -> None:
        if self._reader:
            self._book(self._reader.settle())

    def _open(self, path: Path) -> None:
        try:
            if stat.S_ISFIFO(path.stat().st_mode):
                self._pipe = os.open(path, os.O_RDWR)  # so that it does not end when the engine restarts
                return
            self._file = LogFile(path)
            for line in self._file.backlog():
                list(self._read(line))
        except FileNotFoundError:
            log.warning("There is no %s yet. It is followed once there is", path)
            self._file = LogFile(path)
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from error
        if self._reader:
            list(self._reader.settle())
        self._publish()

    async def _follow(self, file: LogFile) -> None:
        fault = None
        while True:
            try:
                lines = await asyncio.to_thread(file.read)
                fault = None
            except OSError as error:
                if error.strerror != fault:
                    log.warning("Cannot read %s: %s. It is tried again", self._path, error.strerror)
                fault = error.strerror
                lines = None
            await (asyncio.sleep(LOOK_SECONDS) if lines is None else self._take(lines))

    async def _follow_pipe(self) -> None:
        loop = asyncio.get_running_loop()
        pieces: asyncio.Queue[bytes] = asyncio.Queue(1)

        def pump() -> None:
            """On a thread that the exit need not wait for: a read of a pipe cannot be interrupted."""
            try:
                while data := os.read(self._pipe, READ_BYTES):
                    asyncio.run_coroutine_threadsafe(pieces.put(data), loop).result()
            finally:
                asyncio.run_coroutine_threadsafe(pieces.put(b""), loop)

        threading.Thread(target=pump, name="log-pipe", daemon=True).start()
        lines = Lines()
        while data := await pieces.get():
            await self._take(lines.add(data))
        await self._take(lines.end())
        self.settle()
        log.warning("The log has ended. The figures so far are still served")
        if self._names_engine:
            self._ledger.publish_fault("its log has ended")

    async def _take(self, lines: list[str]) -> None:
        if self._quiet:
            self._quiet.cancel()
        for start in range(0, len(lines), LINES_IN_A_TURN):
            for line in lines[start : start + LINES_IN_A_TURN]:
                self._book(self._read(line))
            await asyncio.sleep(0)
        self._publish()
        self._quiet = asyncio.get_running_loop().call_later(QUIET_SECONDS, self.settle)

    def _read(self, line: str) -> Iterable[Observation]:
        for kind in LOG_READERS:
            if kind is type(self._reader):
                break
            if kind.claims(line):
                yield from self._reader.settle() if self._reader else ()
                self._reader = kind()
                break
        if self._reader:
            yield from self._reader.read(line)

    def _book(self, requests: Iterable[Observation]) -> None:
        for request in requests:
            self._publish()
            self._ledger.book(self._label(request.model), request)

    def _label(self, name: str | None) -> str:
        if name is None and len(loaded := self._ledger.loaded_models) == 1:
            return loaded[0]
        return self._ledger.names.of_reply(name)

    def _publish(self) -> None:
        if not (reader := self._reader):
            return
        ledger = self._ledger
        if self._names_engine and (ledger.engine, ledger.version) != (reader.engine, reader.version or ""):
            ledger.name_engine(reader.engine, reader.version)
        ledger.expect((*reader.tells, *EXPECTED))
        if reader.model:
            ledger.books_of(self._label(reader.model))
        if reader.advice and reader.advice != self._advised:
            self._advised = reader.advice
            log.warning("%s", reader.advice)
