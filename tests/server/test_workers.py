import asyncio
import threading

import pytest

from tokometer.workers import Worker

DEAR = 250_000
CHEAP = 2_000


def order_of(costs, cancelled=()):
    """The order in which work is done, if all of it arrives while the first piece runs."""

    async def scenario():
        worker = Worker("test")
        released = threading.Event()
        done = []

        def work(number):
            released.wait(60)
            done.append(number)

        tasks = [asyncio.create_task(worker.run(cost, lambda n=n: work(n))) for n, cost in enumerate(costs)]
        await asyncio.sleep(0)
        for number in cancelled:
            tasks[number].cancel()
        await asyncio.sleep(0)
        released.set()
        await asyncio.wait(tasks)
        return done

    return asyncio.run(scenario())


def test_cheap_work_passes_a_queue_of_dear_work():
    assert order_of([DEAR] * 100 + [CHEAP] * 20)[:22] == [0, *range(100, 120), 1]


def test_dear_work_does_not_starve():
    assert order_of([DEAR, DEAR] + [CHEAP] * 500).index(1) == 1 + DEAR // CHEAP


def test_cancelled_work_is_not_begun():
    assert order_of([CHEAP] * 4, cancelled=[0, 2]) == [0, 1, 3]


def test_an_error_reaches_only_its_caller():
    async def scenario():
        worker = Worker("test")
        with pytest.raises(ZeroDivisionError):
            await worker.run(0, lambda: 1 / 0)
        return await worker.run(0, lambda: 1)

    assert asyncio.run(scenario()) == 1
