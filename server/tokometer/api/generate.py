"""The way of every request for a model's work, whichever API carries it and wherever its model runs."""

import logging
import secrets
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokometer_exporter.access import Access
from tokometer_exporter.clients import Client
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import Refusal, Trace
from tokometer_exporter.responses import json_response

from ..errors import RequestError, drop_traceback, internal_error
from ..serving.names import ModelNames
from ..serving.service import RequestInfo, Service
from ..settings import Settings
from .adapter import Adapter, BaseAdapter, Json
from .caller import caller_of
from .pooling import PoolingAdapter, PoolingResponse
from .protocols import PROTOCOLS
from .respond import JobResponse, error_response
from .store import Records, Store

log = logging.getLogger("tokometer.api")

ID_BYTES = 12
REQUEST_ID = "tokometer.request_id"  # in the scope of a request that an entry point has forwarded
RECORDS = "tokometer.records"  # there too: what stands in for the entry point's store


@dataclass
class Incoming:
    """A request, as far as it has been read."""

    http: Request
    protocol: type[BaseAdapter]
    info: RequestInfo
    body: bytes = b""  # that of a caller without access is never read
    records: Records | None = None  # those of the caller's key


class GenerationRoutes(ABC):
    """Takes a request through the access checks, its adapter and the resolver of names, to `answer`.

    Any exception on the way, or from `answer`, goes to `reject`. So every request gets one outcome and a
    response in its API's shape, even one whose client leaves on the way. A single server and an entry point
    differ only in those two methods, `records_of` and `default_model`.
    """

    def __init__(self, settings: Settings, access: Access, names: ModelNames, ledger: Ledger) -> None:
        self._settings = settings
        self._access = access
        self._names = names
        self._ledger = ledger

    def routes(self) -> list[Route]:
        return [Route(path, partial(self.handle, protocol), methods=["POST"]) for path, protocol in PROTOCOLS]

    async def handle(self, protocol: type[BaseAdapter], request: Request) -> Response:
        request_id = request.scope.get(REQUEST_ID) or protocol.id_prefix + secrets.token_hex(ID_BYTES)
        caller = caller_of(request)
        info = RequestInfo(
            request_id,
            arrival=self._ledger.clock(),
            trace=Trace.from_traceparent(request.headers.get("traceparent", "")),
            keys=caller.keys,
            hold=caller.hold,
            client=Client.from_headers(request.headers),
        )
        incoming = Incoming(request, protocol, info)
        try:
            self._access.check_browser(request.headers)
            info.key = self._access.check_key(request.headers)
            incoming.body = await caller.read_body(request, info.key)
            async with caller.while_present():
                adapter = await caller.parse(incoming.body, partial(self._read, incoming))
                adapter.model = self._names.match(adapter.asked_model or self.default_model(adapter))
                info.model = self._names.resolve(adapter.model)
                incoming.records = self.records_of(incoming)
                room = self._settings.max_body_bytes - len(incoming.body)
                await adapter.recall(incoming.records, room, caller)
                info.cost = caller.cost
                return await self.answer(incoming, adapter)
        except Exception as error:
            response = self.reject(incoming, error)
            drop_traceback(error)
            return response

    def default_model(self, adapter: BaseAdapter) -> str | None:
        """For a request that names none. None leaves it to the resolver of names."""
        return None

    @abstractmethod
    def records_of(self, incoming: Incoming) -> Records:
        """The stored responses that this caller may use."""

    @abstractmethod
    async def answer(self, incoming: Incoming, adapter: BaseAdapter) -> Response: ...

    def reject(self, incoming: Incoming, error: Exception) -> Response:
        """Book a request that was never queued: a RequestError as refused, and a fault of ours as failed."""
        info = incoming.info
        if isinstance(error, RequestError):
            self._book_refusal(info, error)
            return error_response(error, incoming.protocol.error_body, info.id)
        log.error("Cannot start request %s", info.id, exc_info=error)
        self._book_failure(info)
        return error_response(internal_error(), incoming.protocol.error_body, info.id)

    def _read(self, incoming: Incoming, fields: Json) -> BaseAdapter:
        """The model is noted first, so that a refusal for any other field can name it."""
        if isinstance(asked := fields.get("model"), str):
            with suppress(RequestError):
                incoming.info.model = self._names.resolve(asked)
        return incoming.protocol(fields, incoming.info.id)

    def _book_refusal(self, info: RequestInfo, error: RequestError) -> None:
        model = info.model or self._ledger.default_model
        seconds = self._ledger.clock() - info.arrival
        refusal = Refusal(
            info.id,
            model,
            info.key,
            error.status,
            error.code,
            seconds=seconds,
            trace=info.trace,
            param=error.logged_param,
            client=info.client,
        )
        self._ledger.refuse(refusal)

    def _book_failure(self, info: RequestInfo) -> None:
        account = info.open_account(self._ledger, info.model or self._names.first)
        self._ledger.close(account, self._ledger.clock(), "failed")


class LocalRoutes(GenerationRoutes):
    """Answers with this process's own models."""

    def __init__(self, service: Service, access: Access, store: Store) -> None:
        super().__init__(service.settings, access, service.pool.names, service.ledger)
        self._service = service
        self._store = store

    def default_model(self, adapter: BaseAdapter) -> str | None:
        return self._service.pool.first_able_to(adapter.capability)

    def records_of(self, incoming: Incoming) -> Records:
        borrowed: Records | None = incoming.http.scope.get(RECORDS)
        return borrowed or self._store.shelf(incoming.info.key)

    async def answer(self, incoming: Incoming, adapter: BaseAdapter) -> Response:
        incoming.body = b""  # or it would stay in memory while the request waits to be tokenised
        supervisor = self._service.pool.find(adapter.model)
        if answer := adapter.answer_at_once():
            if adapter.only_unloads:
                supervisor.ask_to_unload()
            else:
                supervisor.ask_to_load(adapter.keep_alive)
            return json_response(answer)
        caller = caller_of(incoming.http)
        if isinstance(adapter, PoolingAdapter):
            adapter.job = await self._service.submit_pooling(supervisor, adapter.request, incoming.info)
            return PoolingResponse(adapter, caller)
        assert isinstance(adapter, Adapter)
        adapter.job = await self._service.submit(supervisor, adapter.generation, incoming.info)
        return JobResponse(adapter, caller)
