"""Finds a request's model, decides whether the request is taken, and starts it."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokometer_exporter.ledger import Ledger, Objectives
from tokometer_exporter.work import Refusal

from ..engine.turnstile import Turnstile
from ..errors import RequestError
from ..generation import Generation
from ..settings import Settings
from .job import Job
from .model import ServedModel
from .residents import Residents

if TYPE_CHECKING:
    from .prepare import Preparer

SHUTTING_DOWN = "The server is shutting down"


def unavailable(message: str) -> RequestError:
    return RequestError(message, None, "unavailable", 503)


async def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110 (once, at exit)
        await asyncio.sleep(0.05)


@dataclass
class RequestInfo:
    """What is known of a request apart from what it asks for."""

    id: str
    arrival: float
    trace_id: str | None = None
    key: str | None = None
    size: int = 0
    model: str | None = None


class Service:
    def __init__(self, settings: Settings, key_names: Iterable[str]) -> None:
        ledger = Ledger(settings.models, key_names, Objectives(settings.slo_ttft, settings.slo_token_gap))
        self.settings = settings
        self.ledger = ledger
        self.started = asyncio.Event()
        self.draining = False
        self._preparing = 0
        residents = Residents(settings.memory)
        turnstile = Turnstile.create() if len(settings.models) > 1 else Turnstile()
        residents.models += [
            ServedModel(name, settings, ledger, residents, turnstile) for name in settings.models
        ]
        self.models = residents.models

    async def run(self) -> None:
        """Serve until cancelled. Raises StartupError if a model cannot be read, or the first not loaded."""
        try:
            for model in self.models:
                await asyncio.to_thread(model.read)
            await self.models[0].load()
            for model in self.models:
                model.books.ready = True
            self.started.set()
            await asyncio.gather(*(model.run() for model in self.models))
        finally:
            await asyncio.gather(*(model.unload() for model in self.models))

    def engine_pids(self) -> list[int]:
        return [model.engine_pid for model in self.models if model.engine_pid]

    def health(self) -> dict[str, object]:
        if self.draining:
            return {"status": "stopping"}
        if any(model.books.ready for model in self.models):
            return {"status": "ok"}
        model = next((model for model in self.models if model.phase == "downloading"), self.models[0])
        return {"status": model.phase, "progress": round(model.progress, 3)}

    def find(self, name: str | None) -> ServedModel:
        """A sole model answers to any name, and the first of several to none. Raises a 404."""
        if not name or len(self.models) == 1:
            return self.models[0]
        models = {model.name: model for model in self.models}
        if model := models.get(name) or models.get(name.removesuffix(":latest")):  # Ollama's clients add it
            return model
        raise RequestError(
            f"The model {name[:200]!r} is not served here. The models are: {', '.join(models)}",
            "model",
            "model_not_found",
            404,
        )

    def preparer(self, model: ServedModel) -> "Preparer":
        """Raises a 503 unless a request could be queued now."""
        if (status := self.health()["status"]) != "ok":
            raise unavailable(f"The server is {status}; try again shortly")
        if not model.books.ready:
            raise unavailable(f"{model.name} is {model.phase}; try again shortly")
        return model.preparer

    async def start(self, model: ServedModel, generation: Generation, info: RequestInfo) -> Job:
        preparer, ctx, limit = self.preparer(model), model.ctx, self.settings.max_queue
        if self._preparing + model.books.waiting >= limit:
            raise RequestError(
                f"The queue is full at {limit} requests (--max-queue)", None, "queue_full", 429
            )
        self._preparing += 1
        try:
            prepared = await preparer.run(info.size, lambda thread: preparer.prepare(thread, generation, ctx))
        finally:
            self._preparing -= 1
        self.preparer(model)  # the engine may have stopped meanwhile
        account = self.ledger.open(info.id, model.name, info.arrival, info.key, info.trace_id)
        scope = "" if self.settings.share_prefix_cache else info.key or ""
        job = Job(prepared, account, self.ledger, model.dispatcher, scope)
        model.accept(job)
        return job

    def book_refusal(self, info: RequestInfo, error: RequestError) -> None:
        model = info.model or self.ledger.default_model
        self.ledger.refuse(Refusal(info.id, model, info.key, error.status, error.code))

    def book_failure(self, info: RequestInfo) -> None:
        """For a request that our own fault ended before it was queued."""
        model = info.model or self.models[0].name
        account = self.ledger.open(info.id, model, info.arrival, info.key, info.trace_id)
        self.ledger.close(account, self.ledger.clock(), "failed")

    async def drain(self) -> None:
        """Refuse new requests, and give the others until the deadline."""
        self.draining = True
        await wait_until(lambda: not self.ledger.accounts, self.settings.shutdown_timeout)
        self.fail_all()

    def fail_all(self) -> None:
        for model in self.models:
            model.fail_all(unavailable(SHUTTING_DOWN))
