"""/v1/history and the routes under it."""

import sqlite3
import time
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ..responses import error_response, given_parameters, invalid_query, json_response
from .database import HistoryError
from .entries import EntriesQuery, Query, list_entries
from .recorder import History
from .report import ReportQuery, report
from .series import SeriesQuery, series

Q = TypeVar("Q", bound=Query)


def history_routes(history: History | None) -> list[Route]:
    def points(connection: sqlite3.Connection, query: SeriesQuery) -> dict[str, Any]:
        assert history  # or the route would not have asked
        return series(connection, query, history.retention, time.time())

    def totals(connection: sqlite3.Connection, query: ReportQuery) -> dict[str, Any]:
        return report(connection, query, time.time())

    return [
        _route("/v1/history", history, EntriesQuery, list_entries),
        _route("/v1/history/series", history, SeriesQuery, points),
        _route("/v1/history/report", history, ReportQuery, totals),
    ]


def _route(
    path: str, history: History | None, kind: type[Q], answer: Callable[[sqlite3.Connection, Q], Any]
) -> Route:
    async def endpoint(request: Request) -> Response:
        if not history:
            return error_response(404, "This server keeps no history (--history)", None, "history_off")
        try:
            query = kind.model_validate(given_parameters(request))
        except ValidationError as error:
            return invalid_query(error)
        if history.fault:  # the file would look whole, and lack the latest requests
            return _unavailable(history.fault)
        try:
            return json_response(await history.read(lambda connection: answer(connection, query)))
        except HistoryError as error:
            return _unavailable(str(error))

    return Route(path, endpoint)


def _unavailable(reason: str) -> Response:
    return error_response(503, f"The history cannot be used: {reason}", None, "history_unavailable")
