"""How much of a long text is tokenised before it is refused."""

import asyncio
import threading

import pytest

from tokometer.chat.length import PIECE_CHARACTERS, check_rough_length
from tokometer.errors import RequestError
from tokometer.workers import Worker

MEGA = 1 << 20


class RunTokenizer:
    """Has a token for 64 characters, as real ones have for dashes."""

    def __init__(self, on_encode=lambda: None):
        self.read = 0
        self._on_encode = on_encode

    def encode(self, text, **_):
        self.read += len(text)
        self._on_encode()
        return [0] * (len(text) // 64)


@pytest.mark.parametrize(
    ("ctx", "code", "read"), [(8192, "context_length_exceeded", MEGA), (131_072, "limit_exceeded", 2 * MEGA)]
)
def test_a_huge_text_of_few_tokens_is_refused_from_its_start(ctx, code, read):
    tokenizer = RunTokenizer()
    with pytest.raises(RequestError) as refusal:
        check_rough_length(tokenizer, "-" * 8_000_000, ctx, "prompt")
    assert (refusal.value.code, tokenizer.read) == (code, read)
    check_rough_length(tokenizer, "-" * read, ctx, "prompt")  # this one gets an exact count


def test_counting_stops_at_the_next_piece_when_nobody_waits():
    begun, left = threading.Event(), threading.Event()
    tokenizer = RunTokenizer(lambda: begun.set() or left.wait(60))

    async def leave():
        worker = Worker("test")
        task = asyncio.create_task(
            worker.run(0, lambda: check_rough_length(tokenizer, "-" * MEGA, 8, "prompt"))
        )
        await asyncio.to_thread(begun.wait, 60)
        task.cancel()
        left.set()
        return await worker.run(0, lambda: tokenizer.read)

    assert asyncio.run(leave()) == PIECE_CHARACTERS
