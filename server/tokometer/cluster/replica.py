"""One replica: a whole server, whose requests come through Ray and not from a port."""

import asyncio
import gc
import itertools
from collections.abc import AsyncIterator
from dataclasses import replace

import ray
from ray import serve

from tokometer_exporter.access import Access
from tokometer_exporter.listener import authority, listen

from ..accounting import replica_ledger
from ..api.app import assemble, create_app
from ..api.generate import RECORDS
from ..api.monitoring import monitoring_routes
from ..connections.port import Port
from ..process import prepare_process
from ..serving.service import Service
from ..settings import Settings
from ..waiting import first_of
from .loan import Borrowed
from .local import keep_replica_on_loopback
from .messages import Call, Cursors, Part, Snapshot
from .wire import Wire

# Each part costs Ray milliseconds of CPU, and Ray would queue without limit what the entry point cannot take.
# So a stream's parts are this far apart for each open stream, and tokens that come faster share a part.
PART_SECONDS = 0.003
LONGEST_PAUSE_SECONDS = 0.25
UNPACED_PARTS = 2  # the headers, and the first token


def within_allotment(settings: Settings) -> Settings:
    """Ray does not hide a node's GPUs from an actor that was given none, so `auto` would take another's."""
    if settings.engine.device == "auto" and not ray.get_gpu_ids():
        return replace(settings, engine=replace(settings.engine, device="cpu"))
    return settings


class Replica:
    """A Ray Serve deployment around the same `Service` and application as a single server's.

    The entry point calls `respond`, `snapshot` and `unload`, and Ray the other public methods.
    """

    async def __init__(self, settings: Settings, on_loopback: bool) -> None:  # type: ignore[misc]
        """Ray awaits this, and sends no request until it returns."""
        settings = within_allotment(settings)
        prepare_process(settings)
        keep_replica_on_loopback()
        access = Access(settings.access, on_loopback)
        self._name = serve.get_replica_context().replica_tag
        self._service = Service(settings, replica_ledger(settings, access.key_names))
        self._app = create_app(self._service, access)
        self._serials = itertools.count()
        self._seen = 0  # the last of the ledger's entries that the entry point has
        self._handlers: set[asyncio.Task[None]] = set()

        self._running = asyncio.create_task(self._service.run())
        await first_of(self._service.started.wait(), asyncio.shield(self._running))
        gc.freeze()  # a full collection would otherwise walk all of transformers between two tokens
        self._monitoring = self._serve_monitoring(settings, ray.util.get_node_ip_address())

    async def respond(self, call: Call) -> AsyncIterator[Part]:
        """When the client hangs up Ray cancels this, and the application sees the usual disconnect."""
        wire = Wire(call.body)
        records = Borrowed(call.lent)
        handler = asyncio.create_task(self._app(call.scope | {RECORDS: records}, wire.receive, wire.send))
        self._handlers.add(handler)
        handler.add_done_callback(self._handlers.discard)
        handler.add_done_callback(wire.close)
        try:
            yield Part(self._name, [])  # says who has the request
            for sent in itertools.count():
                streams = max(call.streams, len(self._handlers)) if sent >= UNPACED_PARTS else 0
                messages = await wire.take(min(streams * PART_SECONDS, LONGEST_PAUSE_SECONDS))
                if wire.closed.is_set():
                    break
                yield Part(self._name, messages)
            yield Part(self._name, messages, await self.snapshot(call.cursors), records.added)
        finally:
            wire.close()

    async def snapshot(self, cursors: Cursors) -> Snapshot:
        ledger = self._service.ledger
        self._seen = max(self._seen, cursors.get(self._name, 0))
        return Snapshot(
            self._name,
            serial=next(self._serials),
            address=self._address,
            ready=self._service.accepts_requests,
            summaries=ledger.summaries(),
            refused_without_model=ledger.refused_without_model,
            entries=[entry for entry in ledger.entries if entry.cursor > self._seen],
            in_flight={request.id: request for request in ledger.in_flight()},
        )

    async def unload(self, model: str) -> None:
        self._service.pool.supervisors[model].ask_to_unload()

    async def record_routing_stats(self) -> dict[str, bool]:
        """Ray hands this to the router."""
        return {"ready": self._service.accepts_requests}

    async def check_health(self) -> None:
        """An engine that fails is restarted here, which keeps the counters. Ray replaces all else."""
        for task in (self._running, self._monitoring):
            if task.done():
                raise RuntimeError("the replica has stopped") from task.exception()

    def _serve_monitoring(self, settings: Settings, host: str) -> asyncio.Task[None]:
        listener = listen(host, 0, settings.client_timeout)
        self._address = authority(listener)
        access = Access(replace(settings.access, allow_host=(self._address,)), on_loopback=False)
        app = assemble(monitoring_routes(self._service, access), settings, self._service.ledger, access)
        never = asyncio.Event()
        return asyncio.create_task(Port(listener, app, settings.client_timeout).serve(until=never))
