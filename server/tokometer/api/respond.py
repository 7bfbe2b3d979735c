"""Sends JSON, errors and a job's events to a client."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokometer_exporter.responses import RETRY_AFTER_SECONDS, json_response

from ..errors import CLIENT_LEFT, RequestError
from ..json_size import VALUE_COST
from ..serving.base_job import BaseJob
from ..waiting import Countdown
from .adapter import Adapter, BaseAdapter, Events, Json, Pieces
from .backlog import Backlog
from .caller import Caller
from .sending import CHUNK_BYTES, Sender, sending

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


def unanswered_response(job: BaseJob[Any], adapter: BaseAdapter) -> Response | None:
    """For a job that has ended without a result."""
    if job.aborted:
        return Response(status_code=CLIENT_LEFT)
    return error_response(job.error, adapter.error_body, adapter.id) if job.error else None


class JobResponse(Response):
    """Sends a job's events, whole or as a stream. Whatever ends this response early also aborts the job.

    Many events at once, from a whole reply or a slow reader, are handed to the adapter off the event loop.
    """

    def __init__(self, adapter: Adapter, caller: Caller) -> None:
        super().__init__()
        self._adapter = adapter
        self._job = adapter.job
        self._caller = caller
        self._backlog = Backlog(adapter.job, caller.scores)
        # A stream that wakes to no events sends a heartbeat.
        self._silence = Countdown(caller.settings.heartbeat, adapter.job.news.set)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._caller.gone.add_done_callback(lambda _: self._job.abort())
        try:
            with suppress(OSError):  # TimeoutError among them: a client that stopped reading
                if self._adapter.generation.stream:
                    async with sending(self._caller, scope, send) as sender:
                        await self._stream(sender)
                else:
                    await self._whole(scope, receive, send)
        finally:
            self._silence.stop()
            self._job.abort()
            self._job.take_events()  # a job and its choices form a cycle, which is freed only later

    def _job_headers(self) -> dict[str, str]:
        headers = {"X-Request-Id": self._adapter.id}
        if skipped := self._job.prepared.skipped_schema_parts:
            headers[SKIPPED_HEADER] = skipped_header(skipped)
        return headers

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        adapter, job, backlog = self._adapter, self._job, self._backlog
        backlog.refill()
        while not job.ended.is_set():
            await job.news.wait()
            backlog.refill()
        if response := unanswered_response(job, adapter):
            await response(scope, receive, send)
        else:
            cost = backlog.weight * VALUE_COST
            value = await self._caller.write(cost, partial(adapter.whole, backlog.take_all()))
            await self._store()
            async with sending(self._caller, scope, send) as sender:
                await sender.send_json(value, self._job_headers())

    async def _stream(self, sender: Sender) -> None:
        adapter, job, backlog = self._adapter, self._job, self._backlog
        headers = {
            "Content-Type": adapter.stream_type,
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",  # nginx would hold the events back
        }
        await sender.start(headers | self._job_headers())
        await sender.write_text(adapter.opening())
        while True:
            if not backlog:
                self._silence.start()
                await job.news.wait()
                self._silence.pause()
            backlog.refill()
            if job.aborted:
                return None
            events = backlog.take_batch()
            if job.ended.is_set() and not backlog:
                return await self._end_stream(sender, events)
            if backlog:  # it takes turns with the other large responses
                text = await self._caller.write(CHUNK_BYTES, partial(adapter.stream, events, last=False))
            elif events:
                text = adapter.stream(events, last=False)
            else:
                text = adapter.heartbeat()
            await sender.write_text(text)
            if not adapter.keeps_events:
                backlog.release(events)

    async def _end_stream(self, sender: Sender, events: Events) -> None:
        adapter = self._adapter
        text: Pieces
        if error := self._job.error:
            text = chain(adapter.stream(events, last=False), adapter.failure(error))
        else:
            text = adapter.stream(events, last=True)
            await self._store()
        await sender.write_text(text, last=True)

    async def _store(self) -> None:
        cost = self._caller.cost + self._backlog.total_weight * VALUE_COST
        await self._adapter.store(partial(self._caller.write, cost))
