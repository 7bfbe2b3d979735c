"""The service, the pool and the supervisors, over fake engines and in no time."""

import asyncio
import errno
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_engine import FakeEngines, run_instantly, settle
from tokometer.engine.messages import Waiting
from tokometer.errors import RequestError, StartupError
from tokometer.generation import Generation
from tokometer.serving.lifecycle import MOVES, State
from tokometer.serving.model import ModelReader
from tokometer.serving.pool import ModelPool
from tokometer.serving.service import RequestInfo, Service
from tokometer.serving.supervisor import LONGEST_BACKOFF_SECONDS, STABLE_SECONDS
from tokometer.settings import EngineSettings, Settings
from tokometer_exporter.ledger import Ledger

LOAD_SECONDS = 1.01
STEP_TIMEOUT = 20


class Reader:
    """Gives the same tiny model under any name."""

    def __init__(self, folder):
        self._model = ModelReader(Settings()).read(folder)

    def download(self, name, on_progress):
        return Path(name)

    def read(self, folder):
        return replace(self._model, engine_config=replace(self._model.engine_config, folder=folder))


@pytest.fixture(scope="module")
def reader(tiny_folder):
    return Reader(tiny_folder)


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

    async def ask(self, name, prompt=(1, 2, 3)):
        info = RequestInfo(f"id{len(self.jobs)}", self.ledger.clock())
        self.jobs.append(await self.service.submit(self.supervisors[name], Generation([list(prompt)]), info))
        await settle()
        return self.jobs[-1]

    async def use(self, name):
        await self.ask(name)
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


def test_every_state_can_be_reached_and_has_a_phase():
    assert {state for moves in MOVES.values() for state in moves} == set(State) - {State.NEW, State.STOPPED}
    assert set(MOVES) == set(State)
    assert all(state.phase for state in State)


@instantly
async def test_no_model_accepts_requests_until_the_first_has_loaded(reader):
    rig = Rig("ab")
    assert rig.service.health() == {"status": "starting", "progress": 0}
    async with rig.running(reader):
        await asyncio.sleep(0.6)
        assert rig.states() == [State.STARTING, State.READING]
        assert rig.service.health() == {"status": "loading", "progress": 0.5}
        with pytest.raises(RequestError, match="The server is loading"):
            await rig.ask("b")
        await rig.service.started.wait()
        assert rig.states() == [State.SERVING, State.UNLOADED]
        assert rig.service.pool.engine_pids() == [1]
    assert rig.states() == [State.STOPPED, State.STOPPED]
    assert rig.engines.alive == []


@instantly
async def test_a_first_model_that_cannot_load_ends_the_server(reader):
    rig = Rig("a")
    rig.engines.refusal = "no weights"
    with pytest.raises(StartupError, match="no weights"):
        await rig.service.pool.run(reader, rig.service.started.set)
    assert (rig.states(), rig.engines.alive, rig.service.started.is_set()) == ([State.STOPPED], [], False)


@instantly
async def test_an_illegal_move_is_an_error_and_changes_nothing(reader):
    async with started(reader, "ab") as rig:
        with pytest.raises(RuntimeError, match=r"from State\.UNLOADED to State\.PAUSED"):
            rig.supervisors["b"].pause()
        assert rig.states() == [State.SERVING, State.UNLOADED]


@instantly
async def test_one_load_serves_all_that_waited_within_the_context_that_it_found(reader):
    async with started(reader, "ab") as rig:
        fits, too_long, left = [await rig.ask("b", [1] * length) for length in (90, 100, 5)]
        left.abort()
        assert rig.states() == [State.SERVING, State.LOADING]
        await rig.until("b", State.SERVING)
        assert [order.max_tokens for order in rig.engines.of("b").orders.values()] == [10]
        assert (fits.ended.is_set(), too_long.error.code) == (False, "context_length_exceeded")
        assert (len(rig.engines), rig.ledger.books["b"].engine.loads) == (2, 1)


@instantly
async def test_a_sole_model_comes_back_by_itself_and_refuses_requests_meanwhile(reader, caplog):
    async with started(reader, "a") as rig:
        job = await rig.ask("a")
        rig.engines.of("a").report()
        assert rig.ledger.books["a"].used_pages == 1
        await rig.crash("a")
        assert (rig.states(), job.error.code) == ([State.BACKING_OFF], "engine_failed")
        assert (rig.ledger.books["a"].used_pages, rig.service.pool.engine_pids()) == (0, [])
        assert "in 0.5 s: the engine process ended with status 11" in caplog.text
        await rig.until("a", State.RESTARTING)
        with pytest.raises(RequestError, match="The server is restarting"):
            await rig.ask("a")
        await rig.until("a", State.SERVING)
        assert (rig.ledger.books["a"].engine.restarts, rig.ledger.books["a"].engine.loads) == (1, 2)


