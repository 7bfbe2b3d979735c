"""One engine's life, on a fake engine."""

import asyncio
import errno

import pytest

from tests.support.fake_engine import settle
from tests.support.rig import STEP_TIMEOUT, Rig, instantly, started
from tokometer.engine.messages import Yielded
from tokometer.errors import RequestError, StartupError
from tokometer.serving.lifecycle import MOVES, State
from tokometer.serving.supervisor import LONGEST_BACKOFF_SECONDS, STABLE_SECONDS
from tokometer.serving.watchdog import STILL_SECONDS

LOAD_SECONDS = 1.01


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
async def test_an_engine_owes_no_step_while_it_waits_for_its_turn(reader, monkeypatch):
    monkeypatch.setattr("tokometer.serving.turns.PATIENCE_SECONDS", 10 * STEP_TIMEOUT)
    async with started(reader, "ab") as rig:
        await rig.use("b")
        holder, waiting = await rig.ask("b"), await rig.ask("a")
        for _ in range(3):
            await asyncio.sleep(STEP_TIMEOUT - 1)
            rig.engines.of("b").report()
        assert rig.states() == [State.SERVING, State.SERVING]
        rig.engines.of("b").say(Yielded())
        assert STEP_TIMEOUT <= await rig.until("a", State.BACKING_OFF) <= STEP_TIMEOUT + 1.1
        await settle()
        assert (waiting.error.code, holder.error) == ("engine_failed", None)


@instantly
async def test_a_load_may_take_any_time_while_it_gets_further(reader):
    async with started(reader, "ab") as rig:
        rig.engines.hangs = True
        job = await rig.ask("b")
        for _ in range(5):
            await asyncio.sleep(STEP_TIMEOUT - 1)
            rig.engines.of("b").bytes_read += 1
        assert STEP_TIMEOUT <= await rig.until("b", State.BACKING_OFF) <= STEP_TIMEOUT + 1.1
        assert "got no further with its load in 20 s (--step-timeout)" in job.error.message
        assert [engine.name for engine in rig.engines.alive] == ["a"]


@instantly
async def test_a_first_load_that_hangs_ends_the_server(reader):
    rig = Rig("a")
    rig.engines.hangs = True
    with pytest.raises(StartupError, match="got no further with its load"):
        await rig.service.pool.run(reader, rig.service.started.set)
    assert rig.engines.alive == []


@pytest.mark.parametrize("computing", [False, True])
@pytest.mark.parametrize("in_the_way", ["a load", "memory"])
@instantly
async def test_an_engine_that_stands_still_is_given_up_soon_if_another_waits(reader, in_the_way, computing):
    async with started(reader, "abc", memory=1 if in_the_way == "memory" else 3) as rig:
        name = "a" if in_the_way == "memory" else "b"
        rig.engines.hangs = True
        stuck = await rig.ask(name)
        rig.engines.hangs = False
        rig.engines.of(name).computing = computing
        await rig.ask("c")
        patience = STEP_TIMEOUT if computing and in_the_way == "memory" else STILL_SECONDS
        assert patience <= await rig.until("c", State.SERVING) <= patience + 1.1 + LOAD_SECONDS
        assert stuck.error.status == 500


@instantly
async def test_load_time_includes_the_wait_for_another_load(reader):
    async with started(reader, "abc") as rig:
        await rig.ask("b")
        await rig.ask("c")
        waited = await rig.until("c", State.SERVING)
        assert rig.ledger.books["c"].facts.load_seconds == pytest.approx(waited, abs=0.02)
        assert waited > 1.9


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
