"""Runs the server: binds its port, loads the first model behind it, and shuts down in order."""

import asyncio
import gc
import logging
import signal
import socket
from contextlib import closing
from importlib.util import find_spec
from typing import NoReturn, Protocol

from starlette.types import ASGIApp

from tokometer_exporter.access import Access, is_loopback
from tokometer_exporter.listener import authority, listen
from tokometer_exporter.logs import exit_now
from tokometer_exporter.summary import Summary

from .accounting import Accounting
from .api.app import create_app
from .connections.port import Port
from .errors import StartupError
from .process import prepare_process
from .serving.service import Service
from .settings import Settings
from .waiting import first_of

log = logging.getLogger("tokometer")

FLUSH_SECONDS = 3  # for the last responses to leave; a client that does not read would hold us for ever
SIGNAL_STATUS = 128  # a shell adds the signal's number to this


class Backend(Protocol):
    """What answers behind the port: the models themselves, or an entry point to replicas."""

    started: asyncio.Event

    async def run(self) -> None:
        """Set `started` once requests are accepted, and serve until cancelled. Raises StartupError."""

    async def drain(self) -> None:
        """Refuse new requests, and return once the others have ended or been failed at the deadline."""

    def fail_all(self) -> None:
        """End and book every request now."""

    def summaries(self) -> list[Summary]:
        """The figures of each model, on each server that has run it."""


async def announce(backend: Backend, accounting: Accounting, url: str, metrics_path: str) -> None:
    await backend.started.wait()
    gc.freeze()  # a full collection would otherwise walk all of transformers between two tokens
    if accounting.history and accounting.history.up:
        log.info("Keeping the history in %s", accounting.history.path)
    log.info(
        "Ready: API %s/v1, live page %s/, metrics %s%s, stats %s/v1/stats", url, url, url, metrics_path, url
    )


async def start(settings: Settings) -> None:
    listener = listen(settings.host, settings.port, settings.client_timeout)
    on_loopback = is_loopback(listener.getsockname()[0])
    access = Access(settings.access, on_loopback)
    log.info("Listening on http://%s", authority(listener))
    if not on_loopback and not access.key_names:
        log.warning(
            "Listening beyond loopback with no --api-key: anyone who can reach this port can use the model"
        )
    if settings.replicas and not find_spec("ray"):
        raise StartupError("--replicas needs Ray; install it from the checkout with: pip install '.[ray]'")
    with closing(Accounting(settings, access.key_names)) as accounting:
        if settings.replicas:
            from .cluster.launch import entry_point  # puts off Ray

            with entry_point(settings, access, accounting, on_loopback) as entry:
                await serve(settings, listener, entry.upstream, entry.create_app(), accounting)
        else:
            service = Service(settings, accounting.ledger)
            app = create_app(service, access, accounting.history)
            await serve(settings, listener, service, app, accounting)


async def serve(
    settings: Settings, listener: socket.socket, backend: Backend, app: ASGIApp, accounting: Accounting
) -> None:
    url = f"http://{authority(listener)}"
    signalled = asyncio.Event()
    drained = asyncio.Event()

    def on_signal(number: int) -> None:
        if signalled.is_set():
            backend.fail_all()
            accounting.close()
            exit_now(SIGNAL_STATUS + number)
        signalled.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)

    http = asyncio.create_task(Port(listener, app, settings.client_timeout).serve(until=drained))
    running = asyncio.create_task(backend.run())
    sampling = asyncio.create_task(accounting.follow(backend.summaries))
    metrics_path = "/v1/targets" if settings.replicas else "/metrics"
    announcement = asyncio.create_task(announce(backend, accounting, url, metrics_path))
    await first_of(signalled.wait(), asyncio.shield(http), asyncio.shield(running))

    log.info("Shutting down once running requests end, in %g s at most", settings.shutdown_timeout)
    await backend.drain()
    drained.set()
    running.cancel()
    announcement.cancel()
    await asyncio.wait([http, running], timeout=FLUSH_SECONDS)
    sampling.cancel()


def run(settings: Settings) -> NoReturn:
    prepare_process(settings)
    try:
        asyncio.new_event_loop().run_until_complete(start(settings))
    except StartupError as error:
        log.error("Cannot start: %s", " ".join(str(error).split()))
        exit_now(1)
    exit_now(0)
