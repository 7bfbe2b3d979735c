"""The engine's process. Its argument is the descriptor of a socket to the front."""

import gc
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

from ..errors import ShortOfMemory, StartupError
from ..heap import trim_heap
from ..logs import configure_logging
from .messages import Cancel, CannotStart, Inbox, Loading, Ready, Waiting, encode

RECEIVE_BYTES = 1 << 16


class Front:
    """The engine's end of the socket. Once the front has closed it, both methods raise ConnectionError."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._inbox = Inbox()

    def send(self, message: object) -> None:
        self._socket.sendall(encode(message))

    def receive(self, wait: bool) -> list[Any]:
        """All messages that have arrived: at least one, if `wait`."""
        messages: list[Any] = []
        while True:
            flags = 0 if wait and not messages else socket.MSG_DONTWAIT
            try:
                data = self._socket.recv(RECEIVE_BYTES, flags)
            except BlockingIOError:
                return messages
            if not data:
                raise ConnectionResetError
            messages += self._inbox.feed(data)


def exit_with_the_front() -> None:
    """Standard input is a pipe that closes when the front dies, even in the middle of a load or a step."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def run(front: Front) -> None:
    """Start the engine that the first message describes, then take messages and step until the front goes."""
    # PyTorch is slow to import, and the signals and the watch on the front must be set up before it.
    from .startup import start_engine

    [engine_config] = front.receive(wait=True)
    configure_logging(engine_config.log_format)
    try:
        engine, facts = start_engine(
            engine_config, front.send, lambda fraction: front.send(Loading(fraction))
        )
    except (StartupError, ValueError) as error:
        needed_bytes = error.needed_bytes if isinstance(error, ShortOfMemory) else 0
        front.send(CannotStart(str(error), needed_bytes))
        return
    trim_heap()
    gc.freeze()  # a full collection would otherwise walk all of PyTorch between two tokens
    front.send(Ready(facts))
    while True:
        for message in front.receive(wait=not engine.busy):
            if isinstance(message, Cancel):
                engine.cancel(message.sequence)
            else:
                engine.submit(message)
        if engine.busy:
            with engine_config.turnstile.turn(lambda waiting: front.send(Waiting(waiting))):
                engine.step()


if __name__ == "__main__":
    # Service managers signal the whole group, but only the front knows when the requests have drained.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=exit_with_the_front, daemon=True).start()
    with suppress(ConnectionError):
        run(Front(int(sys.argv[1])))
