"""Where `tokometer report` and `tokometer explain` get their answers: from a server, or from a file."""

import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

import click
import httpx

from ..history.database import HistoryError, reading
from ..history.entries import find_entry
from ..history.opening import history_path
from ..history.report import ReportQuery, report
from ..lookup import explained_fields
from ..printing import printable
from .local import Local
from .polling import HINTS, Unreachable, open_client, stats_url

T = TypeVar("T")
Json = dict[str, Any]

PATH_STARTS = ("/", ".", "~")
FILE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
ANSWER_SECONDS = 30
OLDER_SERVER = "it is no Tokometer, or one from before the history"


class Source(Protocol):
    """Both methods raise click.ClickException."""

    def report(self, by: str, days: int | None, model: str | None) -> Json: ...

    def entry(self, request_id: str) -> Json: ...


class FileSource:
    def __init__(self, path: Path) -> None:
        self._path = path

    def report(self, by: str, days: int | None, model: str | None) -> Json:
        query = ReportQuery.model_validate({"by": by, "days": days, "model": model})
        return self._read(lambda connection: report(connection, query, time.time()))

    def entry(self, request_id: str) -> Json:
        if request := self._read(lambda connection: find_entry(connection, request_id)):
            return explained_fields(request)
        raise click.ClickException(f"No request in {self._path} has this id")

    def _read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with reading(self._path) as connection:
                return query(connection)
        except HistoryError as error:
            raise click.ClickException(f"Cannot read {self._path}: {error}") from error


class ServerSource:
    def __init__(self, stats: httpx.URL, token: str) -> None:
        self._stats = stats
        self._token = token

    def report(self, by: str, days: int | None, model: str | None) -> Json:
        parameters = {"by": by, "days": str(days or ""), "model": model or ""}
        return self._get(self._stats.join("history/report").copy_with(params=parameters), expected="rows")

    def entry(self, request_id: str) -> Json:
        return self._get(self._stats.join(f"requests/{quote(request_id, safe='')}"), expected="explanation")

    def _get(self, url: httpx.URL, expected: str) -> Json:
        server = url.netloc.decode()
        try:
            with open_client(url, self._token) as client:
                response = client.get(url, timeout=ANSWER_SECONDS)
        except httpx.ReadTimeout as error:
            raise click.ClickException(f"{server} gave no answer in {ANSWER_SECONDS} s") from error
        except httpx.RequestError as error:
            raise Unreachable(f"Cannot reach {server}: {error}") from error
        try:
            body: Json = response.json()
            if response.is_success and expected in body:
                return body
            reason = printable(body["error"]["message"])
        except (ValueError, KeyError, TypeError):
            reason = OLDER_SERVER
        hint = HINTS.get(response.status_code, "")
        raise click.ClickException(f"{server} answers {response.status_code}: {reason}{hint}")


class LocalSource:
    """The server on this machine, which also knows the requests in flight, or else the file that it left."""

    def __init__(self, server: ServerSource, local: Local) -> None:
        self._server = server
        self._local = local

    def report(self, by: str, days: int | None, model: str | None) -> Json:
        return self._ask(lambda source: source.report(by, days, model))

    def entry(self, request_id: str) -> Json:
        return self._ask(lambda source: source.entry(request_id))

    def _ask(self, question: Callable[[Source], Json]) -> Json:
        try:
            return question(self._server)
        except Unreachable as unreachable:
            try:
                path = history_path(usual_name=self._local.history)
            except HistoryError:
                raise unreachable from None
            click.echo(f"No server is at {self._local.url}, so this reads {path}", err=True)
            return question(FileSource(path))


def is_file(given: str) -> bool:
    looks_like_one = given.startswith(PATH_STARTS) or given.endswith(FILE_SUFFIXES)
    return "://" not in given and (looks_like_one or os.path.lexists(given))


def source_of(given: str | None, token: str, local: Local) -> Source:
    if given and is_file(given):
        return FileSource(history_path(given))
    address = stats_url(given or local.url)
    if address is None:
        raise click.BadParameter(f"expected a file, or an address such as {local.url}", param_hint="URL|FILE")
    server = ServerSource(address, token)
    return server if given else LocalSource(server, local)
