import asyncio
import threading

import pytest

from tokometer.errors import RequestError
from tokometer.generation import Generation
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


@pytest.fixture(scope="module")
def prepare(tiny_folder):
    preparer = Preparer("tiny", read_checkpoint(tiny_folder))
    return lambda generation: asyncio.run(
        preparer.run(0, lambda thread: preparer.prepare(thread, generation, ctx=131_072))
    )


@pytest.mark.parametrize(
    ("generation", "max_tokens"),
    [
        (Generation(["a"]), None),
        (Generation(["a"], sampling={"logprobs": 5}), None),
        (Generation(["a"], sampling={"logprobs": 20}), 2**20 // 22),
        (Generation(["a"], max_tokens=10**9), 10**9),
        (Generation([[1] * 8000] * 32, sampling={"logprobs": 1}, echo=True, max_tokens=1), 1),
        (Generation([[1] * 100, [1] * 200], n=64, echo=True), (2**20 // 64 - 300) // 2),
    ],
)
def test_the_usual_limit_on_a_reply_admits_ordinary_requests(prepare, generation, max_tokens):
    assert prepare(generation).generation.max_tokens == max_tokens


def test_each_prompt_is_echoed_once_for_all_its_choices(prepare):
    assert prepare(Generation(["ab", "c"], n=3, echo=True, max_tokens=1)).echoes == ["ab", "c"]
    assert prepare(Generation(["ab", "c"])).echoes == []


def test_a_list_of_prompts_is_limited_in_total(prepare):
    with pytest.raises(RequestError, match="more than 1048576 tokens"):
        prepare(Generation([[1] * 10_000] * 128, max_tokens=1))
