import asyncio

from tokometer.api.sending import UNFINISHED
from tokometer.cluster.wire import Wire

START = {"type": "http.response.start", "status": 200}


def body(text, more=True):
    return {"type": "http.response.body", "body": text, "more_body": more}


def test_pieces_that_come_during_a_pause_are_joined_and_the_end_cuts_it_short():
    async def scenario():
        wire = Wire(b"{}")
        assert (await wire.receive())["body"] == b"{}"
        for message in (START, body(b"a")):
            await wire.send(message)
        assert await wire.take(0) == [START, body(b"a")]

        paused = asyncio.create_task(wire.take(3600))
        for message in (body(b"b"), body(b"c"), body(b"d", more=False)):
            await wire.send(message)
            await asyncio.sleep(0)
        assert await paused == [body(b"bcd", more=False)]
        assert await wire.receive() == {"type": "http.disconnect"}

    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_half_an_event_is_held_back():
    async def scenario():
        wire = Wire(b"{}")
        for message in (body(b"a"), body(b"b") | {UNFINISHED: True}):
            await wire.send(message)
        assert await wire.take(0) == [body(b"a")]
        await wire.send(body(b"c"))
        assert await wire.take(0) == [body(b"bc")]

    asyncio.run(asyncio.wait_for(scenario(), 60))
