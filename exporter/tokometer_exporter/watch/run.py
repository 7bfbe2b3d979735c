"""Runs a watcher: binds its port, looks at the engine, and shuts down in order."""

import asyncio
import logging
import socket
from collections.abc import Coroutine
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import httpx

from ..access import Access, given_secret, is_loopback
from ..engines.client import NOT_RUNNING, EngineClient, Unpollable
from ..engines.engine import Engine, Status
from ..errors import StartupError
from ..history.opening import open_history
from ..history.retention import Retention
from ..ledger import Objectives
from ..listener import authority, listen
from ..logline import log_request
from ..logs import configure_logging, exit_now
from ..sinks import Sink
from ..state import watcher_history
from .app import create_app
from .follower import Follower
from .ledger import WatchLedger
from .lookout import Lookout, OnStatus
from .names import ModelNames
from .poller import Poller
from .port import serve
from .proxy import Proxy, expect_replies
from .sampler import WatchSampler
from .settings import WatchSettings, Way
from .upstream import Upstream

log = logging.getLogger("tokometer.watch")

CLIENT_SECONDS = 60  # before a client that accepts no data is dropped


class Watch:
    """Puts one way in together. After `begin`, run its `tasks`, and serve its `proxy` if it has one."""

    def __init__(self, settings: WatchSettings, ledger: WatchLedger, access: Access) -> None:
        self.tasks: list[Coroutine[Any, Any, None]] = []
        self.proxy: Proxy | None = None
        self.follower: Follower | None = None
        self._settings = settings
        self._ledger = ledger
        self._access = access

    async def begin(self, listener: socket.socket) -> None:
        """Raises StartupError."""
        settings = self._settings
        if settings.url:
            root = httpx.URL(settings.url)
            if is_loopback(root.host) and root.port == listener.getsockname()[1]:
                raise StartupError(f"{root} is the watcher's own address; give it another --port")
            await self._look_at(root)
        if settings.log:
            self.follower = Follower(settings.log, self._ledger, names_engine=not settings.url)
            self.tasks.append(self.follower.run())

    async def _look_at(self, root: httpx.URL) -> None:
        settings = self._settings
        key = None if settings.engine_key is None else given_secret(settings.engine_key, "--engine-key")
        poller = Poller(self._ledger)
        on_status: dict[Way, OnStatus] = {
            "poll": poller.poll,
            "proxy": partial(expect_replies, self._ledger),
            "log": ignore,
        }
        lookout = Lookout(EngineClient(root, key), self._ledger, str(root), on_status[settings.way])
        try:
            await lookout.look(is_first=True)
        except Unpollable as fault:
            raise StartupError(f"cannot poll {root}: {fault}") from None
        poller.began |= self._ledger.fault == NOT_RUNNING
        if settings.proxy:
            upstream = Upstream(root, bool(self._access.key_names), key)
            self.proxy = Proxy(upstream, lookout, self._ledger, self._access)
        self.tasks.append(lookout.run(settings.pause))


async def ignore(engine: Engine, status: Status) -> None:
    """Beside a log, the status is all that is wanted."""


async def start(settings: WatchSettings) -> None:
    listener = listen(settings.host, settings.port, CLIENT_SECONDS)
    on_loopback = is_loopback(listener.getsockname()[0])
    access = Access(settings.access, on_loopback)
    url = f"http://{authority(listener)}"
    log.info("Listening on %s", url)
    if settings.proxy and not on_loopback and not access.key_names:
        log.warning(
            "Listening beyond loopback with no --api-key: anyone who can reach this port reaches the engine"
        )

    with ExitStack() as closing:
        objectives = Objectives(settings.slo_ttft, settings.slo_token_gap)
        retention = Retention(settings.history_days, settings.history_size)
        history = open_history(settings.history, retention, objectives, watcher_history(settings.port))
        sinks: list[Sink] = [log_request]
        if history:
            sinks.append(history)
            closing.callback(history.close)
        ledger = WatchLedger(settings.way, ModelNames(settings.model), access.key_names, objectives, sinks)
        watch = Watch(settings, ledger, access)
        await watch.begin(listener)
        if watch.follower:
            closing.callback(watch.follower.settle)
        if history:
            watch.tasks.append(history.sample(WatchSampler(ledger)))
            log.info("Keeping the history in %s", history.path)

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(task) for task in watch.tasks]
            api = f"API {url}, " if watch.proxy else ""
            log.info("Ready: %slive page %s/, metrics %s/metrics, stats %s/v1/stats", api, url, url, url)
            await serve(create_app(ledger, access, history, watch.proxy), listener, settings.shutdown_timeout)
            for task in tasks:
                task.cancel()


def run(settings: WatchSettings) -> NoReturn:
    configure_logging(settings.log_format)
    status = 0
    try:
        asyncio.new_event_loop().run_until_complete(start(settings))
    except StartupError as error:
        log.error("Cannot start: %s", " ".join(str(error).split()))
        status = 1
    exit_now(status)
