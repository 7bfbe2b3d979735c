"""Which models are in memory, on fake engines."""

import asyncio
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_engine import run_instantly
from tests.support.rig import STEP_TIMEOUT, instantly, started
from tokometer.errors import RequestError
from tokometer.serving.lifecycle import State
from tokometer.serving.supervisor import LONGEST_BACKOFF_SECONDS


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
async def test_a_model_counts_as_used_once_a_request_for_it_arrives(reader, monkeypatch):
    async with started(reader, "abc", memory=2) as rig:
        await rig.use("b")
        overtaken = await rig.ask_slowly("a", 10, monkeypatch)
        await rig.use("c")
        assert not overtaken.done()
        assert rig.states() == [State.SERVING, State.UNLOADED, State.SERVING]
        await overtaken
        assert len(rig.engines.of("a").orders) == 1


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
