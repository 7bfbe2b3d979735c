"""The one address in front of the replicas: forwards the APIs, and answers for all of them together."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokometer_exporter.ledger import Ledger
from tokometer_exporter.work import Refusal

from ..api.access import Access
from ..api.adapter import Adapter
from ..api.app import PROTOCOLS, assemble, guarded_route, ledger_routes, page_routes
from ..api.body import read_body
from ..api.generate import REQUEST_ID, new_request_id, parse
from ..api.monitoring import health_response
from ..api.respond import error_response, json_response
from ..errors import RequestError
from ..serving.service import SHUTTING_DOWN, unavailable, wait_until
from ..settings import Settings
from . import relay
from .messages import Call, Snapshot
from .router import conversation
from .tally import Forwarded, Tally

log = logging.getLogger("tokometer.cluster")

ROLL_CALL_SECONDS = 1
ANSWER_SECONDS = 2
FORWARDED_SCOPE = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")


class EntryPoint:
    _route: relay.Route  # once the replicas are deployed

    def __init__(
        self, settings: Settings, access: Access, deploy: Callable[[], DeploymentHandle[Any]]
    ) -> None:
        self.started = asyncio.Event()
        self._settings = settings
        self._access = access
        self._deploy = deploy
        self._tally = Tally(Ledger(settings.models))
        self._relays: set[relay.Relay] = set()
        self._roll_call: asyncio.Task[None] | None = None
        self._draining = False

    def create_app(self) -> Starlette:
        access, ledger = self._access, self._tally.ledger
        routes = [
            *(
                Route(path, partial(self._generate, protocol), methods=["POST"])
                for path, protocol in PROTOCOLS
            ),
            guarded_route(access, "GET", "/health", self._health),
            guarded_route(access, "GET", "/metrics", self._metrics, access.check_monitor),
            guarded_route(access, "GET", "/v1/stats", self._stats, access.check_monitor),
            guarded_route(access, "GET", "/v1/targets", self._targets, access.check_monitor),
            *ledger_routes(ledger, access),
            *page_routes(access),
            Route("/{path:path}", self._forward, methods=["GET", "POST", "PUT", "PATCH", "DELETE"]),
        ]
        return assemble(routes, self._settings, ledger, access)

    async def run(self) -> None:
        """Serve until cancelled. Raises StartupError if the replicas cannot start."""
        replicas = await asyncio.to_thread(self._deploy)
        self._route = relay.Route(replicas, self._tally, self._settings.client_timeout, self._relays)
        while True:
            await self._refresh()
            if self._tally.live:
                self.started.set()
            await asyncio.sleep(ROLL_CALL_SECONDS)

    async def drain(self) -> None:
        self._draining = True
        await wait_until(lambda: not self._relays, self._settings.shutdown_timeout)
        if self.started.is_set():
            await self._refresh()
        self.fail_all()

    def fail_all(self) -> None:
        for each in list(self._relays):
            each.fail(unavailable(SHUTTING_DOWN))
        self._tally.settle_abandoned()

    @property
    def _status(self) -> str:
        if self._draining:
            return "stopping"
        if any(snapshot.ready for snapshot in self._tally.live):
            return "ok"
        return "restarting" if self.started.is_set() else "starting"

    async def _refresh(self) -> None:
        """Callers share a roll call, so that no number of pollers can burden the replicas."""
        if not self._roll_call or self._roll_call.done():
            self._roll_call = asyncio.create_task(self._call_replicas())
        await asyncio.shield(self._roll_call)

    async def _call_replicas(self) -> None:
        try:
            asked = self._route.replicas.broadcast("snapshot", self._tally.cursors)
            answers = await asked.results_async(timeout_s=ANSWER_SECONDS, return_exceptions=True)
        except DeploymentUnavailableError:
            answers = []
        except TimeoutError:  # the last snapshots stand until Ray's health check has removed the slow one
            return
        self._tally.roll_call(answer for answer in answers if isinstance(answer, Snapshot))

    def _check_available(self) -> None:
        if (status := self._status) != "ok":
            raise unavailable(f"The server is {status}; try again shortly")

    def _admitted(self, request: Request) -> bool:
        """Others are forwarded without their body, for a replica to refuse and to count."""
        try:
            self._access.check_browser(request.headers)
            self._access.check_key(request.headers)
        except RequestError:
            return False
        return True

    def _call(self, request: Request, body: bytes, **more: str) -> Call:
        return Call(
            {name: request.scope[name] for name in FORWARDED_SCOPE} | more,
            body,
            self._tally.cursors,
            len(self._relays),
        )

    async def _forward(self, request: Request) -> Response:
        self._check_available()
        body = await read_body(request, self._settings) if self._admitted(request) else b""
        return relay.Relay(self._route, self._call(request, body))

    async def _generate(self, protocol: type[Adapter], request: Request) -> Response:
        models, ledger = self._settings.models, self._tally.ledger
        forwarded = Forwarded(new_request_id(protocol), models[0], ledger.clock())
        body, adapter, session = b"", None, ""
        try:
            if self._admitted(request):
                forwarded.key = self._access.check_key(request.headers)
                body = await read_body(request, self._settings)
            self._check_available()
        except RequestError as error:
            ledger.refuse(
                Refusal(forwarded.id, ledger.default_model, forwarded.key, error.status, error.code)
            )
            return error_response(error, protocol.error_body, forwarded.id)
        with suppress(Exception):  # the replica will meet the same fault, and book it
            adapter = await parse(body, lambda fields: protocol(fields, forwarded.id))
            session = conversation(adapter.generation, forwarded.key)
            if (asked := adapter.generation.model) in models:
                forwarded.model = asked
            adapter.model = forwarded.model
        call = self._call(request, body, **{REQUEST_ID: forwarded.id})
        return relay.Relay(self._route, call, forwarded, adapter, session)

    async def _health(self, request: Request) -> Response:
        return health_response({"status": self._status, "replicas": len(self._tally.live)})

    async def _metrics(self, request: Request) -> Response:
        raise RequestError(
            "Each replica has metrics of its own; discover them at /v1/targets", None, "not_found", 404
        )

    async def _stats(self, request: Request) -> Response:
        if self.started.is_set():
            await self._refresh()
        return json_response(self._tally.stats())

    async def _targets(self, request: Request) -> Response:
        """Prometheus's HTTP service discovery. An instance has the name that the log lines give it."""
        return json_response(
            [{"targets": [each.address], "labels": {"instance": each.replica}} for each in self._tally.live]
        )
