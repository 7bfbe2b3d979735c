"""Sends JSON, errors and a job's events to a client."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokometer_exporter.responses import RETRY_AFTER_SECONDS, json_response

from ..errors import CLIENT_LEFT, RequestError
from ..settings import Settings
from .adapter import Adapter, Json

SKIPPED_HEADER = "X-Schema-Skipped"
SKIPPED_BYTES = 2048  # nginx allows a response 4 KB of headers
PATH_BYTES = 512


def skipped_header(paths: Sequence[str]) -> str:
    """The paths, percent-encoded and between commas. Those that do not fit are counted at the end."""
    named: list[str] = []
    size = 0
    for path in paths:
        text = quote(path, safe="#/$", errors="replace")
        if len(text) > PATH_BYTES:  # its end names the keyword
            text = f"{text[: PATH_BYTES // 2]}...{text[-PATH_BYTES // 2 :]}"
        size += len(f"{text}, ")
        if size > SKIPPED_BYTES:
            named.append(f"and {len(paths) - len(named)} more")
            break
        named.append(text)
    return ", ".join(named)


def error_response(
    error: RequestError, shape: Callable[[RequestError], Json], request_id: str | None = None
) -> Response:
    headers = {"X-Request-Id": request_id} if request_id else {}
    if error.status in (429, 503):
        headers["Retry-After"] = RETRY_AFTER_SECONDS
    if error.status == 408:
        headers["Connection"] = "close"
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return json_response(shape(error), error.status, headers)


async def hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class JobResponse(Response):
    """Sends a job's events, whole or as a stream. Whatever ends this response early also aborts the job."""

    def __init__(self, adapter: Adapter, settings: Settings) -> None:
        super().__init__()
        self._adapter = adapter
        self._job = adapter.job
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A disconnect cancels no handler and fails no send: only receive() tells of it.
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            with suppress(OSError):  # TimeoutError among them: a client that stopped reading
                if self._adapter.generation.stream:
                    await self._stream(send)
                else:
                    await self._whole(scope, receive, send)
        finally:
            watcher.cancel()
            self._job.abort()

    def _job_headers(self) -> dict[str, str]:
        headers = {"X-Request-Id": self._adapter.id}
        if skipped := self._job.prepared.skipped_schema_parts:
            headers[SKIPPED_HEADER] = skipped_header(skipped)
        return headers

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        await hang_up(receive)
        self._job.abort()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        adapter, job = self._adapter, self._job
        await job.ended.wait()
        if job.aborted:
            response = Response(status_code=CLIENT_LEFT)
        elif job.error:
            response = error_response(job.error, adapter.error_body, adapter.id)
        else:
            response = json_response(adapter.whole(job.take_events()), headers=self._job_headers())
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        adapter, job = self._adapter, self._job

        async def write(text: str, more: bool = True) -> None:
            async with asyncio.timeout(self._settings.client_timeout):
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        headers = {
            b"content-type": adapter.stream_type.encode(),
            b"cache-control": b"no-cache",
            b"x-accel-buffering": b"no",  # nginx would hold the events back
        }
        headers |= {name.lower().encode(): value.encode() for name, value in self._job_headers().items()}
        await send({"type": "http.response.start", "status": 200, "headers": list(headers.items())})
        await write(adapter.opening())
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.heartbeat):
                    await job.news.wait()
            events = job.take_events()
            if job.aborted:
                return None
            if job.error:
                return await write(
                    adapter.stream(events, last=False) + adapter.failure(job.error), more=False
                )
            if job.ended.is_set():
                return await write(adapter.stream(events, last=True), more=False)
            await write(adapter.stream(events, last=False) if events else adapter.heartbeat())
