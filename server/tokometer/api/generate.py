"""The way of every generation request, whichever API carries it."""

import asyncio
import logging
import re
import secrets
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from ..errors import RequestError
from ..serving.service import RequestInfo, Service
from .access import Access
from .adapter import Adapter, Json
from .body import parse_json, read_body
from .respond import JobResponse, error_response, json_response

log = logging.getLogger("tokometer.api")

T = TypeVar("T")
INLINE_BYTES = 64 << 10  # larger bodies are parsed on a thread
REQUEST_ID = "tokometer.request_id"  # in the scope of a request that an entry point has forwarded
TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


def new_request_id(protocol: type[Adapter]) -> str:
    return protocol.id_prefix + secrets.token_hex(12)


async def parse(body: bytes, read: Callable[[Json], T]) -> T:
    if len(body) <= INLINE_BYTES:
        return read(parse_json(body))
    return await asyncio.to_thread(lambda: read(parse_json(body)))


async def read_request(request: Request, service: Service, read: Callable[[Json], T]) -> tuple[T, int]:
    """What `read` makes of the request's JSON, and the body's size."""
    body = await read_body(request, service.settings)
    return await parse(body, read), len(body)


async def generate(service: Service, access: Access, protocol: type[Adapter], request: Request) -> Response:
    trace = TRACEPARENT.match(request.headers.get("traceparent", ""))
    request_id = request.scope.get(REQUEST_ID) or new_request_id(protocol)
    info = RequestInfo(request_id, service.ledger.clock(), trace[1] if trace else None)
    try:
        access.check_browser(request.headers)
        info.key = access.check_key(request.headers)
        adapter, info.size = await read_request(request, service, lambda body: protocol(body, info.id))
        model = service.find(adapter.generation.model)
        info.model = adapter.model = model.name
        if answer := adapter.answer_at_once():
            if not model.books.loaded:
                model.wanted.set()
            return json_response(answer)
        adapter.job = await service.start(model, adapter.generation, info)
    except RequestError as error:
        service.book_refusal(info, error)
        return error_response(error, protocol.error_body, info.id)
    except Exception:
        log.exception("Cannot start request %s", info.id)
        service.book_failure(info)
        return error_response(
            RequestError("Internal error", None, "internal_error", 500), protocol.error_body, info.id
        )
    return JobResponse(adapter, service.settings)
