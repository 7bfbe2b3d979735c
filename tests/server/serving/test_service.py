"""Which requests are taken, on a fake engine."""

import pytest

from tests.support.fake_engine import settle
from tests.support.rig import instantly, started
from tokometer.errors import RequestError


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
