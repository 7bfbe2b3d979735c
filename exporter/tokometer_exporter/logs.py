"""Logging to standard error, as text or as one JSON object a line."""

import io
import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import NoReturn

from .log_buffer import LogBuffer

STANDARD_ERROR = 2
FLUSH_SECONDS = 2  # what an exit waits for a reader that has stalled
ENCODING_ERRORS = "backslashreplace"


class LineFormatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = (
            datetime.fromtimestamp(record.created, UTC)
            .isoformat(timespec="milliseconds")
            .replace("+00:00", "Z")
        )
        message = super().format(record)
        if not self._as_json:
            return f"{time} {record.levelname} {message}"
        return json.dumps(
            {"time": time, "level": record.levelname, "message": message, **getattr(record, "fields", {})}
        )


class BufferedHandler(logging.Handler):
    """Hands each record to a `LogBuffer` on standard error. Only `flush` waits, and not for long."""

    def __init__(self, formatter: logging.Formatter) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self.buffer = LogBuffer(STANDARD_ERROR, self._describe_gap)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.buffer.write(self._line(record))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        self.buffer.drain(FLUSH_SECONDS)

    def _line(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors=ENCODING_ERRORS)

    def _describe_gap(self, lines: int) -> bytes:
        message = f"Dropped {lines} log lines that standard error did not take"
        return self._line(logging.makeLogRecord({"levelname": "WARNING", "msg": message}))


def configure_logging(log_format: str) -> None:
    """After this, no Python code in the process waits for the reader of standard error."""
    handler = BufferedHandler(LineFormatter(as_json=log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("tokometer").setLevel(logging.INFO)
    logging.captureWarnings(True)
    redirect_standard_error(handler.buffer)


def redirect_standard_error(buffer: LogBuffer) -> None:
    """For what passes the root logger by: libraries' own handlers, progress bars and Python's last words."""
    direct = sys.stderr
    sys.stderr = io.TextIOWrapper(buffer, "utf-8", ENCODING_ERRORS, line_buffering=True)
    for logger in list(logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):  # a placeholder for a parent has none
            if isinstance(handler, logging.StreamHandler) and handler.stream is direct:
                handler.setStream(sys.stderr)


def dropped_lines() -> int:
    """How many lines this process has not been able to write to its log."""
    handlers = logging.getLogger().handlers
    return sum(handler.buffer.dropped for handler in handlers if isinstance(handler, BufferedHandler))


def exit_now(status: int) -> NoReturn:
    """A thread that reads, downloads or tokenises cannot be stopped, and a normal exit would wait for it."""
    sys.stderr.flush()
    logging.shutdown()
    os._exit(status)
