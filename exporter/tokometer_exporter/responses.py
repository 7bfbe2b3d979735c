"""JSON responses, in the forms that the monitoring routes share with a server's own."""

import json
from typing import Any

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive

RETRY_AFTER_SECONDS = "1"
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
PROBLEMS = {"extra_forbidden": "there is no such parameter"}  # where pydantic's words would puzzle


def to_json(value: Any) -> str:
    """ASCII only: some clients split a stream's lines at U+2028 and the like."""
    return json.dumps(value, separators=(",", ":"))


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def error_json(status: int, message: str, param: str | None, code: str) -> dict[str, Any]:
    """An error in OpenAI's shape."""
    kind = "server_error" if status >= 500 else ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(status: int, message: str, param: str | None, code: str) -> Response:
    return json_response(error_json(status, message, param, code), status)


def given_parameters(request: Request) -> dict[str, str]:
    """An empty one counts as left out."""
    return {name: value for name, value in request.query_params.items() if value}


def invalid_query(error: ValidationError) -> Response:
    fault = error.errors()[0]
    name = str(fault["loc"][0])
    problem = PROBLEMS.get(fault["type"], fault["msg"].removeprefix("Value error, "))
    return error_response(400, f"{name}: {problem}", name, "invalid_value")


async def hang_up(receive: Receive) -> None:
    """A disconnect cancels no handler and fails no send: only receive() tells of it."""
    while (await receive())["type"] != "http.disconnect":
        pass
