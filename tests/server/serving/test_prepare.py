import asyncio
import threading

from tokometer.models.checkpoint import read_checkpoint
from tokometer.serving.prepare import Preparer
from tokometer.workers import LARGE_COST


def test_a_large_request_holds_up_neither_the_loop_nor_a_small_one(tiny_folder):
    preparer, begun, released = (
        Preparer("tiny", read_checkpoint(tiny_folder)),
        threading.Event(),
        threading.Event(),
    )

    async def both():
        large = asyncio.create_task(preparer.run(LARGE_COST + 1, lambda _: begun.set() or released.wait(60)))
        await asyncio.to_thread(begun.wait, 60)
        small = await preparer.run(10, lambda thread: thread.encode("ab", "prompt", 512))
        released.set()
        return len(small), await large

    assert asyncio.run(both()) == (2, True)
