"""A countdown that is paused and started again, on an event loop whose time is exact."""

import asyncio

import pytest

from tests.support.rig import instantly
from tokometer.waiting import Countdown

SECONDS = 10


def countdown_and_expiries():
    expiries = []
    return Countdown(SECONDS, lambda: expiries.append(asyncio.get_running_loop().time())), expiries


@pytest.mark.parametrize("halt", [Countdown.start, Countdown.pause, Countdown.stop])
@pytest.mark.parametrize("gap", [0, 0.25, 1, 3.5])
@instantly
async def test_it_expires_once_counted_from_the_last_start(halt, gap):
    countdown, expiries = countdown_and_expiries()
    countdown.start()
    await asyncio.sleep(2.5)
    halt(countdown)
    await asyncio.sleep(gap)
    countdown.start()
    await asyncio.sleep(5 * SECONDS)
    assert expiries == [pytest.approx(2.5 + gap + SECONDS)]


@pytest.mark.parametrize("halt", [Countdown.pause, Countdown.stop])
@instantly
async def test_it_does_not_expire_while_halted(halt):
    countdown, expiries = countdown_and_expiries()
    countdown.start()
    await asyncio.sleep(SECONDS - 0.5)
    halt(countdown)
    await asyncio.sleep(5 * SECONDS)
    assert not expiries


@pytest.mark.parametrize("starts", [1, 2])
@instantly
async def test_a_suspension_costs_one_tick(starts):
    countdown, expiries = countdown_and_expiries()
    for _ in range(starts):
        countdown.start()
        await asyncio.sleep(0.25)
    loop = asyncio.get_running_loop()
    loop.suspend(100)
    resumed = loop.time()
    await asyncio.sleep(5 * SECONDS)
    assert expiries == [pytest.approx(resumed + SECONDS - 1)]
