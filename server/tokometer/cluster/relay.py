"""Copies one response from a replica to the client."""

import asyncio
import logging
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ..api.adapter import Adapter
from ..api.caller import caller_of
from ..api.generate import REQUEST_ID
from ..api.protocols import protocol_of
from ..api.respond import error_response
from ..api.sending import BODY
from ..errors import CLIENT_LEFT, RequestError
from ..waiting import awake_timeout
from .loan import Loan
from .messages import Call
from .totals import Forwarded
from .upstream import Upstream

log = logging.getLogger("tokometer.cluster")

FORWARDED_SCOPE = ("type", "http_version", "method", "scheme", "path", "query_string", "headers")


class Relay(Response):
    """Sends a request to a replica, and its response on to the client as it comes.

    A generation request has `forwarded`, and gets an outcome even if its replica dies or its client leaves.
    Unless it is going to be refused it also has an `adapter`, which can end a broken stream in the API's
    shape, and a `session`, by which the router keeps a conversation on one replica. What the replica
    stores goes into `loan` before the client gets the end of the response.
    """

    def __init__(
        self,
        upstream: Upstream,
        request: Request,
        body: bytes,
        forwarded: Forwarded | None = None,
        adapter: Adapter | None = None,
        session: str = "",
        loan: Loan | None = None,
    ) -> None:
        super().__init__()
        scope = {name: request.scope[name] for name in FORWARDED_SCOPE}
        if forwarded:
            scope[REQUEST_ID] = forwarded.id
        lent = loan.lent if loan else {}
        self._call = Call(scope, body, upstream.totals.cursors, streams=len(upstream.responses), lent=lent)
        self._caller = caller_of(request)
        self._loan = loan
        self._upstream = upstream
        self._totals = upstream.totals
        self._forwarded = forwarded
        self._adapter = adapter
        self._session = session
        self._begun = False  # the client has been sent something
        self._ended = False  # the request has its outcome
        self._failure: asyncio.Future[RequestError] = asyncio.Future()

    def fail(self, error: RequestError) -> None:
        if not self._ended:
            self._ended = True
            self._failure.set_result(error)
            if self._forwarded:
                self._totals.settle(self._forwarded, "failed")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self._upstream.replicas.options(
            method_name="respond", stream=True, session_id=self._session
        )
        parts: Any = respond.remote(self._call)
        copying = asyncio.create_task(self._copy(parts, send))
        endings: list[asyncio.Future[Any]] = [copying, self._caller.gone, self._failure]
        self._upstream.responses.add(self)
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._upstream.responses.remove(self)
            copying.cancel()
            if not self._ended or self._failure.done():
                parts.cancel()
            if not self._ended and self._forwarded:
                self._totals.abandon(self._forwarded)
            self._ended = True  # Ray will report the cancellation as an error, which is no failure
        if self._failure.done():
            await self._report(self._failure.result(), scope, receive, send)
        elif not self._begun:
            await Response(status_code=CLIENT_LEFT)(scope, receive, send)

    async def _copy(self, parts: Any, send: Send) -> None:
        try:
            async for part in parts:
                if self._forwarded:
                    self._forwarded.replica = part.replica
                if part.snapshot:
                    self._ended = True
                    self._totals.take(part.snapshot)
                if self._loan:
                    for name, record in part.records.items():
                        self._loan.put(name, record)
                for message in part.messages:
                    await self._pass_on(message, send)
        except (RayError, RayServeException) as error:
            if not self._ended:
                log.warning("Lost a response of a replica: %s", type(error).__name__)
            self.fail(RequestError("The replica stopped during this request", None, "replica_failed", 500))
        except OSError:  # TimeoutError among them: a client that stopped reading
            pass

    async def _pass_on(self, message: Message, send: Send) -> None:
        self._begun = True
        if self._adapter and message["type"] == BODY and message.get("more_body"):
            self._adapter.relayed(message["body"])
        async with awake_timeout(self._upstream.settings.client_timeout):
            await send(message)

    async def _report(self, error: RequestError, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._begun:
            request_id = self._forwarded.id if self._forwarded else None
            response = error_response(error, protocol_of(scope["path"]).error_body, request_id)
            await response(scope, receive, send)
        elif self._adapter:
            await send({"type": BODY, "body": "".join(self._adapter.failure(error)).encode()})
