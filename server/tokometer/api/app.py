"""The routes, and who may call each."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokometer_exporter.access import Access
from tokometer_exporter.guard import guard
from tokometer_exporter.history.recorder import History
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.routes import (
    CountResponses,
    page_routes,
)

from ..errors import QUOTED_CHARACTERS, RequestError, drop_traceback
from ..serving.service import Service
from ..settings import Settings
from .caller import Resources, TrackCallers
from .catalog import Catalog
from .generate import LocalRoutes
from .monitoring import monitoring_routes
from .ollama_missing import missing_ollama_routes
from .openai_responses import stored_response_routes
from .protocols import protocol_of
from .respond import error_response
from .store import Store
from .unread import DiscardUnreadBody


def create_app(service: Service, access: Access, history: History | None = None) -> Starlette:
    catalog = Catalog(service, access)
    store = Store(service.settings.max_stored_bytes, access.key_names)
    need_a_key = [
        Route("/v1/models", catalog.models),
        Route("/v1/models/{name:path}", catalog.model),
        Route("/models", catalog.models),
        Route("/models/{name:path}", catalog.model),
        Route("/tokenize", catalog.tokenize, methods=["POST"]),
        Route("/detokenize", catalog.detokenize, methods=["POST"]),
        Route("/v1/messages/count_tokens", catalog.count_tokens, methods=["POST"]),
        Route("/api/tags", catalog.ollama_tags),
        Route("/api/ps", catalog.ollama_running),
        Route("/api/show", catalog.ollama_show, methods=["POST"]),
        *missing_ollama_routes(),
    ]
    public = [Route("/api/version", catalog.ollama_version), *page_routes(chat=True)]
    routes = [
        # These check access themselves, so that a refusal is booked and logged.
        *LocalRoutes(service, access, store).routes(),
        *stored_response_routes(store, access),
        *monitoring_routes(service, access, history),
        *guard(need_a_key, access.check_browser, access.check_key),
        *guard(public, access.check_browser),
    ]
    return assemble(routes, service.settings, service.ledger, access)


def assemble(routes: list[Route], settings: Settings, ledger: Ledger, access: Access) -> Starlette:
    """An application with the middleware and the error handling that every port of ours has."""
    resources = Resources(settings, keys=len(access.key_names) or 1)
    middleware = [
        Middleware(DiscardUnreadBody, settings.client_timeout),
        Middleware(CountResponses, ledger),
    ]
    if access.origins:
        cors = Middleware(
            CORSMiddleware,
            access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After", "X-Schema-Skipped"],
        )
        middleware.append(cors)
    middleware.append(Middleware(TrackCallers, resources))
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers={RequestError: refuse, HTTPException: refuse}
    )


async def refuse(request: Request, error: Exception) -> Response:
    drop_traceback(error)
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path[:QUOTED_CHARACTERS]}"
        code = "not_found" if error.status_code == 404 else "method_not_allowed"
        error = RequestError(message, None, code, error.status_code)
    assert isinstance(error, RequestError)
    return error_response(error, protocol_of(path).error_body)
