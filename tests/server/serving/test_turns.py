"""Engines whose steps take set times, on a loop that skips the waiting."""

import asyncio
import math

import pytest

from tests.support.rig import instantly
from tokometer.serving.turns import PATIENCE_SECONDS, Turns


class Stepper:
    def __init__(self, turns, step_seconds):
        self.turns, self.step_seconds = turns, step_seconds
        self.wants_turn, self.seconds, self.left, self.began_at = False, 0, 0, None

    def want(self):
        self.wants_turn = True
        self.turns.ask(self)
        return self

    def grant_turn(self, seconds):
        self.left = seconds
        self.began_at = self.began_at or asyncio.get_running_loop().time()
        self._step()

    def recall_turn(self):
        self.left = 0

    def _step(self):
        if self.step_seconds < math.inf:
            asyncio.get_running_loop().call_later(self.step_seconds, self._end_step)

    def _end_step(self):
        self.seconds += self.step_seconds
        self.left -= self.step_seconds
        self._step() if self.left > 0 else self.turns.yielded(self)


def new_turns():
    return Turns(asyncio.get_running_loop().time)


@pytest.mark.parametrize("steps", [(0.01, 0.01), (0.01, 1.5), (0.3, 0.002, 1.0)])
@instantly
async def test_busy_engines_get_equal_time_and_never_overlap(steps):
    turns = new_turns()
    engines = [Stepper(turns, seconds).want() for seconds in steps]
    await asyncio.sleep(120)
    assert [each.seconds for each in engines] == pytest.approx([120 / len(steps)] * len(steps), rel=0.05)
    assert sum(each.seconds for each in engines) <= 120.001


@instantly
async def test_a_newcomer_waits_one_step_and_has_earned_no_credit():
    turns = new_turns()
    first = Stepper(turns, 0.5).want()
    await asyncio.sleep(100.1)
    second = Stepper(turns, 0.01).want()
    await asyncio.sleep(20)
    assert second.began_at == pytest.approx(100.5)
    assert [first.seconds - 100, second.seconds] == pytest.approx([10, 10], abs=1)


@instantly
async def test_a_hung_engine_is_passed_over_once():
    turns = new_turns()
    Stepper(turns, math.inf).want()
    healthy = Stepper(turns, 0.01).want()
    await asyncio.sleep(60)
    assert healthy.seconds == pytest.approx(60 - PATIENCE_SECONDS, abs=0.1)


@instantly
async def test_an_engine_with_very_long_steps_goes_on_beside_the_others():
    turns = new_turns()
    slow, quick = Stepper(turns, 10).want(), Stepper(turns, 0.01).want()
    await asyncio.sleep(600)
    assert min(slow.seconds, quick.seconds) > 300


@instantly
async def test_an_engine_that_ends_in_its_turn_blocks_nobody():
    turns = new_turns()
    dying, other = Stepper(turns, math.inf).want(), Stepper(turns, 1).want()
    await asyncio.sleep(0.1)
    dying.wants_turn = False
    turns.leave(dying)
    assert other.began_at == pytest.approx(0.1)
