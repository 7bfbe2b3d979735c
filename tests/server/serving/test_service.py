"""Which requests are taken, on a fake engine."""

import asyncio

import pytest

from tests.support.fake_engine import settle
from tests.support.rig import instantly, started
from tokometer.errors import RequestError
from tokometer.serving.lifecycle import State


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


@instantly
async def test_a_request_that_is_being_tokenised_fills_only_its_own_models_queue(reader, monkeypatch):
    async with started(reader, "ab", max_queue=1) as rig:
        stuck = await rig.ask_slowly("a", 3600, monkeypatch)
        assert [books.preparing for books in rig.ledger.books.values()] == [1, 0]
        with pytest.raises(RequestError, match="--max-queue"):
            await rig.ask("a")
        await rig.ask("b")
        stuck.cancel()
        await settle()
        await rig.ask("a")
        assert [books.preparing for books in rig.ledger.books.values()] == [0, 0]


@instantly
async def test_health_names_a_model_that_is_loading(reader):
    async with started(reader, "ab") as rig:
        await rig.ask("b")
        await asyncio.sleep(0.7)
        assert rig.service.health() == {"status": "ok", "loading": {"b": 0.5}}
        await rig.until("b", State.SERVING)
        assert rig.service.health() == {"status": "ok"}
