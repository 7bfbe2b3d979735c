"""Follows a download with or without a terminal."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from .text import size_text

log = logging.getLogger(__name__)

Report = Callable[[int, int], None]  # takes the bytes that have come, and those of the whole download

LINE_SECONDS = 3


class DownloadLog:
    """A `Report` that logs the start of a download, its end, and a line every few seconds in between."""

    def __init__(self, name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._name = name
        self._clock = clock
        self._logged_at: float | None = None
        self._logged_bytes = 0

    def __call__(self, done: int, total: int) -> None:
        now = self._clock()
        speed = ""
        if self._logged_at is not None and done < total:
            seconds = now - self._logged_at
            if seconds < LINE_SECONDS:
                return
            speed = f", {size_text((done - self._logged_bytes) / seconds)}/s"
        self._logged_at = now
        self._logged_bytes = done
        percent = 100 * done // total
        log.info(
            "Downloading %s: %s of %s (%d%%)%s", self._name, size_text(done), size_text(total), percent, speed
        )


def reporting_bar(on_count: Callable[[int], None], size: int) -> type[tqdm]:
    """A class for huggingface_hub's progress bars of one file. It draws nothing, and tells its bytes.

    `on_count` is called from one thread at a time, with a count that only grows, up to the file's `size`.
    """
    lock = threading.Lock()
    highest = 0

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self._count: int = options.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            # With Xet, one bar counts the bytes received and another those written. Either may be ahead.
            nonlocal highest
            with lock:
                self._count += int(n or 0)
                if highest < self._count <= size:
                    highest = self._count
                    on_count(highest)

    return Bar
