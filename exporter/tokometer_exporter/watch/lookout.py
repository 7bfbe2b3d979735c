"""Keeps an eye on the engine's address: which engine it is, whether it is up, and what it serves."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from ..engines.client import EngineClient, EngineFault, Unpollable
from ..engines.engine import Engine, Status
from ..engines.kinds import identify
from ..engines.other import Other
from .ledger import WatchLedger

log = logging.getLogger("tokometer.watch")

LOOKS_BEFORE_IDENTIFYING = 60  # again: one engine may have replaced another between two looks

OnStatus = Callable[[Engine, Status], Awaitable[None]]  # may raise an EngineFault


class Lookout:
    """Publishes the engine's status, and logs each outage once.

    After an outage it finds out afresh which engine is there. One of the same kind keeps its `Engine`, and
    with that what is remembered of its counters.
    """

    def __init__(self, client: EngineClient, ledger: WatchLedger, address: str, on_status: OnStatus) -> None:
        self.engine: Engine = Other(client)
        self._client = client
        self._ledger = ledger
        self._address = address
        self._on_status = on_status
        self._looking = asyncio.Lock()
        self._looks = 0

    async def run(self, pause: float) -> NoReturn:
        while True:
            least = self.engine.least_pause if self._ledger.way == "poll" else 0
            await asyncio.sleep(max(pause, least))
            await self.look()

    async def look_before(self, model: str | None) -> None:
        """So that a request is booked rightly just after a restart, or just after its model was pulled."""
        if not self._ledger.up:
            if not self._looking.locked():
                await self.look()
        elif self._ledger.names.may_be_new(model):
            await self.look()

    async def look(self, is_first: bool = False) -> None:
        """The first look raises Unpollable, since a watch that would see nothing should not begin."""
        async with self._looking:
            try:
                await self._look()
            except EngineFault as fault:
                if is_first and isinstance(fault, Unpollable):
                    raise
                self._note(str(fault))
            except Exception as error:  # no answer of another program's may end the watch
                self._note(f"its answer cannot be read ({type(error).__name__})")

    async def _look(self) -> None:
        self._looks += 1
        if not self._ledger.up or self._looks % LOOKS_BEFORE_IDENTIFYING == 0:
            found = await identify(self._client)
            if type(found) is not type(self.engine):
                self.engine = found
        status = await self.engine.status()
        is_news = not self._ledger.up or self._ledger.engine != self.engine.name
        self._ledger.name_engine(self.engine.name, status.version)
        await self._on_status(self.engine, status)
        self._ledger.publish_status(status)
        if is_news:
            log.info("The engine at %s is up: %s", self._address, self._ledger.facts.version)

    def _note(self, reason: str) -> None:
        if reason != self._ledger.fault:
            log.warning("Cannot watch the engine at %s: %s. It is tried again", self._address, reason)
        self._ledger.publish_fault(reason)
        if self._ledger.way == "poll":
            self._ledger.publish_load({})
