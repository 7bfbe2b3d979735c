import math

import pytest

from tokometer.engine.pacer import PLAIN_STEP_LIFE, SMALLEST_CHUNK, Pacer
from tokometer.engine.peaks import Peaks
from tokometer_exporter.books import Step

PEAKS = Peaks(bytes_per_second=1e10, operations_per_second=1e11)


def pacer_for(weights, largest_chunk=512):
    """A model with a byte for each weight, whose tokens cost twice as much at position 1,000."""
    return Pacer(largest_chunk, lambda position: (weights, 2 * weights * (1 + position / 1000)), PEAKS)


def test_chunks_follow_the_measured_step_time_and_the_depth():
    pacer = pacer_for(1e6)
    pacer.observe(Step(2.0, prefill_tokens=200))
    streaming, quiet = pacer.prefill_budget(streaming=True), pacer.prefill_budget(streaming=False)
    assert [streaming(0), quiet(0), quiet(1000), quiet(10**6)] == pytest.approx(
        [30, 50, 25, SMALLEST_CHUNK], abs=1
    )
    pacer.observe(Step(0.01, prefill_tokens=200))
    assert pacer.prefill_budget(streaming=True)(0) == 512


@pytest.mark.parametrize(("weights", "tokens"), [(1e6, 512), (1e8, 160), (1e9, 70), (1e11, 16)])
def test_the_first_chunk_suits_the_model(weights, tokens):
    assert pacer_for(weights).prefill_budget(streaming=False)(0) == pytest.approx(tokens, abs=1)


@pytest.mark.parametrize("decode_seconds", [0.4, 3.0])
def test_beside_slow_decode_steps_a_prompt_gets_half_of_the_time(decode_seconds):
    pacer, token_seconds = pacer_for(1e9), 0.01
    for _ in range(3):
        pacer.observe(Step(decode_seconds, decode_tokens=1, bytes_read=1e9))
    for _ in range(20):
        tokens = pacer.prefill_budget(streaming=True)(0)
        pacer.observe(Step(decode_seconds + tokens * token_seconds, tokens, decode_tokens=1, bytes_read=1e9))
    assert tokens * token_seconds == pytest.approx(decode_seconds, rel=0.1)


@pytest.mark.parametrize("slowness", [1, 20])
def test_a_prompt_that_arrives_with_the_stream_gets_its_half_too(slowness):
    pacer, token_seconds = pacer_for(1e10), slowness * 0.2
    decode_seconds = slowness * 12
    for _ in range(20):
        tokens = pacer.prefill_budget(streaming=True)(0)
        seconds = decode_seconds + tokens * token_seconds
        pacer.observe(Step(seconds, tokens, decode_tokens=1, bytes_read=1.18e11))
    assert tokens * token_seconds == pytest.approx(decode_seconds, rel=0.1)


def test_a_fixed_cost_that_the_peaks_do_not_explain_leaves_chunks_large():
    pacer = pacer_for(1e6)
    for _ in range(40):
        tokens = pacer.prefill_budget(streaming=True)(0)
        pacer.observe(Step(0.35, tokens, decode_tokens=1, bytes_read=4e6))
    assert tokens == 512


def test_one_interrupted_step_does_not_make_the_model_a_slow_one():
    pacer = pacer_for(1e8)
    before = pacer.prefill_budget(streaming=True)(0)
    pacer.observe(Step(500, decode_tokens=1, bytes_read=1e8))
    assert pacer.prefill_budget(streaming=True)(0) == before


def test_drafts_are_priced_by_what_their_rows_cost():
    pacer, plain = pacer_for(1e6), Step(0.1, decode_tokens=1, sequences=1)
    pacer.observe(Step(0.5, prefill_tokens=100))
    pacer.observe(plain)
    assert pacer.row_cost() == pytest.approx(0.05)
    for _ in range(50):
        pacer.observe(Step(0.1 + 4 * 0.06, decode_tokens=5, sequences=1, drafted_tokens=4))
    assert pacer.row_cost() == pytest.approx(0.6, abs=0.01)
    for _ in range(300):
        pacer.observe(plain)
    assert pacer.row_cost() == pytest.approx(0.05)


def test_a_drafters_time_is_priced_only_against_recent_plain_steps_of_its_batch():
    pacer, plain = pacer_for(1e6), Step(0.1, decode_tokens=1, sequences=1)
    pacer.observe(Step(5, decode_tokens=1, sequences=1))  # interrupted
    assert pacer.steps_per_second(1) == math.inf
    pacer.observe(plain)
    assert (pacer.steps_per_second(1), pacer.steps_per_second(2)) == (10, math.inf)
    for _ in range(PLAIN_STEP_LIFE):
        pacer.observe(Step(0.2, decode_tokens=5, sequences=1, drafted_tokens=4))
    assert pacer.steps_per_second(1) == math.inf
    pacer.observe(plain)
    assert pacer.steps_per_second(1) == 10
