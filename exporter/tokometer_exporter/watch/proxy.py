"""Stands between clients and the engine, and books each generation request that passes."""

import asyncio
from dataclasses import dataclass, field, replace
from time import perf_counter as clock

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..access import Access
from ..clients import Client
from ..engines.engine import Engine, Status
from ..errors import CLIENT_LEFT, RequestError
from ..records import Finish, Refusal, Trace
from ..responses import error_json, json_response
from .ledger import WatchLedger, new_id
from .lookout import Lookout
from .relay import REDIRECT, Incoming, Relay
from .replies import Reply, reply_to
from .timing import timed
from .upstream import Upstream
from .usage import Order, UsageRemover

# A body past either limit passes unread, as it arrives. Its stream's usage is then not asked for.
MOST_READ_BYTES = 8 << 20
MOST_HELD_BYTES = 32 << 20  # of all open requests together

EXPECTED = (
    *("completed", "aborted", "failed", "refused", "slo_met", "slo_missed"),
    *("active", "seconds", "time_to_first_token"),
)
SERVER_ERROR = 500
REFUSALS = {  # the engine's statuses; any other server error is a failure
    401: "invalid_api_key",
    404: "model_not_found",
    408: "request_timeout",
    413: "body_too_large",
    429: "queue_full",
    503: "unavailable",
}


@dataclass
class Caller:
    """What is known of a generation request before its reply."""

    arrival: float
    client: Client
    trace: Trace | None
    own_id: str
    key: str | None = None
    order: Order = field(default_factory=lambda: Order(b""))

    def has_written(self, reply_id: str) -> bool:
        """vLLM makes its id of the client's own, which may be any text."""
        return any(own_id in reply_id for own_id in (self.own_id, self.order.own_id) if own_id)


async def expect_replies(ledger: WatchLedger, engine: Engine, status: Status) -> None:
    ledger.expect((*engine.tells, *EXPECTED), engine.timed_by)


class Proxy:
    """An ASGI application. Every request gets the server's access checks, and then goes to the engine.

    Each generation request is booked once, however it ends. Nothing of its headers or its text is logged.
    """

    def __init__(self, upstream: Upstream, lookout: Lookout, ledger: WatchLedger, access: Access) -> None:
        self._upstream = upstream
        self._lookout = lookout
        self._ledger = ledger
        self._access = access
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        reply = reply_to(scope["path"]) if scope["method"] == "POST" else None
        trace = Trace.from_traceparent(headers.get("traceparent", ""))
        caller = Caller(clock(), Client.from_headers(headers), trace, headers.get("x-request-id", ""))
        incoming = Incoming(receive)
        relay = Relay(self._upstream, scope, incoming, send)
        try:
            self._access.check_browser(headers)
            caller.key = self._access.check_key(headers)
            self._upstream.check_target(scope)
            if reply:
                await self._generate(incoming, relay, reply, caller)
            else:
                await incoming.read_more()
                await relay.run()
        except ClientDisconnect:
            if reply:
                self._refuse(caller, CLIENT_LEFT, "client_closed")
        except RequestError as error:
            if reply:
                self._refuse(caller, error.status, error.code)
            await json_response(error_body(scope["path"], error), error.status)(scope, receive, send)

    async def _generate(self, incoming: Incoming, relay: Relay, reply: Reply, caller: Caller) -> None:
        try:
            await self._read_body(incoming)
            body = bytes(incoming.start) if incoming.ended.is_set() else b""
            order = caller.order = Order(body)
            await self._lookout.look_before(order.model)
            engine = self._lookout.engine
            asking = order.asking_for_usage(body) if reply.hides_usage and engine.needs_usage else None
            del body
            with self._ledger.in_flight_under(self._ledger.names.of_request(order.model)):
                try:
                    await relay.run(reply, asking, UsageRemover(engine.moves_to_usage) if asking else None)
                except asyncio.CancelledError:  # the shutdown's deadline
                    relay.broke_off = True
            self._book(relay, reply, engine, caller)
        finally:
            self._held_bytes -= len(incoming.start)

    async def _read_body(self, incoming: Incoming) -> None:
        """As much of it as there is room for."""
        while not incoming.ended.is_set():
            before = len(incoming.start)
            await incoming.read_more()
            self._held_bytes += len(incoming.start) - before
            if len(incoming.start) > MOST_READ_BYTES or self._held_bytes > MOST_HELD_BYTES:
                return

    def _book(self, relay: Relay, reply: Reply, engine: Engine, caller: Caller) -> None:
        status = relay.status or 0
        if REDIRECT <= status < SERVER_ERROR or status in REFUSALS:
            self._refuse(caller, status, REFUSALS.get(status, "other"))
        elif reply.generates:
            streamed = bool(relay.tap and relay.tap.streamed) and not caller.order.hides_reasoning
            request = replace(
                timed(reply, engine, caller.arrival, clock(), streamed),
                finish=finish_of(relay, reply),
                id=None if caller.has_written(reply.id or "") else reply.id,
                key=caller.key,
                client=caller.client,
                trace=caller.trace,
            )
            self._ledger.book(self._label(reply, caller.order.model), request)

    def _label(self, reply: Reply, asked_for: str | None) -> str:
        names = self._ledger.names
        if not reply.ended or reply.finish == "failed":
            return names.of_request(asked_for)
        names.note_served(asked_for)
        return names.of_reply(reply.model or asked_for)

    def _refuse(self, caller: Caller, status: int, code: str) -> None:
        model = self._ledger.names.of_request(caller.order.model)
        seconds = clock() - caller.arrival
        self._ledger.refuse(
            Refusal(
                new_id(), model, caller.key, status, code, None, seconds, caller.trace, client=caller.client
            )
        )


def finish_of(relay: Relay, reply: Reply) -> Finish | None:
    """A reply that had ended counts as that, whoever then closed the connection."""
    if reply.ended:
        return reply.finish
    if relay.client_left:
        return "aborted"
    cut_short = relay.tap and relay.tap.streamed and not relay.tap.gave_up and reply.events
    return "failed" if relay.broke_off or cut_short or (relay.status or 0) >= SERVER_ERROR else None


def error_body(path: str, error: RequestError) -> object:
    """In the shape of the API that was called."""
    body = error_json(error.status, error.message, error.param, error.code)
    if path.startswith("/api/"):
        return {"error": error.message}
    return {"type": "error", **body} if path.startswith("/v1/messages") else body
