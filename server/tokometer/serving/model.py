"""Loads one model when it is needed, and watches over its engine."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tokometer_exporter.books import ModelFacts
from tokometer_exporter.ledger import Ledger

from ..engine.messages import CannotStart, Loading, Ready, Report, Waiting
from ..engine.turnstile import Turnstile
from ..errors import RequestError, StartupError
from ..settings import Settings
from .dispatcher import Dispatcher
from .job import Job
from .link import EngineLink
from .residents import Residents

if TYPE_CHECKING:
    from ..engine.startup import EngineConfig
    from .prepare import Preparer

log = logging.getLogger("tokometer.engine")

FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS = 0.5, 30
STABLE_SECONDS = 60  # an engine that ran for this long resets the back-off


def describe(name: str, facts: ModelFacts) -> str:
    return (
        f"Loaded {name} in {facts.load_seconds:.1f} s: "
        f"{facts.weights} weights ({facts.weight_bytes / 1e6:,.0f} MB), "
        f"device {facts.device}, instruction set {facts.instruction_set}, {facts.threads} threads, "
        f"KV capacity {facts.total_pages * facts.page_size:,} tokens, context {facts.ctx:,}"
    )


class ServedModel:
    preparer: "Preparer"  # these two exist once the model has been read
    _engine_config: "EngineConfig"

    def __init__(
        self, name: str, settings: Settings, ledger: Ledger, residents: Residents, turnstile: Turnstile
    ) -> None:
        self.name = name
        self.books = ledger.books[name]
        self.dispatcher = Dispatcher(self.books, self._send, ledger.clock, self._note_idle)
        self.phase = "starting"
        self.progress = 0.0
        self.ctx = 0  # until the first load, the most that it could be
        self.used_at = ledger.clock()
        self.wanted = asyncio.Event()
        self._settings = settings
        self._clock = ledger.clock
        self._residents = residents
        self._turnstile = turnstile
        self._link: EngineLink | None = None
        self._answer: asyncio.Future[Ready | CannotStart] = asyncio.Future()
        self._least_bytes = 0  # known once an engine has tried
        self._open = False
        self._held: list[Job] = []

    @property
    def engine_pid(self) -> int | None:
        return self._link.pid if self._link else None

    def accept(self, job: Job) -> None:
        self.used_at = self._clock()
        if self._open:
            self._start(job)
        else:
            self._held = [*(held for held in self._held if not held.ended.is_set()), job]
            self.wanted.set()

    def pause(self) -> None:
        """Hold new jobs back from the engine."""
        self._open = False

    def resume(self) -> None:
        if self.books.loaded:
            self._open = True
            self.wanted.clear()
            for job in self._take_held():
                self._start(job)

    def fail_all(self, error: RequestError) -> None:
        self.dispatcher.fail_all(error)
        for job in self._take_held():
            job.fail(error)

    def read(self) -> None:
        """Download the model and read all but its weights. This blocks, so it runs on a thread."""
        # Imported here, so that /health answers during the seconds that they take.
        from ..engine.grammar import Grammars
        from ..engine.startup import EngineConfig
        from ..models.checkpoint import read_checkpoint
        from ..models.hub import locate
        from .prepare import Preparer

        self.phase = "downloading"
        folder = locate(self.name, self._set_progress)
        self.phase, self.progress = "loading", 0.0
        checkpoint = read_checkpoint(folder)
        config, settings = checkpoint.config, self._settings
        grammars = Grammars(
            checkpoint.tokenizer.backend_tokenizer.to_str(), config.vocabulary, checkpoint.stop_tokens
        )
        self.preparer = Preparer(checkpoint)
        self.books.facts = ModelFacts(architecture=config.architecture, moe=config.moe)
        self.ctx = min(config.positions, settings.engine.context or config.positions)
        self._engine_config = EngineConfig(
            folder, config, grammars, settings.engine, settings.log_format, turnstile=self._turnstile
        )

    async def load(self) -> None:
        """Unloads others if it must. Raises StartupError."""
        residents = self._residents
        async with residents.loading:
            await residents.make_room(self._least_bytes)
            while isinstance(answer := await self._start_engine(), CannotStart):
                await self.unload()
                if not answer.needed_bytes:
                    raise StartupError(answer.reason)
                self._least_bytes = answer.needed_bytes
                await (
                    residents.unload_one()
                )  # even if the promises leave room: other programs take memory too
                await residents.make_room(self._least_bytes)
            books, facts = self.books, answer.facts
            books.facts, books.ready, books.loaded = facts, True, True
            books.engine.loads += 1
            self.ctx, self._least_bytes, self.used_at = facts.ctx, facts.least_bytes, self._clock()
            log.info("%s", describe(self.name, facts))
            self.resume()

    async def unload(self) -> int | None:
        """End the engine, if there is one, and return its exit status."""
        books, link, self._link = self.books, self._link, None
        books.loaded = self._open = False
        books.used_pages = books.cached_pages = books.used_state_slots = 0
        self.dispatcher.fail_all(
            RequestError("The engine stopped during this request", None, "engine_failed", 500)
        )
        return await link.stop() if link else None

    async def run(self) -> None:
        """Serve until cancelled."""
        backoff = FIRST_BACKOFF_SECONDS
        while True:
            if not self.books.loaded:
                await self.wanted.wait()
            started = self._clock()
            if not (reason := await self._run_engine()):
                continue
            backoff = FIRST_BACKOFF_SECONDS if self._clock() - started > STABLE_SECONDS else backoff
            log.error("Restarting the engine of %s in %.1f s: %s", self.name, backoff, reason)
            await asyncio.sleep(backoff)
            backoff = min(backoff * 2, LONGEST_BACKOFF_SECONDS)
            self.books.engine.restarts += 1
            # A sole model must be back before requests are taken. One of several waits to be asked for.
            if len(self._settings.models) == 1:
                self.wanted.set()
            else:
                self.books.ready = True

    async def _run_engine(self) -> str | None:
        """Run one engine process to its end, and say what went wrong, unless it was just unloaded."""
        try:
            if not self.books.loaded:
                await self.load()
        except StartupError as error:
            self._stop_accepting()
            self.wanted.clear()
            self.fail_all(RequestError(f"Cannot load {self.name}: {error}", None, "load_failed", 500))
            return str(error)
        link, timeout = self._link, self._settings.engine.step_timeout
        assert link
        while not link.closed.is_set() and not self._hung():
            with suppress(TimeoutError):
                await asyncio.wait_for(link.closed.wait(), min(1.0, timeout / 4))
        if self._link is None:
            return None
        hung = not link.closed.is_set()
        self._stop_accepting()
        status = await self.unload()
        if hung:
            return f"the engine finished no step in {timeout:g} s (--step-timeout)"
        return f"the engine process ended with status {status}"

    async def _start_engine(self) -> Ready | CannotStart:
        self._answer = asyncio.Future()
        self._link = link = await EngineLink.spawn(self._receive, self._turnstile.descriptors)
        link.send(replace(self._engine_config, allowance=self._residents.allowance()))
        closed: asyncio.Future[Any] = asyncio.ensure_future(link.closed.wait())
        try:
            await asyncio.wait({self._answer, closed}, return_when=asyncio.FIRST_COMPLETED)
        finally:
            closed.cancel()
        if self._answer.done():
            return self._answer.result()
        return CannotStart(f"the engine process ended with status {await self.unload()}")

    def _hung(self) -> bool:
        """An engine at the turnstile may be behind one that hangs, which has to time out first."""
        steps = 1 + len(self._settings.models) * self.dispatcher.at_turnstile
        return self.dispatcher.silent_seconds >= steps * self._settings.engine.step_timeout

    def _stop_accepting(self) -> None:
        self.books.ready, self.phase, self.progress = False, "restarting", 0.0

    def _take_held(self) -> list[Job]:
        held, self._held = self._held, []
        return [job for job in held if not job.ended.is_set()]

    def _start(self, job: Job) -> None:
        try:  # the job may have been prepared before a load showed how much of the context fits in memory
            self.preparer.check_length(job.prepared, self.ctx)
        except RequestError as error:
            job.fail(error)
        else:
            job.start()

    def _note_idle(self) -> None:
        self.used_at = self._clock()
        self._residents.changed.set()

    def _send(self, message: object) -> None:
        if self._link:
            self._link.send(message)

    def _set_progress(self, fraction: float) -> None:
        self.progress = fraction

    def _receive(self, message: Any) -> None:
        match message:
            case Report():
                self.dispatcher.book(message)
            case Waiting(waiting):
                self.dispatcher.note_turnstile(waiting)
            case Loading(fraction):
                self._set_progress(fraction)
            case Ready() | CannotStart():
                self._answer.set_result(message)