@instantly
async def test_one_of_several_comes_back_only_when_it_is_asked_for(reader):
    async with started(reader, "ab") as rig:
        await rig.crash("a")
        assert rig.service.health() == {"status": "ok"}
        with pytest.raises(RequestError, match="a is restarting"):
            await rig.ask("a")
        await asyncio.sleep(100)
        assert (rig.states(), rig.engines.alive) == ([State.UNLOADED, State.UNLOADED], [])
        rig.supervisors["a"].ask_to_load()
        await asyncio.sleep(LOAD_SECONDS)
        assert rig.states() == [State.SERVING, State.UNLOADED]


@instantly
async def test_the_back_off_doubles_to_a_limit_and_a_stable_run_resets_it(reader):
    async def wait_after_a_crash():
        await rig.crash("a")
        seconds = await rig.until("a", State.RESTARTING)
        await rig.until("a", State.SERVING)
        return round(seconds, 1)

    async with started(reader, "a") as rig:
        longest = LONGEST_BACKOFF_SECONDS
        assert [await wait_after_a_crash() for _ in range(8)] == [0.5, 1, 2, 4, 8, 16, longest, longest]
        await asyncio.sleep(STABLE_SECONDS + 1)
        assert await wait_after_a_crash() == 0.5


@instantly
async def test_silence_is_a_hang_only_while_the_engine_has_work(reader, caplog):
    async with started(reader, "a") as rig:
        await asyncio.sleep(5 * STEP_TIMEOUT)
        job = await rig.ask("a")
        for _ in range(3):
            await asyncio.sleep(STEP_TIMEOUT - 1)
            rig.engines.of("a").report()
        assert STEP_TIMEOUT <= await rig.until("a", State.BACKING_OFF) <= STEP_TIMEOUT + 1.1
        await settle()
        assert (job.error.code, rig.engines.alive) == ("engine_failed", [])
        assert "finished no step in 20 s" in caplog.text


@instantly
async def test_an_engine_at_the_turnstile_outwaits_those_ahead_of_it(reader):
    async with started(reader, "ab") as rig:
        await rig.ask("a")
        rig.engines.of("a").say(Waiting(True))
        assert 3 * STEP_TIMEOUT <= await rig.until("a", State.BACKING_OFF) <= 3 * STEP_TIMEOUT + 1.1


@pytest.mark.parametrize(
    ("fault", "said"), [("refusal", "no weights"), ("death", "status 11"), ("spawn", "Too many open files")]
)
@instantly
async def test_a_failed_load_fails_its_own_requests_and_may_be_tried_again(reader, fault, said):
    async with started(reader, "ab") as rig:
        rig.engines.refusal = "no weights" if fault == "refusal" else None
        rig.engines.spawn_error = OSError(errno.EMFILE, "Too many open files") if fault == "spawn" else None
        bystander, job = await rig.ask("a"), await rig.ask("b")
        if fault == "death":
            await rig.crash("b")
        await job.ended.wait()
        assert (job.error.code, said in job.error.message) == ("load_failed", True)
        await asyncio.sleep(10)
        assert (rig.states(), bystander.ended.is_set()) == ([State.SERVING, State.UNLOADED], False)
        assert rig.service.pool.engine_pids() == [engine.pid for engine in rig.engines.alive] == [1]

        rig.engines.refusal = rig.engines.spawn_error = None
        await rig.use("b")
        assert rig.finished[-1].outcome == "completed"


@instantly
async def test_the_idle_model_that_was_used_least_recently_makes_room(reader):
    async with started(reader, "abc", memory=2) as rig:
        for name in "bac":
            await rig.use(name)
        assert rig.states() == [State.SERVING, State.UNLOADED, State.SERVING]
        spawned = len(rig.engines)
        await rig.use("b")
        assert rig.states() == [State.UNLOADED, State.SERVING, State.SERVING]
        assert len(rig.engines) == spawned + 1  # its size was known, so room was made first
        assert [books.engine.restarts for books in rig.ledger.books.values()] == [0, 0, 0]


