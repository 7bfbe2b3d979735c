"""The monitoring routes and the live page, over a ledger alone.

`create_app` serves them all. A server that has routes of its own mounts the parts, behind its access checks:
these routes check nothing. Their endpoints are coroutines, so that they read the ledger on its own thread.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .books import RECENT_REQUESTS
from .ledger import Ledger
from .metrics import Sources
from .page import LivePage
from .prometheus import LedgerCollector
from .responses import RETRY_AFTER_SECONDS, error_json, json_response
from .stats import find_request, recent_requests, stats

Health = dict[str, Any]  # its "status" is "ok" while requests are accepted


class RequestsQuery(BaseModel):
    since: Annotated[int, Field(ge=0)] | None = None
    limit: Annotated[int, Field(ge=1)] = RECENT_REQUESTS


class CountResponses:
    """Books each response under its route. Plain ASGI: Starlette's BaseHTTPMiddleware hides disconnects."""

    def __init__(self, app: ASGIApp, ledger: Ledger) -> None:
        self._app = app
        self._ledger = ledger

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = scope.get("route")
                self._ledger.book_response(route.path_format if route else "other", message["status"])
            await send(message)

        await self._app(scope, receive, counting_send)


def create_app(ledger: Ledger, version: str = "unknown") -> Starlette:
    """Serve it on the event loop that writes the ledger. `version` labels tokometer_build_info."""
    routes = [
        health_route(partial(_published_health, ledger)),
        metrics_route(Sources(ledger, version)),
        stats_route(ledger),
        *request_routes(ledger),
        *page_routes(chat=False),
    ]
    return Starlette(routes=routes, middleware=[Middleware(CountResponses, ledger)])


def health_route(read_health: Callable[[], Health]) -> Route:
    async def endpoint(request: Request) -> Response:
        health = read_health()
        if health["status"] == "ok":
            return json_response(health)
        return json_response(health, 503, {"Retry-After": RETRY_AFTER_SECONDS})

    return Route("/health", endpoint)


def metrics_route(sources: Sources) -> Route:
    collector = LedgerCollector(sources)

    async def endpoint(request: Request) -> Response:
        page, content_type = collector.render(request.headers.get("accept", ""))
        return Response(page, headers={"Content-Type": content_type})

    return Route("/metrics", endpoint)


def stats_route(ledger: Ledger) -> Route:
    async def endpoint(request: Request) -> Response:
        return json_response(stats(ledger))

    return Route("/v1/stats", endpoint)


def request_routes(ledger: Ledger) -> list[Route]:
    async def several(request: Request) -> Response:
        given = {name: value for name, value in request.query_params.items() if value}
        try:
            query = RequestsQuery.model_validate(given)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            return _error(400, f"{name}: {fault['msg']}", name, "invalid_value")
        return json_response(recent_requests(ledger, query.since, query.limit))

    async def one(request: Request) -> Response:
        if entry := find_request(ledger, request.path_params["id"]):
            return json_response(entry)
        return _error(404, f"None of the last {RECENT_REQUESTS} requests has this id", "id", "not_found")

    return [Route("/v1/requests", several), Route("/v1/requests/{id}", one)]


def page_routes(chat: bool) -> list[Route]:
    page = LivePage(chat)
    return [Route("/", page.index), Route("/live/{name}", page.asset)]


def _published_health(ledger: Ledger) -> Health:
    ready = any(books.ready for books in ledger.books.values())
    return {"status": "ok" if ready else "unavailable"}


def _error(status: int, message: str, param: str, code: str) -> Response:
    return json_response(error_json(status, message, param, code), status)
