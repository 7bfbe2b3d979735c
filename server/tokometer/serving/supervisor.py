"""Starts, watches and restarts one model's engine."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import Memory, ModelFacts, ModelStatus

from ..engine.messages import Allowance, Checked
from ..errors import RequestError, ShortOfMemory, StartupError
from ..generation import Capability
from ..settings import Settings
from ..waiting import first_of
from .attempts import Attempts
from .base_job import BaseJob
from .engine_client import EngineClient
from .lifecycle import State
from .link import Spawn
from .turns import Turns
from .watchdog import Hang, watch

if TYPE_CHECKING:  # it imports PyTorch, which takes seconds
    from .model import Model, ModelReader

log = logging.getLogger("tokometer.engine")

FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 30
STABLE_SECONDS = 60  # an engine that ran for this long resets the back-off
EXIT_SECONDS = 2  # for a hung engine, which may be stuck in the kernel, where no signal ends it


def describe(name: str, facts: ModelFacts) -> str:
    return (
        f"Loaded {name} in {facts.load_seconds:.1f} s: "
        f"{facts.weights} weights ({facts.weight_bytes / 1e6:,.0f} MB), "
        f"device {facts.device}, instruction set {facts.instruction_set}, {facts.threads} threads, "
        f"KV capacity {facts.total_pages * facts.page_size:,} tokens, context {facts.ctx:,}"
    )


Allowances = Mapping[Memory, Allowance]


class MemoryKeeper(Protocol):
    @property
    def loads_waiting(self) -> int:
        """For the load that is under way to end."""

    async def load(self, name: str, start_engine: Callable[[Allowances], Awaitable[ModelFacts]]) -> None:
        """Make room for the model and call `start_engine`; again for as long as it raises ShortOfMemory."""


class Supervisor:
    """Owns the life of one model's engine, as a `State`. Nothing else starts or stops that engine.

    Call `read`; then `start` for the server's first model, or `open` for another; then `run`, and at last
    `stop`. Each move is checked against the lifecycle and published to the ledger, which is never read.

    Every job that `accept` takes will end. It runs at once or is held for a load, and it fails if that load
    fails or its engine is lost.

    A model that has been idle for its keep-alive is unloaded. That time is --idle-unload, unless a request
    has given another since the model was last asked to load.

    Weights are only ever loaded from the files that `model` was read from. If those have changed, the model
    is read again, and the jobs that hold the old tokenizer's tokens fail.
    """

    model: "Model"  # once it has been read
    _reader: "ModelReader"

    def __init__(
        self, name: str, settings: Settings, ledger: Ledger, memory: MemoryKeeper, turns: Turns, spawn: Spawn
    ) -> None:
        self.name = name
        self.state = State.NEW
        self.progress = 0.0  # of a download or a load, from 0 to 1
        self.facts = ModelFacts()
        self.checked: Checked | None = None  # if the last load compared the kernels with the reference
        self.ctx = 0  # until the first load, the most that it could be
        self.file_format = ""  # until it has been read
        self.capabilities: tuple[Capability, ...] = ()  # likewise
        self.not_unloading = asyncio.Event()
        self.not_unloading.set()
        self._settings = settings
        self._ledger = ledger
        self._clock = ledger.clock
        self._memory = memory
        self._turns = turns
        self._spawn = spawn
        self._engine: EngineClient | None = None
        self._held: list[BaseJob[Any]] = []
        self._wanted = asyncio.Event()  # somebody has asked for the model since it last served
        self._asked_at = 0.0
        self._usual_keep_alive = settings.idle_unload or math.inf
        self._keep_alive = self._usual_keep_alive
        self._expiry_moved = asyncio.Event()
        self._load_began_at = 0.0
        self._loaded_at = 0.0
        self._backoff = FIRST_BACKOFF_SECONDS

    @property
    def engine_pid(self) -> int | None:
        return self._engine.pid if self._engine else None

    @property
    def busy(self) -> bool:
        return self._engine is not None and not self._engine.idle.is_set()

    @property
    def used_at(self) -> float:
        worked_at = self._engine.worked_at if self._engine else 0.0
        return max(self._loaded_at, self._asked_at, worked_at)

    @property
    def seconds_to_expiry(self) -> float:
        """Infinity if it stays loaded. A busy model has all of its keep-alive ahead."""
        idle_seconds = 0 if self.busy else self._clock() - self.used_at
        return self._keep_alive - idle_seconds

    # Requests

    def expect_job(self) -> None:
        """Count the model as used, so that others leave first. It may still go before the job comes."""
        self._asked_at = self._clock()

    def accept(self, job: BaseJob[Any]) -> None:
        assert self.state.accepts_requests
        self._note_request(job.prepared.keep_alive)
        if self.state is State.SERVING:
            self._start_job(job)
        else:
            job.account.await_model(self._clock())
            self._held = [*self._take_held(), job]
            self._wanted.set()

    def ask_to_load(self, keep_alive: float | None = None) -> None:
        self._note_request(keep_alive)
        if not self.state.loaded:
            self._wanted.set()

    def ask_to_unload(self) -> None:
        """As soon as it is idle. The jobs that it runs or holds are served first."""
        self._note_request(keep_alive=0)

    def fail_all(self, error: RequestError) -> None:
        if self._engine:
            self._engine.fail_all(error)
        for job in self._take_held():
            job.fail(error)

    # Making room for another model

    def pause(self) -> None:
        """Hold new jobs back, so that the engine becomes idle."""
        self._enter(State.PAUSED)

    def resume(self) -> None:
        """Does nothing if the engine has been unloaded or lost since the pause."""
        if self.state is State.PAUSED:
            self._serve()

    async def until_idle(self) -> None:
        if self._engine:
            await self._engine.idle.wait()

    async def unload(self) -> None:
        """Returns once the engine's memory is free. `run` sees the engine end, and moves on."""
        self._enter(State.UNLOADING)
        await self._live_engine.stop()

    # The life itself

    async def read(self, reader: "ModelReader") -> None:
        """Raises StartupError."""
        self._reader = reader
        self._enter(State.DOWNLOADING)
        paths = await self._locate()
        self._enter(State.READING)
        await self._read(paths)

    async def start(self) -> None:
        """Load the model before any request is accepted. Raises StartupError."""
        self._enter(State.STARTING)
        await self._load()

    def open(self) -> None:
        """Accept requests, and load the model when the first one comes."""
        self._enter(State.UNLOADED)

    async def run(self) -> None:
        """Go from state to state until cancelled."""
        while True:
            match self.state:
                case State.UNLOADED:
                    await self._wanted.wait()
                    self._enter(State.LOADING)
                case State.LOADING | State.RESTARTING:
                    await self._load_or_back_off()
                case State.SERVING | State.PAUSED:
                    await self._watch()
                case State.UNLOADING:
                    await self._stop_engine()
                    self._enter(State.UNLOADED)
                case State.BACKING_OFF:
                    await self._back_off()
                case _:
                    raise RuntimeError(f"the engine of {self.name} cannot run from {self.state}")

    async def stop(self) -> None:
        """End the engine for good. Cancel `run` first."""
        self._enter(State.STOPPED)
        if self._engine:
            await self._stop_engine()

    async def _locate(self) -> list[Path]:
        return await asyncio.to_thread(self._reader.download, self.name, self._set_progress)

    async def _read(self, paths: list[Path]) -> None:
        self.model = await asyncio.to_thread(self._reader.read, self.name, *paths)
        self.facts = self.model.facts
        self.ctx = self.model.ctx
        self.file_format = self.model.file_format
        self.capabilities = self.model.capabilities
        self._publish()

    async def _read_again(self) -> None:
        log.warning("The files of %s have changed, so it is read again", self.name)
        try:
            await self._read(await self._locate())
        except OSError as error:  # which must not end a server that has other models
            raise StartupError(f"its files could not be read again: {error}") from error

    async def _files_have_changed(self) -> bool:
        return await asyncio.to_thread(self.model.stamp.is_stale)

    async def _load(self) -> None:
        self._load_began_at = self._clock()
        if await self._files_have_changed():
            await self._read_again()
        attempts = Attempts(self.model.engine_config.settings, self.facts.fallback)
        await self._memory.load(self.name, partial(self._start_engine, attempts))

    async def _load_or_back_off(self) -> None:
        try:
            await self._load()
        except StartupError as error:
            self._enter(State.BACKING_OFF)
            self._wanted.clear()
            self.fail_all(RequestError(f"Cannot load {self.name}: {error}", None, "load_failed", 500))
            self._log_restart(str(error))

    async def _attempt(self, attempts: Attempts, allowances: Allowances) -> ModelFacts | None:
        """Starts one process. Returns None if that has failed on a GPU, and another may do better."""
        try:
            link = await self._spawn()
        except OSError as error:
            raise StartupError(f"the engine process could not be started: {error}") from error
        engine = self._engine = EngineClient(link, self.name, self._ledger, self._turns, self._set_progress)
        config = replace(self.model.engine_config, settings=attempts.settings, allowances=allowances)
        engine.begin_load(config, attempts.logged)
        try:
            await first_of(engine.answered(), self._watch_for_hang(lambda: self._memory.loads_waiting > 0))
            return await engine.facts()
        except Hang as hang:
            await self._abandon_engine()
            attempts.step_down(str(hang), engine.proving)
        except StartupError as error:
            self._engine = None
            if isinstance(error, ShortOfMemory) and attempts.may_make_room(error.memory):
                raise
            attempts.step_down(str(error), engine.proving)
        return None

    async def _start_engine(self, attempts: Attempts, allowances: Allowances) -> ModelFacts:
        facts = None
        while facts is None:
            facts = await self._attempt(attempts, allowances)
        if await self._files_have_changed():
            await self._stop_engine()
            raise StartupError("its files changed while it loaded")
        self._loaded_at = self._clock()
        load_seconds = self._loaded_at - self._load_began_at
        self.facts = replace(facts, load_seconds=load_seconds, fallback=attempts.fallback)
        self.checked = self._live_engine.checked
        self.ctx = facts.ctx
        self._ledger.book_load(self.name)
        if warning := attempts.warning(self.name):
            log.warning("%s", warning)
        if self.checked:
            log.info("Checked the kernels of %s: %s", self.name, self.checked)
        log.info("%s", describe(self.name, self.facts))
        self._serve()
        return self.facts

    def _serve(self) -> None:
        self._enter(State.SERVING)
        self._wanted.clear()
        for job in self._take_held():
            self._start_job(job)

    async def _watch(self) -> None:
        """Returns when the engine has been unloaded, has died or hangs."""
        engine = self._live_engine
        hang = None
        try:
            await first_of(
                engine.closed.wait(), self._watch_for_hang(lambda: self.state is State.PAUSED), self._expire()
            )
        except Hang as error:
            hang = error
        if self._clock() - self._loaded_at > STABLE_SECONDS:
            self._backoff = FIRST_BACKOFF_SECONDS
        if self.state is State.UNLOADING:
            return
        self._enter(State.BACKING_OFF)
        if hang:
            await self._abandon_engine()
            self._log_restart(str(hang))
        else:
            status = await self._stop_engine()
            self._log_restart(f"the engine process ended with status {status}")

    async def _expire(self) -> None:
        """Begin to unload once the keep-alive has run out. No job can start between the test and the move."""
        while self.busy or self.seconds_to_expiry > 0:
            if self.busy:
                await self.until_idle()
                continue
            self._expiry_moved.clear()
            seconds = self.seconds_to_expiry
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds if math.isfinite(seconds) else None):
                    await self._expiry_moved.wait()
        if self.state.loaded:  # or the pool is unloading it already
            cause = f"it has been idle for {self._keep_alive:g} s" if self._keep_alive else "a request asked"
            log.info("Unloading %s, as %s", self.name, cause)
            self._enter(State.UNLOADING)

    def _note_request(self, keep_alive: float | None) -> None:
        if keep_alive is not None:
            self._keep_alive = keep_alive
        elif not (self.state.loaded or self._wanted.is_set()):  # this request begins a new load
            self._keep_alive = self._usual_keep_alive
        self._asked_at = self._clock()
        self._expiry_moved.set()

    def _watch_for_hang(self, holds_others_up: Callable[[], bool]) -> Awaitable[None]:
        return watch(self._live_engine, self._settings.engine.step_timeout, holds_others_up)

    async def _abandon_engine(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(EXIT_SECONDS):
                await self._stop_engine()

    async def _stop_engine(self) -> int:
        engine = self._live_engine
        self._engine = None
        return await engine.stop()

    def _log_restart(self, reason: str) -> None:
        log.error("Restarting the engine of %s in %.1f s: %s", self.name, self._backoff, reason)

    async def _back_off(self) -> None:
        await asyncio.sleep(self._backoff)
        self._backoff = min(2 * self._backoff, LONGEST_BACKOFF_SECONDS)
        self._ledger.book_restart(self.name)
        sole_model = len(self._settings.models) == 1
        self._enter(State.RESTARTING if sole_model else State.UNLOADED)

    def _enter(self, state: State) -> None:
        if not self.state.may_become(state):
            raise RuntimeError(f"the engine of {self.name} cannot go from {self.state} to {state}")
        self.state = state
        self.progress = 0.0
        if state is State.UNLOADING:
            self.not_unloading.clear()
        else:
            self.not_unloading.set()
        self._publish()

    def _publish(self) -> None:
        status = ModelStatus(self.facts, ready=self.state.accepts_requests, loaded=self.state.loaded)
        self._ledger.publish(self.name, status)

    def _set_progress(self, fraction: float) -> None:
        self.progress = fraction

    @property
    def _live_engine(self) -> EngineClient:
        assert self._engine, f"there is no engine in {self.state}"
        return self._engine

    def _take_held(self) -> list[BaseJob[Any]]:
        """Those whose clients are still there."""
        held = [job for job in self._held if not job.ended.is_set()]
        self._held = []
        return held

    def _start_job(self, job: BaseJob[Any]) -> None:
        if job.prepared.vocabulary is not self.model.preparer.vocabulary:
            message = f"The files of {self.name} have changed, and it was read again; repeat the request"
            job.fail(RequestError(message, None, "load_failed", 500))
            return
        # The job may have been prepared before a load showed how much of the context fits in memory.
        try:
            job.prepared.check_length(self.ctx)
        except RequestError as error:
            job.fail(error)
        else:
            job.start(self._live_engine, self.ctx)
