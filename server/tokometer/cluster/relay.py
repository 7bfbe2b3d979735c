"""Copies one response from a replica to the client."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..api.adapter import Adapter
from ..api.app import protocol_of
from ..api.respond import error_response, hang_up
from ..errors import RequestError
from .messages import Call
from .tally import Forwarded, Tally

log = logging.getLogger("tokometer.cluster")


@dataclass
class Route:
    """What every relay of an entry point shares."""

    replicas: DeploymentHandle[Any]
    tally: Tally
    client_timeout: float
    relays: set["Relay"]


class Relay(Response):
    """`request` and `adapter` are those of a generation. One that will be refused has no adapter."""

    def __init__(
        self,
        route: Route,
        call: Call,
        request: Forwarded | None = None,
        adapter: Adapter | None = None,
        conversation: str = "",
    ) -> None:
        super().__init__()
        self._route = route
        self._call = call
        self._request = request
        self._adapter = adapter
        self._conversation = conversation
        self._begun = self._ended = False
        self._failure: asyncio.Future[RequestError] = asyncio.Future()

    def fail(self, error: RequestError) -> None:
        if not self._ended:
            self._ended = True
            self._failure.set_result(error)
            if self._request:
                self._route.tally.settle(self._request, "failed")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        options = self._route.replicas.options(
            method_name="respond", stream=True, session_id=self._conversation
        )
        parts: Any = options.remote(self._call)
        copying, leaving = asyncio.create_task(self._copy(parts, send)), asyncio.create_task(hang_up(receive))
        endings: list[asyncio.Future[Any]] = [copying, leaving, self._failure]
        self._route.relays.add(self)
        try:
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._route.relays.remove(self)
            copying.cancel()
            leaving.cancel()
            if not self._ended or self._failure.done():
                parts.cancel()
            if not self._ended and self._request:
                self._route.tally.abandon(self._request)
            self._ended = True  # Ray will report the cancellation as an error, which is no failure
        if self._failure.done():
            await self._report(self._failure.result(), scope, receive, send)
        elif not self._begun:
            await Response(status_code=499)(scope, receive, send)

    async def _copy(self, parts: Any, send: Send) -> None:
        try:
            async for part in parts:
                if self._request:
                    self._request.replica = part.replica
                if part.snapshot:
                    self._ended = True
                    self._route.tally.take(part.snapshot)
                for message in part.messages:
                    self._begun = True
                    async with asyncio.timeout(self._route.client_timeout):
                        await send(message)
        except (RayError, RayServeException) as error:
            if not self._ended:
                log.warning("Lost a response of a replica: %s", type(error).__name__)
            self.fail(RequestError("The replica stopped during this request", None, "replica_failed", 500))
        except OSError:  # TimeoutError among them: a client that stopped reading
            pass

    async def _report(self, error: RequestError, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._begun:
            request_id = self._request.id if self._request else None
            await error_response(error, protocol_of(scope["path"]).error_body, request_id)(
                scope, receive, send
            )
        elif self._adapter:
            await send({"type": "http.response.body", "body": self._adapter.failure(error).encode()})
