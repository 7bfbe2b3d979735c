"""What an operator can set of a watcher. commands/watch.py holds each option's help text."""

from dataclasses import dataclass, field
from typing import Literal

from ..settings import AccessSettings, AccountingSettings

Way = Literal["poll", "log", "proxy"]

WATCHER_PORT = 8100  # no engine's usual one
STANDARD_INPUT = "-"
POLL_SECONDS = 1.0
CHECK_SECONDS = 5.0  # of an engine that is only asked whether it is up; some log each request


@dataclass(frozen=True)
class WatchSettings(AccountingSettings):
    url: str | None = None
    log: str | None = None  # a file, or STANDARD_INPUT
    proxy: bool = False
    engine_key: str | None = field(default=None, repr=False)
    interval: float | None = None
    model: str | None = None
    host: str = "127.0.0.1"
    port: int = WATCHER_PORT
    shutdown_timeout: float = 30
    access: AccessSettings = field(default_factory=AccessSettings)

    @property
    def way(self) -> Way:
        if self.proxy:
            return "proxy"
        return "log" if self.log else "poll"

    @property
    def pause(self) -> float:
        """Between two looks at the engine."""
        return self.interval or (POLL_SECONDS if self.way == "poll" else CHECK_SECONDS)
