"""The engine's response, however the network cuts it and however slowly the client reads."""

import asyncio
import random
import socket
from contextlib import closing

import h11
import pytest

from tests.support.server import wait_for
from tests.support.watching import Answer, StandIn, watching
from tokometer_exporter.watch.exchange import Broken, Exchange
from tokometer_exporter.watch.relay import whole

HEAD = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
PIECES = [b"1", b"1\r\nb\r\n", b"\r\n", b"0\r\n\r\n", b"token " * 9]  # some look like chunks themselves


async def received(reads, chance):
    """The body, of which a random part is taken at once and the rest given back."""
    ours, theirs = socket.socketpair()
    _, exchange = await asyncio.get_running_loop().create_connection(Exchange, sock=ours)
    body = bytearray()

    def take(piece):
        if chance.random() < 0.3:
            return piece
        body.extend(piece)
        return b""

    async def pause(most):
        for _ in range(chance.randrange(most)):
            await asyncio.sleep(0)

    async def engine():
        theirs.recv(1000)
        for data in reads:
            theirs.sendall(data)
            await pause(8)
        theirs.close()

    with closing(exchange), theirs:
        await exchange.send(h11.Request(method="GET", target="/", headers=[("host", "a")]), whole(b""))
        sending = asyncio.create_task(engine())
        assert (await exchange.head()).status_code == 200
        while left := await exchange.body(take):
            await pause(12)
            body += left
        await sending
    return body


def test_the_body_is_whole_and_in_order():
    chance = random.Random(1)
    for _ in range(200):
        pieces = chance.choices(PIECES, k=12)
        reads = [HEAD]
        for piece in pieces:
            chunk = b"%x\r\n%b\r\n" % (len(piece), piece)
            cut = chance.choice([0, 0, 3, -2, chance.randrange(len(chunk))])
            reads += [chunk[:cut], chunk[cut:]]
        assert asyncio.run(received([*reads, b"0\r\n\r\n"], chance)) == b"".join(pieces)


@pytest.mark.parametrize("reads", [[], [b"nonsense\r\n\r\n"], [HEAD, b"1\r\na\r\n", b"1\r\nb\r\n"]])
def test_a_response_that_is_cut_short_or_malformed_raises(reads):
    with pytest.raises(Broken):
        asyncio.run(received(reads, random.Random(1)))


def test_a_client_that_does_not_read_holds_the_engine_back_and_loses_nothing():
    pieces = [b"%07d\n" % number * 1000 for number in range(8000)]  # far more than the sockets hold
    sent = []

    def counted():
        for piece in pieces:
            sent.append(piece)
            yield piece

    with (
        StandIn({"/large": Answer(counted())}) as engine,
        watching(engine.url, "--proxy") as proxy,
        proxy.http.stream("GET", "/large") as response,
    ):

        def is_stalled():
            before = len(sent)
            proxy.stats()
            return before == len(sent)

        wait_for(is_stalled)
        assert len(sent) < len(pieces)
        assert response.read() == b"".join(pieces)
