"""The monitoring routes and the live page, over a ledger alone.

`create_app` serves them all. A server that has routes of its own mounts the parts, behind its access checks:
these routes check nothing. Their endpoints are coroutines, so that they read the ledger on its own thread.
"""

from collections.abc import Callable, Sequence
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
from .history.database import HistoryError
from .history.recorder import History
from .history.routes import history_routes
from .ledger import Ledger
from .lookup import ReadInFlight, look_up
from .metrics import METRICS, Metric, Sources
from .page import GREETING, LivePage
from .prometheus import LedgerCollector
from .responses import RETRY_AFTER_SECONDS, error_response, given_parameters, invalid_query, json_response
from .stats import recent_requests, stats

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


def create_app(ledger: Ledger, version: str = "unknown", history: History | None = None) -> Starlette:
    """Serve it on the event loop that writes the ledger. `version` labels tokometer_build_info."""
    routes = [
        health_route(partial(_published_health, ledger)),
        metrics_route(Sources(ledger, version, history=history)),
        stats_route(ledger),
        *request_routes(ledger, history),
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


def metrics_route(sources: Sources, metrics: Sequence[Metric] = METRICS) -> Route:
    collector = LedgerCollector(sources, metrics)

    async def endpoint(request: Request) -> Response:
        await sources.gpus.sample(sources.gpu_uuids)
        page, content_type = collector.render(request.headers.get("accept", ""))
        return Response(page, headers={"Content-Type": content_type})

    return Route("/metrics", endpoint)


def stats_route(ledger: Ledger) -> Route:
    async def endpoint(request: Request) -> Response:
        return json_response(stats(ledger))

    return Route("/v1/stats", endpoint)


def request_routes(
    ledger: Ledger, history: History | None = None, read_in_flight: ReadInFlight | None = None
) -> list[Route]:
    """/v1/requests and /v1/history. Give `read_in_flight` if the requests run on other servers."""

    async def several(request: Request) -> Response:
        try:
            query = RequestsQuery.model_validate(given_parameters(request))
        except ValidationError as error:
            return invalid_query(error)
        return json_response(recent_requests(ledger, query.since, query.limit))

    async def one(request: Request) -> Response:
        given = request.path_params["id"]
        if not given:
            return await several(request)
        message = f"None of the last {RECENT_REQUESTS} requests has this id, nor any in flight"
        try:
            for any_id in dict.fromkeys((given, given.removesuffix("/"))):
                if entry := await look_up(any_id, ledger, read_in_flight or ledger.in_flight, history):
                    return json_response(entry)
            if history:
                message += " or in the history"
        except HistoryError as error:
            message += f", and the history cannot be read: {error}"
        return error_response(404, message, "id", "not_found")

    return [
        Route("/v1/requests", several),
        Route("/v1/requests/{id:path}", one),  # a client's own id may hold a slash
        *history_routes(history),
    ]


def page_routes(chat: bool, greeting: str = GREETING) -> list[Route]:
    page = LivePage(chat, greeting)
    return [Route("/", page.index), Route("/live/{name}", page.asset)]


def _published_health(ledger: Ledger) -> Health:
    ready = any(books.ready for books in ledger.books.values())
    return {"status": "ok" if ready else "unavailable"}