@instantly
async def test_a_model_counts_as_used_when_its_last_request_ends(reader):
    async with started(reader, "abc", memory=2) as rig:
        await rig.ask("a")
        await rig.use("b")
        rig.engines.of("a").finish()
        await rig.use("c")
        assert rig.states() == [State.SERVING, State.UNLOADED, State.SERVING]


@instantly
async def test_a_request_whose_engine_dies_while_it_is_tokenised_is_refused(reader, monkeypatch):
    async with started(reader, "a") as rig:
        preparer = rig.supervisors["a"].model.preparer
        tokenise = preparer.run

        async def crash_first(*arguments):
            await rig.crash("a")
            return await tokenise(*arguments)

        monkeypatch.setattr(preparer, "run", crash_first)
        with pytest.raises(RequestError, match="The server is restarting"):
            await rig.ask("a")
        assert rig.ledger.accounts == []


@instantly
async def test_a_busy_model_is_paused_and_its_held_requests_bring_it_back(reader):
    async with started(reader, "ab", memory=1) as rig:
        await rig.ask("a")
        await rig.ask("b")
        await rig.until("a", State.PAUSED)
        await rig.ask("a")
        assert len(rig.engines.of("a").orders) == 1
        for name in "ab":
            rig.engines.of(name).finish()
            await rig.until("b", State.PAUSED if name == "a" else State.UNLOADED)
        await rig.until("a", State.SERVING)
        rig.engines.of("a").finish()
        assert [(done.model, done.outcome) for done in rig.finished] == [
            (name, "completed") for name in "aba"
        ]


@instantly
async def test_a_paused_model_serves_again_if_another_becomes_idle_first(reader):
    async with started(reader, "abc", memory=2) as rig:
        await rig.use("b")
        for name in "abc":
            await rig.ask(name)
        await rig.until("a", State.PAUSED)
        await rig.ask("a")
        rig.engines.of("b").finish()
        await rig.until("c", State.SERVING)
        assert rig.states() == [State.SERVING, State.UNLOADED, State.SERVING]
        assert len(rig.engines.of("a").orders) == 2


@instantly
async def test_the_queue_counts_requests_that_wait_or_were_preempted(reader):
    async with started(reader, "a", max_queue=1) as rig:
        job, engine = await rig.ask("a"), rig.engines.of("a")
        with pytest.raises(RequestError, match="--max-queue"):
            await rig.ask("a")
        engine.report(admitted=[(0, 0)])
        (await rig.ask("a")).abort()
        await settle()
        engine.report(preempted=[0])
        with pytest.raises(RequestError, match="--max-queue"):
            await rig.ask("a")
        job.abort()
        await settle()
        assert not (await rig.ask("a")).ended.is_set()


ACTIONS = st.tuples(
    st.sampled_from(["ask", "ask", "ask", "abort", "finish", "crash", "load", "refuse loads"]),
    st.sampled_from("abc"),
    st.sampled_from([0, 0, 0.0001, 0.5, 1, 3, 2 * STEP_TIMEOUT]),  # seconds until the next
)


async def act(rig, action, name):
    engines = [engine for engine in rig.engines.alive if engine.name == name]
    if action == "ask":
        with suppress(RequestError):
            await rig.ask(name)
    elif action == "abort" and rig.jobs:
        rig.jobs[-1].abort()
    elif action == "finish" and engines:
        engines[0].finish()
    elif action == "crash" and engines:
        engines[0].exit(11)
    elif action == "load":
        rig.supervisors[name].ask_to_load()
    elif action == "refuse loads":
        rig.engines.refusal = None if rig.engines.refusal else "no weights"


@settings(max_examples=200)
@given(memory=st.integers(1, 2), script=st.lists(ACTIONS, max_size=30))
def test_whatever_happens_memory_holds_and_each_request_ends_once(reader, memory, script):
    async def scenario():
        async with started(reader, "abc", memory=memory) as rig:
            for action, name, seconds in script:
                await act(rig, action, name)
                await asyncio.sleep(seconds)
                assert sum(state.loaded for state in rig.states()) <= memory
                waiting = [job for job in rig.jobs if job.waiting and not job.ended.is_set()]
                assert len(waiting) == sum(books.waiting for books in rig.ledger.books.values())
            for _ in range(2 * LONGEST_BACKOFF_SECONDS):
                for engine in rig.engines.alive:
                    engine.finish()
                await asyncio.sleep(1)
            assert set(rig.states()) <= {State.SERVING, State.UNLOADED}
            assert sorted(done.id for done in rig.finished) == sorted(job.account.id for job in rig.jobs)
        assert rig.engines.alive == []

    run_instantly(scenario())
