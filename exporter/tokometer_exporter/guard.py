"""Puts access checks in front of routes."""

from collections.abc import Callable, Iterable

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

Check = Callable[[Headers], object]  # raises a RequestError


def guard(routes: Iterable[Route], *checks: Check) -> list[Route]:
    """The same routes, each of which first runs the checks."""

    def guarded(route: Route) -> Route:
        async def endpoint(request: Request) -> Response:
            for check in checks:
                check(request.headers)
            response: Response = await route.endpoint(request)
            return response

        return Route(route.path, endpoint, methods=route.methods)

    return [guarded(route) for route in routes]
