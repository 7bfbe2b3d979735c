"""Decides whether a request is taken, and drains the requests at shutdown."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from tokometer_exporter.account import Account
from tokometer_exporter.clients import Client
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import Trace
from tokometer_exporter.summary import Summary

from ..errors import not_ready, shutting_down
from ..generation import Capability, Chat, Generation
from ..heap import long_lived_objects
from ..pooling import PoolingRequest
from ..settings import Settings
from ..waiting import wait_until
from .abilities import check_able, naming_able_models
from .base_job import BaseJob
from .job import Job
from .lifecycle import State
from .pool import ModelPool
from .pooling_job import PoolingJob
from .supervisor import Supervisor
from .waiting_room import WaitingRoom

if TYPE_CHECKING:  # these import PyTorch and transformers, which takes seconds
    from .model import Model, ModelReader
    from .prepare import Preparer, TokenizerThread

T = TypeVar("T")
J = TypeVar("J", bound=BaseJob[Any])


@dataclass
class RequestInfo:
    """What is known of a request apart from what it asks for. It is filled in as the request is read."""

    id: str
    arrival: float  # on the ledger's clock
    trace: Trace | None = None
    key: str | None = None  # the name of its API key
    keys: int = 1  # how many API keys share the server
    cost: int = 0  # of its body, for a `Worker`
    model: str | None = None
    hold: Callable[[int], None] = lambda _: None  # counts more bytes as its body's, or raises a RequestError
    client: Client = field(default_factory=Client)

    def open_account(self, ledger: Ledger, model: str) -> Account:
        account = ledger.open(self.id, model, self.arrival, self.key, trace=self.trace, client=self.client)
        account.end_preparing(ledger.clock())
        return account


def create_reader(settings: Settings) -> "ModelReader":
    with long_lived_objects():
        from .model import ModelReader  # puts off PyTorch, so that /health answers while it is imported

    return ModelReader(settings)


class Service:
    """The models of one server, as the routes see them.

    `submit` and `submit_pooling` either refuse a request with a RequestError and book nothing, or return a
    job with an open account. They may be cancelled, and have then booked nothing either. Each model's
    `WaitingRoom` has its jobs, for the queue's limit and for the shutdown.
    """

    def __init__(self, settings: Settings, ledger: Ledger, pool: ModelPool | None = None) -> None:
        self.settings = settings
        self.ledger = ledger
        self.pool = pool or ModelPool(settings, ledger)
        self.started = asyncio.Event()
        self._draining = False
        self._rooms = {name: WaitingRoom(name, settings.max_queue, ledger) for name in settings.models}

    async def run(self) -> None:
        """Serve until cancelled. Raises StartupError if a model cannot be read, or the first not loaded."""
        reader = await asyncio.to_thread(create_reader, self.settings)
        await self.pool.run(reader, on_started=self.started.set)

    @property
    def accepts_requests(self) -> bool:
        """For any of its models."""
        supervisors = self.pool.supervisors.values()
        return not self._draining and any(each.state.accepts_requests for each in supervisors)

    def health(self) -> dict[str, Any]:
        supervisors = list(self.pool.supervisors.values())
        if self.accepts_requests:
            loading = {
                each.name: round(each.progress, 3) for each in supervisors if each.state is State.LOADING
            }
            return {"status": "ok", "loading": loading} if loading else {"status": "ok"}
        if self._draining:
            return {"status": "stopping"}
        downloading = [each for each in supervisors if each.state is State.DOWNLOADING]
        shown = (downloading or supervisors)[0]
        return {"status": shown.state.phase, "progress": round(shown.progress, 3)}

    def summaries(self) -> list[Summary]:
        return self.ledger.summaries()

    def check_available(self, supervisor: Supervisor) -> None:
        """Raises a 503 unless the model accepts requests."""
        if not self.accepts_requests:
            raise not_ready("The server", self.health()["status"])
        if not supervisor.state.accepts_requests:
            raise not_ready(supervisor.name, supervisor.state.phase)

    def preparer(self, supervisor: Supervisor) -> "Preparer":
        """Raises a 503 unless the model accepts requests."""
        self.check_available(supervisor)
        return supervisor.model.preparer

    async def use_tokenizer(
        self,
        supervisor: Supervisor,
        work: Callable[["TokenizerThread"], T],
        key: str | None,
        keys: int,
        cost: int,
    ) -> T:
        """For a request that generates nothing. It has a place in the model's queue meanwhile."""
        preparer = self.preparer(supervisor)
        with self._rooms[supervisor.name].place(key, keys):
            return await preparer.run(cost, work)

    async def tokenize_chat(
        self, supervisor: Supervisor, chat: Chat, key: str | None, keys: int, cost: int
    ) -> list[int]:
        """The tokens of its prompt. It has a place in the model's queue meanwhile."""
        model = self._model_for(supervisor, "completion")
        ctx = supervisor.ctx
        with self._rooms[supervisor.name].place(key, keys), naming_able_models(self.pool):
            chat = await self._read_images(model, chat, "messages", ctx, key)
            return await model.preparer.run(
                cost, lambda thread: thread.template.encode(chat, "messages", ctx)
            )

    async def submit(self, supervisor: Supervisor, generation: Generation, info: RequestInfo) -> Job:
        model = self._model_for(supervisor, "completion")
        assert model.constrainer
        ctx = supervisor.ctx
        limit = self.settings.max_reply_tokens
        with self._preparing_job(supervisor, info), naming_able_models(self.pool):
            if isinstance(generation.source, Chat):
                chat = await self._read_images(
                    model, generation.source, generation.source_field, ctx, info.key
                )
                generation = replace(generation, source=chat)
            prepared = await model.preparer.run(
                info.cost, lambda thread: model.preparer.prepare(thread, generation, ctx, limit)
            )
            info.hold(prepared.prompt_bytes)
            prepared = await model.constrainer.apply(prepared)
        return self._queue(supervisor, partial(Job, prepared), info)

    async def submit_pooling(
        self, supervisor: Supervisor, request: PoolingRequest, info: RequestInfo
    ) -> PoolingJob:
        model = self._model_for(supervisor, request.capability)
        pooling = model.pooling_preparer
        assert pooling
        ctx = supervisor.ctx
        with self._preparing_job(supervisor, info):
            prepared = await model.preparer.run(
                info.cost, lambda thread: pooling.prepare(thread.tokenizer, request, ctx)
            )
            info.hold(prepared.nbytes)
        return self._queue(supervisor, partial(PoolingJob, prepared), info)

    async def drain(self) -> None:
        """Refuse new requests, and give the others until the deadline."""
        self._draining = True
        await wait_until(
            lambda: not any(room.jobs for room in self._rooms.values()), self.settings.shutdown_timeout
        )
        self.fail_all()

    def fail_all(self) -> None:
        for supervisor in self.pool.supervisors.values():
            supervisor.fail_all(shutting_down())

    def _model_for(self, supervisor: Supervisor, capability: Capability) -> "Model":
        """Raises a 503 unless it accepts requests, and a 400 if it cannot do this."""
        self.check_available(supervisor)
        with naming_able_models(self.pool):
            check_able(supervisor, capability)
        return supervisor.model

    @contextmanager
    def _preparing_job(self, supervisor: Supervisor, info: RequestInfo) -> Iterator[None]:
        """Holds a place in the model's queue. Raises a 429."""
        with self._rooms[supervisor.name].place(info.key, info.keys):
            supervisor.expect_job()
            yield

    async def _read_images(self, model: "Model", chat: Chat, field: str, ctx: int, key: str | None) -> Chat:
        reader = model.image_reader
        return await reader.read(chat, field, ctx, self._cache_scope(key)) if reader else chat

    def _cache_scope(self, key: str | None) -> str:
        return key if key and not self.settings.share_prefix_cache else ""

    def _queue(self, supervisor: Supervisor, new_job: Callable[..., J], info: RequestInfo) -> J:
        self.check_available(supervisor)  # the engine may have stopped while the request was prepared
        room = self._rooms[supervisor.name]
        account = info.open_account(self.ledger, supervisor.name)
        job = new_job(account, self.ledger, self._cache_scope(info.key), on_end=room.remove)
        room.jobs[job] = info.key
        supervisor.accept(job)
        return job
