"""The routes, and who may call each."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokometer_exporter.ledger import Ledger

from ..errors import RequestError
from ..serving.service import Service
from ..settings import Settings
from .access import Access
from .adapter import Adapter
from .anthropic import AnthropicMessage
from .catalog import Catalog
from .generate import generate
from .monitoring import Monitoring, RecentRequests
from .ollama import OllamaAdapter, OllamaChat, OllamaGenerate
from .openai_chat import ChatCompletion
from .openai_completions import TextCompletion
from .openai_responses import OpenAiResponse
from .page import LivePage
from .respond import error_response
from .unread import DiscardUnreadBody

Endpoint = Callable[[Request], Awaitable[Response]]

PROTOCOLS: tuple[tuple[str, type[Adapter]], ...] = (
    ("/v1/chat/completions", ChatCompletion),
    ("/v1/completions", TextCompletion),
    ("/v1/responses", OpenAiResponse),
    ("/v1/messages", AnthropicMessage),
    ("/api/chat", OllamaChat),
    ("/api/generate", OllamaGenerate),
)


class CountResponses:
    """Plain ASGI, since Starlette's BaseHTTPMiddleware hides disconnects."""

    def __init__(self, app: ASGIApp, ledger: Ledger) -> None:
        self._app = app
        self._ledger = ledger

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = scope.get("route")
                self._ledger.http_requests[route.path_format if route else "other", message["status"]] += 1
            await send(message)

        await self._app(scope, receive, counting_send)


async def refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code = "not_found" if error.status_code == 404 else "method_not_allowed"
        error = RequestError(
            f"{error.detail}: {request.method} {request.scope['path'][:200]}", None, code, error.status_code
        )
    assert isinstance(error, RequestError)
    return error_response(error, protocol_of(request.scope["path"]).error_body)


def protocol_of(path: str) -> type[Adapter]:
    """The API in whose shape an error on this path is given."""
    if path.startswith("/api/"):
        return OllamaAdapter
    return AnthropicMessage if path.startswith("/v1/messages") else Adapter


def guarded_route(
    access: Access,
    method: str,
    path: str,
    endpoint: Endpoint,
    check: Callable[[Headers], object] | None = None,
) -> Route:
    async def guarded(request: Request) -> Response:
        access.check_browser(request.headers)
        if check:
            check(request.headers)
        return await endpoint(request)

    return Route(path, guarded, methods=[method])


def ledger_routes(ledger: Ledger, access: Access) -> list[Route]:
    recent = RecentRequests(ledger)
    return [
        guarded_route(access, "GET", "/v1/requests", recent.page, access.check_monitor),
        guarded_route(access, "GET", "/v1/requests/{id}", recent.one, access.check_monitor),
    ]


def monitoring_routes(service: Service, access: Access) -> list[Route]:
    monitoring = Monitoring(service)
    return [
        guarded_route(access, "GET", "/health", monitoring.health),
        guarded_route(access, "GET", "/metrics", monitoring.metrics, access.check_monitor),
        guarded_route(access, "GET", "/v1/stats", monitoring.stats, access.check_monitor),
        *ledger_routes(service.ledger, access),
    ]


def page_routes(access: Access) -> list[Route]:
    page = LivePage()
    return [
        guarded_route(access, "GET", "/", page.index),
        guarded_route(access, "GET", "/live/{name}", page.asset),
    ]


def create_app(service: Service, access: Access) -> Starlette:
    route, catalog, key = partial(guarded_route, access), Catalog(service), access.check_key
    routes = [
        # These check access themselves, so that a refusal is booked and logged.
        *(
            Route(path, partial(generate, service, access, protocol), methods=["POST"])
            for path, protocol in PROTOCOLS
        ),
        *monitoring_routes(service, access),
        route("GET", "/v1/models", catalog.models, key),
        route("GET", "/v1/models/{name:path}", catalog.model, key),
        route("POST", "/tokenize", catalog.tokenize, key),
        route("POST", "/detokenize", catalog.detokenize, key),
        route("POST", "/v1/messages/count_tokens", catalog.count_tokens, key),
        route("GET", "/api/version", catalog.ollama_version),
        route("GET", "/api/tags", catalog.ollama_tags, key),
        route("GET", "/api/ps", catalog.ollama_running, key),
        route("POST", "/api/show", catalog.ollama_show, key),
        *page_routes(access),
    ]
    return assemble(routes, service.settings, service.ledger, access)


def assemble(routes: list[Route], settings: Settings, ledger: Ledger, access: Access) -> Starlette:
    middleware = [Middleware(DiscardUnreadBody, settings.client_timeout), Middleware(CountResponses, ledger)]
    if access.origins:
        cors = Middleware(
            CORSMiddleware,
            access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )
        middleware.append(cors)
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers={RequestError: refuse, HTTPException: refuse}
    )
