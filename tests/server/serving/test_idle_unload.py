"""--idle-unload and keep_alive, on fake engines."""

import asyncio
import math

import pytest

from tests.support.checkpoints import random_model, save
from tests.support.fake_engine import settle
from tests.support.rig import instantly, started
from tokometer.serving.lifecycle import State
from tokometer.serving.model import ModelReader
from tokometer.settings import Settings

DAY = 86400


async def seconds_loaded(rig, name):
    return pytest.approx(await rig.until(name, State.UNLOADED), abs=0.5)


@instantly
async def test_by_default_a_model_stays(reader):
    async with started(reader, "a") as rig:
        await asyncio.sleep(DAY)
        assert (rig.states(), rig.supervisors["a"].seconds_to_expiry) == ([State.SERVING], math.inf)


@instantly
async def test_an_idle_model_leaves_memory_and_the_next_request_brings_it_back(reader):
    async with started(reader, "a", idle_unload=30) as rig:
        assert await seconds_loaded(rig, "a") == 30
        assert (rig.engines.alive, rig.service.health()) == ([], {"status": "ok"})
        await rig.use("a")
        assert rig.jobs[-1].ended.is_set()
        assert rig.jobs[-1].error is None
        await asyncio.sleep(20)
        await rig.use("a")
        assert await seconds_loaded(rig, "a") == 30
        books = rig.ledger.books["a"].engine
        assert (books.loads, books.restarts) == (2, 0)


@instantly
async def test_the_time_counts_from_the_end_of_the_last_request(reader):
    async with started(reader, "a", idle_unload=3) as rig:
        await rig.ask("a")
        for _ in range(5):
            await asyncio.sleep(2)
            rig.engines.of("a").report()
        assert (rig.states(), rig.supervisors["a"].seconds_to_expiry) == ([State.SERVING], 3)
        rig.engines.of("a").finish()
        assert await seconds_loaded(rig, "a") == 3


@instantly
async def test_a_request_that_arrives_in_time_finds_its_model_loaded(reader, monkeypatch):
    async with started(reader, "a", idle_unload=30) as rig:
        await asyncio.sleep(29)
        asked = await rig.ask_slowly("a", 5, monkeypatch)
        await asked
        assert (rig.states(), len(rig.engines)) == ([State.SERVING], 1)


@instantly
async def test_each_model_has_its_own_time(reader):
    async with started(reader, "ab", idle_unload=30) as rig:
        await asyncio.sleep(10)
        await rig.use("b")
        await rig.until("a", State.UNLOADED)
        assert rig.states() == [State.UNLOADED, State.SERVING]


@instantly
async def test_keep_alive_overrules_the_flag_until_the_model_is_loaded_anew(reader):
    async with started(reader, "a", idle_unload=30) as rig:
        await rig.use("a", keep_alive=math.inf)
        await asyncio.sleep(DAY)
        assert rig.states() == [State.SERVING]
        await rig.use("a", keep_alive=100)
        await rig.use("a")
        assert await seconds_loaded(rig, "a") == 100
        await rig.use("a")
        assert await seconds_loaded(rig, "a") == 30


@instantly
async def test_a_stop_lets_running_requests_finish(reader):
    async with started(reader, "a") as rig:
        job = await rig.ask("a")
        rig.supervisors["a"].ask_to_unload()
        await asyncio.sleep(5)
        assert rig.states() == [State.SERVING]
        rig.engines.of("a").finish()
        assert await seconds_loaded(rig, "a") == 0
        assert (job.ended.is_set(), job.error) == (True, None)


@instantly
async def test_a_request_with_a_keep_alive_of_0_is_served_before_its_model_leaves(reader):
    async with started(reader, "ab") as rig:
        await rig.use("b", keep_alive=0)
        assert await seconds_loaded(rig, "b") == 0
        assert (rig.jobs[-1].ended.is_set(), rig.jobs[-1].error) == (True, None)


@instantly
async def test_stopping_a_model_that_is_not_loaded_changes_nothing(reader):
    async with started(reader, "ab") as rig:
        rig.supervisors["b"].ask_to_unload()
        await settle()
        assert len(rig.engines) == 1
        await rig.use("b")
        await asyncio.sleep(DAY)
        assert rig.states() == [State.SERVING, State.SERVING]


@pytest.mark.parametrize("turns", range(8))
@pytest.mark.parametrize("name", "ab")
@instantly
async def test_a_request_at_any_moment_of_an_unload_is_served_within_the_memory(reader, name, turns):
    async with started(reader, "ab", memory=1) as rig:
        rig.supervisors["a"].ask_to_unload()
        for _ in range(turns):
            await asyncio.sleep(0)
        await rig.use(name)
        assert (rig.jobs[-1].ended.is_set(), rig.jobs[-1].error) == (True, None)
        assert len(rig.engines.alive) <= 1


@instantly
async def test_a_load_waits_until_an_expired_model_is_gone(reader):
    async with started(reader, "ab", memory=1) as rig:
        rig.engines.of("a").exit_seconds = 5
        rig.supervisors["a"].ask_to_unload()
        await rig.until("a", State.UNLOADING)
        await rig.use("b")
        assert rig.engines.most_at_once == 1


@instantly
async def test_files_that_change_during_a_load_are_never_served_under_the_old_config(tmp_path):
    folder = save(random_model(), tmp_path / "a")
    async with started(ModelReader(Settings()), [str(folder)], idle_unload=30) as rig:
        [name] = rig.supervisors
        await rig.until(name, State.UNLOADED)
        job = await rig.ask(name)
        save(random_model(max_position_embeddings=64), folder)
        await rig.until(name, State.SERVING)
        assert "its files changed while it loaded" in str(job.error)
        assert (rig.supervisors[name].model.ctx, len(rig.engines.alive)) == (64, 1)
