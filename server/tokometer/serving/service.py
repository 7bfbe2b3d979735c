"""Decides whether a request is taken, and drains the requests at shutdown."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import Trace

from ..errors import RequestError, not_ready, shutting_down
from ..generation import Generation
from ..settings import Settings
from ..waiting import wait_until
from .job import Job
from .lifecycle import State
from .pool import ModelPool
from .supervisor import Supervisor

if TYPE_CHECKING:  # these import PyTorch and transformers, which takes seconds
    from .model import ModelReader
    from .prepare import Preparer


@dataclass
class RequestInfo:
    """What is known of a request apart from what it asks for. It is filled in as the request is read."""

    id: str
    arrival: float  # on the ledger's clock
    trace: Trace | None = None
    key: str | None = None  # the name of its API key
    size: int = 0  # of its body, in bytes
    model: str | None = None


def create_reader(settings: Settings) -> "ModelReader":
    from .model import ModelReader  # puts off PyTorch, so that /health answers while it is imported

    return ModelReader(settings)


class Service:
    """The models of one server, as the routes see them.

    `submit` either refuses a request with a RequestError and books nothing, or returns a `Job` with an open
    account. The service counts its own jobs, for the queue's limit and for the shutdown.
    """

    def __init__(self, settings: Settings, ledger: Ledger, pool: ModelPool | None = None) -> None:
        self.settings = settings
        self.ledger = ledger
        self.pool = pool or ModelPool(settings, ledger)
        self.started = asyncio.Event()
        self._draining = False
        self._preparing = 0  # requests that are being tokenised, of all models
        self._jobs: dict[str, set[Job]] = {name: set() for name in settings.models}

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
        if self.accepts_requests:
            return {"status": "ok"}
        if self._draining:
            return {"status": "stopping"}
        supervisors = list(self.pool.supervisors.values())
        downloading = [each for each in supervisors if each.state is State.DOWNLOADING]
        shown = (downloading or supervisors)[0]
        return {"status": shown.state.phase, "progress": round(shown.progress, 3)}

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

    async def submit(self, supervisor: Supervisor, generation: Generation, info: RequestInfo) -> Job:
        preparer = self.preparer(supervisor)
        jobs = self._jobs[supervisor.name]
        self._check_queue(jobs)

        ctx = supervisor.ctx
        self._preparing += 1
        try:
            prepared = await preparer.run(info.size, lambda thread: preparer.prepare(thread, generation, ctx))
            prepared = await supervisor.model.constrainer.apply(prepared)
        finally:
            self._preparing -= 1
        self.check_available(supervisor)  # the engine may have stopped meanwhile

        account = self.ledger.open(info.id, supervisor.name, info.arrival, info.key, trace=info.trace)
        cache_scope = info.key if info.key and not self.settings.share_prefix_cache else ""
        job = Job(prepared, account, self.ledger, cache_scope, on_end=jobs.discard)
        jobs.add(job)
        supervisor.accept(job)
        return job

    async def drain(self) -> None:
        """Refuse new requests, and give the others until the deadline."""
        self._draining = True
        await wait_until(lambda: not any(self._jobs.values()), self.settings.shutdown_timeout)
        self.fail_all()

    def fail_all(self) -> None:
        for supervisor in self.pool.supervisors.values():
            supervisor.fail_all(shutting_down())

    def _check_queue(self, jobs: set[Job]) -> None:
        limit = self.settings.max_queue
        waiting = [job for job in jobs if job.waiting]
        if self._preparing + len(waiting) >= limit:
            message = f"The queue is full at {limit} requests (--max-queue)"
            raise RequestError(message, None, "queue_full", 429)
