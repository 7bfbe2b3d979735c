"""The one address in front of the replicas: forwards the APIs, and answers for all of them together."""

from collections.abc import Callable
from typing import Any

from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokometer_exporter.access import Access
from tokometer_exporter.guard import guard
from tokometer_exporter.responses import json_response
from tokometer_exporter.routes import health_route, page_routes, request_routes

from ..accounting import Accounting
from ..api.app import assemble
from ..api.caller import caller_of
from ..api.openai_responses import stored_response_routes
from ..api.store import Store
from ..errors import RequestError
from ..settings import Settings
from .forward import ForwardingRoutes
from .relay import Relay
from .totals import ClusterTotals
from .upstream import Upstream


class EntryPoint:
    """The routes of a server with replicas. Serve `create_app` while `upstream` runs.

    It answers the monitoring routes, the live page and the routes of stored responses itself, and forwards
    every other request.
    """

    def __init__(
        self,
        settings: Settings,
        access: Access,
        accounting: Accounting,
        deploy: Callable[[], DeploymentHandle[Any]],
    ) -> None:
        self._settings = settings
        self._access = access
        self._totals = ClusterTotals(accounting.ledger)
        self._history = accounting.history
        self._store = Store(settings.max_stored_bytes, access.key_names)
        self.upstream = Upstream(settings, self._totals, deploy)

    def create_app(self) -> Starlette:
        access = self._access
        ledger = self._totals.ledger
        figures = [
            Route("/metrics", self._metrics),
            Route("/v1/stats", self._stats),
            Route("/v1/targets", self._targets),
            *request_routes(ledger, self._history, self._totals.in_flight),
        ]
        public = [health_route(self.upstream.health), *page_routes(chat=True)]
        routes = [
            *ForwardingRoutes(self._settings, access, self.upstream, self._store).routes(),
            *stored_response_routes(self._store, access),
            *guard(figures, access.check_browser, access.check_monitor),
            *guard(public, access.check_browser),
            Route("/{path:path}", self._forward, methods=["GET", "POST", "PUT", "PATCH", "DELETE"]),
        ]
        return assemble(routes, self._settings, ledger, access)

    async def _forward(self, request: Request) -> Response:
        """A replica checks access again. The body of a caller that it will refuse is not read."""
        self.upstream.check_available()
        try:
            self._access.check_browser(request.headers)
            key = self._access.check_key(request.headers)
        except RequestError:
            return Relay(self.upstream, request, b"")
        return Relay(self.upstream, request, await caller_of(request).read_body(request, key))

    async def _metrics(self, request: Request) -> Response:
        raise RequestError(
            "Each replica has metrics of its own; discover them at /v1/targets", None, "not_found", 404
        )

    async def _stats(self, request: Request) -> Response:
        await self.upstream.refresh()
        return json_response(self._totals.stats())

    async def _targets(self, request: Request) -> Response:
        """Prometheus's HTTP service discovery. An instance has the name that the log lines give it."""
        return json_response(
            [{"targets": [each.address], "labels": {"instance": each.replica}} for each in self._totals.live]
        )
