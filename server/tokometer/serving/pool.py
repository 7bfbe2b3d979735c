"""The models of one server: which one a name means, and which are in memory."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple, get_args

from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import Memory, ModelFacts

from ..engine.messages import Allowance
from ..errors import ShortOfMemory
from ..settings import Settings
from ..waiting import first_of
from .lifecycle import State
from .link import ProcessLink, Spawn
from .names import ModelNames
from .supervisor import Allowances, Supervisor
from .turns import Turns

if TYPE_CHECKING:  # it imports PyTorch, which takes seconds
    from .model import ModelReader

log = logging.getLogger("tokometer.engine")


class Need(NamedTuple):
    """The least that a model loads in."""

    memory: Memory = "host"
    nbytes: int = 0


class ModelPool:
    """Has a supervisor for each model, finds it by name, and shares the memory out among them.

    Models load one at a time, in the order that they were asked for, and each load serves all the requests
    that waited for it. So no request starves. Only an idle model is unloaded, the least recently used first.

    The host's memory and a GPU's are shared out apart, since a model that fails on the GPU takes the host's.
    """

    def __init__(self, settings: Settings, ledger: Ledger, spawn: Spawn = ProcessLink.spawn) -> None:
        self.names = ModelNames(settings)
        turns = Turns(ledger.clock)
        self.supervisors = {
            name: Supervisor(name, settings, ledger, self, turns, spawn) for name in settings.models
        }
        self._budgets = {"host": settings.memory or settings.host_share, "gpu": settings.memory}
        self._needs = dict.fromkeys(settings.models, Need())  # known once an engine has tried to load
        self._loading = asyncio.Lock()

    @property
    def loads_waiting(self) -> int:
        """For the load that is under way to end."""
        loading = [each for each in self.supervisors.values() if each.state is State.LOADING]
        return len(loading[1:])

    def find(self, asked: str | None) -> Supervisor:
        """Raises a 404."""
        return self.supervisors[self.names.resolve(asked)]

    def able_to(self, capability: str) -> list[str]:
        return [name for name, each in self.supervisors.items() if capability in each.capabilities]

    def first_able_to(self, capability: str) -> str | None:
        return next(iter(self.able_to(capability)), None)

    def engine_pids(self) -> list[int]:
        return [each.engine_pid for each in self.supervisors.values() if each.engine_pid]

    async def run(self, reader: "ModelReader", on_started: Callable[[], None]) -> None:
        """Serve until cancelled. Raises StartupError if a model cannot be read, or the first not loaded."""
        supervisors = self.supervisors.values()
        first, *others = supervisors
        try:
            for supervisor in supervisors:
                await supervisor.read(reader)
            await first.start()
            for supervisor in others:
                supervisor.open()
            on_started()
            async with asyncio.TaskGroup() as group:
                for supervisor in supervisors:
                    group.create_task(supervisor.run())
        finally:
            await asyncio.gather(*(supervisor.stop() for supervisor in supervisors))

    async def load(self, name: str, start_engine: Callable[[Allowances], Awaitable[ModelFacts]]) -> None:
        """A supervisor calls this to get memory for its engine. Raises StartupError."""
        async with self._loading:
            while True:
                await self._make_room(self._needs[name])
                await self._until_unloads_end()
                allowances = {memory: self._allowance(memory) for memory in get_args(Memory)}
                try:
                    facts = await start_engine(allowances)
                except ShortOfMemory as error:
                    memory = error.memory
                    self._needs[name] = Need(memory, error.needed_bytes)
                    # Unless one has left meanwhile, a model must, even if the budget has room: other
                    # programs take memory too.
                    if self._allowance(memory).taken == allowances[memory].taken:
                        await self._unload_one(memory)
                else:
                    self._needs[name] = Need(facts.memory, facts.least_bytes)
                    return

    def _loaded(self, memory: Memory) -> list[Supervisor]:
        """The least recently used comes first."""
        loaded = [each for each in self.supervisors.values() if each.state.loaded]
        return sorted((each for each in loaded if each.facts.memory == memory), key=lambda each: each.used_at)

    def _allowance(self, memory: Memory) -> Allowance:
        """KV pages take memory only once they are used, so what is reserved counts, not what is free."""
        loaded = [each.facts for each in self._loaded(memory)]
        budget = min((facts.budget_bytes for facts in loaded), default=self._budgets[memory])
        taken = sum(facts.reserved_bytes for facts in loaded)
        return Allowance(budget, taken, models=len(self.supervisors))

    async def _make_room(self, need: Need) -> None:
        while self._loaded(need.memory) and not self._has_room(need):
            await self._unload_one(need.memory)

    async def _until_unloads_end(self) -> None:
        """A model that has expired holds its memory until its process is gone."""
        for supervisor in self.supervisors.values():
            await supervisor.not_unloading.wait()

    def _has_room(self, need: Need) -> bool:
        allowance = self._allowance(need.memory)
        return allowance.taken + need.nbytes <= (allowance.budget or 0)

    async def _unload_one(self, memory: Memory) -> None:
        """If every model is busy, the least recently used is paused, and so becomes idle in time."""
        loaded = self._loaded(memory)
        if not loaded:
            return
        oldest = loaded[0]
        if all(each.busy for each in loaded):
            log.info("Holding back requests for %s, which has to make room", oldest.name)
            oldest.pause()
        try:
            while all(each.busy for each in loaded):
                await first_of(*(each.until_idle() for each in loaded))
            idle = next(each for each in loaded if not each.busy)
            if idle.state.loaded:  # or it has crashed meanwhile, which made room too
                log.info("Unloading %s to make room", idle.name)
                await idle.unload()
        finally:
            oldest.resume()
