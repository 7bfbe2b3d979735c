"""A real service, pool and supervisors, over fake engines and in no time."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path

from tests.support.fake_engine import FakeEngines, run_instantly, settle
from tokometer.generation import Generation
from tokometer.serving.lifecycle import State
from tokometer.serving.model import ModelReader
from tokometer.serving.pool import ModelPool
from tokometer.serving.service import RequestInfo, Service
from tokometer.settings import EngineSettings, Settings
from tokometer_exporter.ledger import Ledger

STEP_TIMEOUT = 20


class Reader:
    """Gives the same tiny model under any name."""

    def __init__(self, folder, device="auto"):
        self._model = ModelReader(Settings(engine=EngineSettings(device=device))).read("model", folder)

    def download(self, name, on_progress):
        return [Path(name)]

    def read(self, name, folder):
        return replace(self._model, engine_config=replace(self._model.engine_config, path=folder))


class WriteOnly:
    """A ledger of which only the methods and the clock can be reached."""

    __slots__ = ("_ledger",)

    def __init__(self, ledger):
        self._ledger = ledger

    def __getattr__(self, name):
        method = getattr(self._ledger, name)
        assert callable(method), f"the server read ledger.{name}"
        return method


class Rig:
    """Each engine takes one byte, so `memory` is the number of models that fit."""

    def __init__(self, names, memory=9, **options):
        engine = EngineSettings(step_timeout=STEP_TIMEOUT)
        chosen = Settings(models=tuple(names), memory=memory, engine=engine, **options)
        self.finished = []
        self.ledger = Ledger(names, clock=asyncio.get_running_loop().time, sinks=[self.finished.append])
        self.engines = FakeEngines()
        ledger = WriteOnly(self.ledger)
        self.service = Service(chosen, ledger, ModelPool(chosen, ledger, self.engines.spawn))
        self.supervisors = self.service.pool.supervisors
        self.jobs = []

    @asynccontextmanager
    async def running(self, reader):
        task = asyncio.create_task(self.service.pool.run(reader, self.service.started.set))
        await settle()
        try:
            yield task
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def ask(self, name, prompt=(1, 2, 3), **fields):
        info = RequestInfo(f"id{len(self.jobs)}", self.ledger.clock())
        generation = Generation([list(prompt)], **fields)
        self.jobs.append(await self.service.submit(self.supervisors[name], generation, info))
        await settle()
        return self.jobs[-1]

    async def ask_slowly(self, name, seconds, monkeypatch):
        """The task of a request that takes this long to tokenise."""
        preparer = self.supervisors[name].model.preparer
        tokenise = preparer.run

        async def slowly(*arguments):
            await asyncio.sleep(seconds)
            return await tokenise(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(preparer, "run", slowly)
            asked = asyncio.create_task(self.ask(name))
            await settle()
        return asked

    async def use(self, name, **fields):
        await self.ask(name, **fields)
        await self.until(name, State.SERVING)
        self.engines.of(name).finish()
        await settle()

    async def until(self, name, state):
        """Returns the seconds that it took."""
        started = self.ledger.clock()
        async with asyncio.timeout(600):
            while self.supervisors[name].state is not state:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        return self.ledger.clock() - started

    async def crash(self, name):
        self.engines.of(name).exit(11)
        await settle()

    def states(self):
        """Also checks that the ledger was told."""
        for name, supervisor in self.supervisors.items():
            books, state = self.ledger.books[name], supervisor.state
            assert (books.ready, books.loaded) == (state.accepts_requests, state.loaded)
        return [supervisor.state for supervisor in self.supervisors.values()]


@asynccontextmanager
async def started(reader, names, **options):
    rig = Rig(names, **options)
    async with rig.running(reader):
        await rig.service.started.wait()
        yield rig


def instantly(test):
    @wraps(test)
    def run(*arguments, **fixtures):
        run_instantly(test(*arguments, **fixtures))

    return run
