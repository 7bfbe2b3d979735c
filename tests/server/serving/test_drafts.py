from tests.support.rig import instantly, started
from tokometer.engine.messages import Progress
from tokometer.generation import Generation
from tokometer.serving.service import RequestInfo
from tokometer_exporter.records import Step

LETTER_A = 32  # in the tiny model's vocabulary


@instantly
async def test_a_step_that_ran_after_a_stop_string_adds_no_drafts(reader):
    async with started(reader, ["a"]) as rig:
        generation = Generation([[1]], stop=["A"])
        await rig.service.submit(rig.supervisors["a"], generation, RequestInfo("id", rig.ledger.clock()))
        engine = rig.engines.of("a")
        [sequence] = engine.orders
        engine.report(admitted=[(sequence, 0)])
        for _ in range(2):
            progress = Progress(sequence, rows=4, tokens=[1, LETTER_A], drafted_tokens=3)
            step = Step(0.1, decode_tokens=4, sequences=1, drafted_tokens=3, accepted_tokens=1)
            engine.report(progress=[progress], step=step)
        [done] = rig.finished
        totals = rig.ledger.books["a"].engine
        assert (done.work.drafted_tokens, done.work.accepted_tokens) == (3, 1)
        assert (totals.drafted_tokens, totals.accepted_tokens) == (3, 1)
