"""GET and DELETE /v1/responses/{id}"""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokometer_exporter.access import Access
from tokometer_exporter.responses import json_response

from ...errors import RequestError
from ..caller import caller_of
from ..sending import LargeJsonResponse
from ..store import Store
from .stored import WHY_NOT_FOUND, find, forget, quoted

PATHS = ("/v1/responses/{id}", "/responses/{id}")


def not_found(response_id: str) -> RequestError:
    message = f"Response with id {quoted(response_id)} not found. {WHY_NOT_FOUND}"
    return RequestError(message, None, "not_found", 404)


def stored_response_routes(store: Store, access: Access) -> list[Route]:
    """They check access themselves, since the key decides whose responses are seen."""

    async def endpoint(request: Request) -> Response:
        access.check_browser(request.headers)
        shelf = store.shelf(access.check_key(request.headers))
        response_id = request.path_params["id"]
        if request.method == "DELETE":
            if not forget(shelf, response_id):
                raise not_found(response_id)
            return json_response({"id": response_id, "object": "response.deleted", "deleted": True})
        if request.query_params.get("stream", "").lower() == "true":
            message = "stream: a stored response cannot be streamed again; ask for it whole"
            raise RequestError(message, "stream", "unsupported_value")
        if response := find(shelf, response_id):
            return LargeJsonResponse(caller_of(request), response)
        raise not_found(response_id)

    return [Route(path, endpoint, methods=["GET", "DELETE"]) for path in PATHS]
