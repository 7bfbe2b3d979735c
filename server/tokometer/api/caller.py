"""What a request holds while it is open, and how the server learns that its client has left."""

import asyncio
import io
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tokometer_exporter.responses import hang_up

from ..errors import CLIENT_LEFT, RequestError
from ..heap import Trimmer
from ..settings import Settings
from ..waiting import awake_timeout
from ..workers import Workers
from .body import measure_json, parse_json
from .budget import Budget, Claim

T = TypeVar("T")
CALLER = "tokometer.caller"  # in a request's scope
INLINE_COST = 4 << 10  # work up to this is done on the event loop
SMALL_BODY_BYTES = 64 << 10
# A body must grow by this much, or end, in each --client-timeout. So a trickle cannot hold memory for ever.
LEAST_PROGRESS_BYTES = 256 << 10
HELD_REPLIES = 4  # the log-probabilities of this many of the largest replies may wait to be sent
SMALL_REPLY_SCORES = 16 << 10
SCORE_BYTES = 128  # about what Python needs to hold one


class BodyError(RequestError):
    """The body was not taken: it is too large, it stopped arriving, there is no room, or the client left."""


def client_left() -> BodyError:
    return BodyError("The client left", None, "client_closed", CLIENT_LEFT)


class Resources:
    """The memory and the threads that the requests of one port share."""

    def __init__(self, settings: Settings, keys: int) -> None:
        self.trimmer = Trimmer()
        self.settings = settings
        self.keys = keys  # how many API keys share them
        self.bodies = Budget(settings.body_budget, SMALL_BODY_BYTES, keys, self.trimmer.freed)
        self.scores = Budget(
            HELD_REPLIES * settings.max_reply_tokens,
            SMALL_REPLY_SCORES,
            keys,
            on_release=lambda scores: self.trimmer.freed(scores * SCORE_BYTES),
        )
        self.readers = Workers("read")
        self.writers = Workers("write")


class Caller:
    """One open request's use of the `Resources`.

    Its body counts against their budget from the first byte to the end of the response, since what is parsed
    from it lives that long. `read_body` comes first, and then `parse` inside `while_present`.
    """

    def __init__(self, resources: Resources, receive: Receive) -> None:
        self.settings = resources.settings
        self.keys = resources.keys
        self.key: str | None = None  # the name of its API key
        self.scores = Claim(resources.scores)  # the log-probabilities that wait to be sent
        self.cost = 0  # of all that has been parsed, for a `Worker`
        self.grace_seconds = 0.0  # after a disconnect, before the client counts as gone
        self._body = Claim(resources.bodies)
        self._resources = resources
        self._receive = receive
        self._gone: asyncio.Task[None] | None = None

    @property
    def gone(self) -> asyncio.Task[None]:
        """Ends when the client leaves. It discards any of the body that has not been read."""
        if not self._gone:
            self._gone = asyncio.create_task(self._leave())
        return self._gone

    async def read_body(self, request: Request, key: str | None) -> bytes:
        """Raises a BodyError, at once if the Content-Length shows that it would."""
        self.key = self._body.key = self.scores.key = key
        declared = request.headers.get("content-length", "")
        if declared.isdecimal():
            self._check_length(int(declared))
            self._check_room(int(declared))
        try:
            body = await self._receive_body(request)
        except BodyError:
            self._body.release()  # the refusal may have to wait for the rest of the body
            raise
        self._body.began_small = len(body) <= SMALL_BODY_BYTES
        return body

    async def parse(self, body: bytes, read: Callable[[dict[str, Any]], T]) -> T:
        """What `read` makes of the body's JSON."""
        size = await self._run(self._resources.readers, len(body), lambda: measure_json(body))
        self.hold(size.parsed_bytes)
        self.cost += size.cost
        return await self._run(self._resources.readers, size.cost, lambda: read(parse_json(body, size)))

    async def write(self, cost: int, call: Callable[[], T]) -> T:
        """Make a part of the response, off the event loop unless it is cheap."""
        return await self._run(self._resources.writers, cost, call)

    def hold(self, nbytes: int) -> None:
        """Count this as part of the body, or raise a BodyError."""
        self._check_room(nbytes)
        self._body.add(nbytes)

    @asynccontextmanager
    async def while_present(self) -> AsyncIterator[None]:
        """If the client leaves, whatever the block waits for is cancelled, and a BodyError is raised."""
        inside = True

        def interrupt(_: object) -> None:
            if inside:  # a callback that is already scheduled cannot be removed
                timeout.reschedule(0)

        try:
            async with asyncio.timeout(None) as timeout:
                self.gone.add_done_callback(interrupt)
                try:
                    yield
                finally:
                    inside = False
        except TimeoutError:
            if timeout.expired():
                raise client_left() from None
            raise

    def close(self) -> None:
        if self._gone:
            self._gone.cancel()
        self._body.release()
        self.scores.release()

    async def _leave(self) -> None:
        await hang_up(self._receive)
        if self.grace_seconds:
            await asyncio.sleep(self.grace_seconds)

    @staticmethod
    async def _run(workers: Workers, cost: int, call: Callable[[], T]) -> T:
        return call() if cost <= INLINE_COST else await workers.run(cost, call)

    async def _receive_body(self, request: Request) -> bytes:
        with io.BytesIO() as body:
            try:
                async with aclosing(request.stream()) as chunks:
                    ended = False
                    while not ended:
                        async with awake_timeout(self.settings.client_timeout):
                            ended = await self._receive_some(chunks, body)
            except ClientDisconnect:
                raise client_left() from None
            except TimeoutError:
                message = "The body stopped arriving, or came too slowly (--client-timeout)"
                raise BodyError(message, None, "request_timeout", 408) from None
            return body.getvalue()

    async def _receive_some(self, chunks: AsyncIterator[bytes], body: io.BytesIO) -> bool:
        """Says whether the body has ended."""
        enough = body.tell() + LEAST_PROGRESS_BYTES
        async for chunk in chunks:
            self._check_length(body.tell() + len(chunk))
            self.hold(len(chunk))
            body.write(chunk)
            if body.tell() >= enough:
                return False
        return True

    def _check_length(self, length: int) -> None:
        limit = self.settings.max_body_bytes
        if length > limit:
            raise BodyError(f"The body is over {limit} bytes (--max-body-bytes)", None, "body_too_large", 413)

    def _check_room(self, nbytes: int) -> None:
        if nbytes and not self._body.has_room(nbytes):
            limit = self._body.budget.capacity
            message = f"Other requests fill the {limit} bytes for bodies (--max-total-body-bytes)"
            raise BodyError(message, None, "bodies_full", 429)


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope[CALLER]
    return caller


class TrackCallers:
    """Gives each request a `Caller`, and closes it however the request ends."""

    def __init__(self, app: ASGIApp, resources: Resources) -> None:
        self._app = app
        self._resources = resources

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = scope[CALLER] = Caller(self._resources, receive)
        try:
            await self._app(scope, receive, send)
        finally:
            caller.close()
