"""Where finished requests go. The log line is the one sink that a ledger has by default."""

import logging
from collections.abc import Iterable
from typing import Protocol

from .logline import log_request
from .records import Done, Refusal

log = logging.getLogger("tokometer.sinks")


class Sink(Protocol):
    """Any callable that takes each finished request once, after the ledger has counted it.

    It runs on the ledger's thread, which also answers requests, so it must hand slow work to another.
    It must not change the record, which the other sinks and the views share.
    """

    def __call__(self, request: Done | Refusal, /) -> None: ...


DEFAULT_SINKS: tuple[Sink, ...] = (log_request,)


def deliver(request: Done | Refusal, sinks: Iterable[Sink]) -> None:
    """A sink that fails is logged, and harms neither the request nor the other sinks."""
    for sink in sinks:
        try:
            sink(request)
        except Exception:
            log.exception("A sink failed on request %s", request.id)
