"""A watcher's routes, and who may call each."""

import os
from functools import partial

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import __version__
from ..access import Access
from ..errors import RequestError
from ..guard import guard
from ..history.recorder import History
from ..host import ProcessMeter
from ..logs import dropped_lines
from ..metrics import Sources
from ..responses import error_response, json_response
from ..routes import CountResponses, health_route, metrics_route, page_routes, request_routes
from . import views
from .ledger import WatchLedger


def create_app(
    ledger: WatchLedger, access: Access, history: History | None, proxy: ASGIApp | None
) -> ASGIApp:
    async def stats(request: Request) -> Response:
        return json_response(views.stats(ledger))

    processes = {"watcher": ProcessMeter(lambda: [os.getpid()])}
    sources = Sources(ledger, __version__, processes, dropped_log_lines=dropped_lines, history=history)
    figures = [
        metrics_route(sources, views.watched_metrics(ledger)),
        Route("/v1/stats", stats),
        *request_routes(ledger, history),
    ]
    public = [health_route(partial(views.health, ledger)), *page_routes(False, "Tokometer is watching")]
    routes = [
        *guard(figures, access.check_browser, access.check_monitor),
        *guard(public, access.check_browser),
    ]
    app: ASGIApp = Starlette(routes=routes, exception_handlers={RequestError: refuse})
    if proxy:
        app = OwnOrProxied(routes, app, proxy)
    if access.origins:
        app = CORSMiddleware(app, access.origins, allow_methods=["*"], allow_headers=["*"])
    return CountResponses(app, ledger)


async def refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestError)
    return error_response(error.status, error.message, error.param, error.code)


class OwnOrProxied:
    """A GET of one of our routes is ours, and all else the engine's. `/` is ours only for a browser."""

    def __init__(self, routes: list[Route], own: ASGIApp, proxy: ASGIApp) -> None:
        self._routes = routes
        self._own = own
        self._proxy = proxy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._own if self._is_ours(scope) else self._proxy)(scope, receive, send)

    def _is_ours(self, scope: Scope) -> bool:
        if scope["method"] not in ("GET", "HEAD"):
            return False
        if scope["path"] == "/":  # Ollama's clients look for their server there
            return "text/html" in Headers(scope=scope).get("accept", "")
        return any(route.matches(scope)[0] is Match.FULL for route in self._routes)
