"""The engine's process. Its argument is the descriptor of a socket to the front."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..errors import ShortOfMemory, StartupError
from ..heap import long_lived_objects, trim_heap
from .messages import (
    Cancel,
    CannotStart,
    Grant,
    Inbox,
    Loading,
    LogLine,
    Ready,
    Recall,
    WantsTurn,
    Yielded,
    encode,
)
from .turn import Turn

if TYPE_CHECKING:
    from .loop import StepLoop

log = logging.getLogger("tokometer.engine")

RECEIVE_BYTES = 1 << 16


class Front:
    """The engine's end of the socket. Once the front has closed it, its methods raise ConnectionError."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._inbox = Inbox()
        self._sending = threading.Lock()  # any thread may log

    def send(self, message: object) -> None:
        data = encode(message)
        with self._sending:
            self._socket.sendall(data)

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

    @contextmanager
    def turn(self) -> Iterator[None]:
        """One turn for a loading engine, which is sent nothing else."""
        self.send(WantsTurn())
        self.receive(wait=True)
        yield
        self.send(Yielded())


class LogToFront(logging.Handler):
    def __init__(self, front: Front) -> None:
        super().__init__()
        self._front = front

    def emit(self, record: logging.LogRecord) -> None:
        self._front.send(LogLine(record.name, record.levelno, self.format(record)))


def exit_with_the_front() -> None:
    """Standard input is a pipe that closes when the front dies, even in the middle of a load or a step."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def run(front: Front) -> None:
    """Start the engine that the first message describes, then take messages and step until the front goes."""
    # PyTorch is slow to import, and the signals and the watch on the front must be set up before it.
    with long_lived_objects():
        from .startup import start_engine

        [engine_config] = front.receive(wait=True)  # that of a model with images imports transformers
    try:
        engine, facts = start_engine(
            engine_config, front.send, lambda fraction: front.send(Loading(fraction)), front.turn, front.send
        )
    except ShortOfMemory as error:
        front.send(CannotStart(str(error), error.needed_bytes, error.memory))
        return
    except (StartupError, ValueError) as error:
        front.send(CannotStart(str(error)))
        return
    trim_heap()
    gc.freeze()  # a full collection would otherwise walk all of PyTorch between two tokens
    front.send(Ready(facts))
    serve(engine, front)


def serve(engine: "StepLoop", front: Front) -> None:
    turn = Turn(front.send)
    while True:
        for message in front.receive(wait=not (engine.busy and turn.held)):
            match message:
                case Cancel(sequence):
                    engine.cancel(sequence)
                case Grant(seconds):
                    turn.grant(seconds)
                case Recall():
                    turn.give_back()
                case orders:
                    engine.submit(*orders)
        if engine.busy and turn.held:
            with turn.spending():
                engine.step()
        if not engine.busy:
            turn.rest()


def main() -> None:
    # Service managers signal the whole group, but only the front knows when the requests have drained.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=exit_with_the_front, daemon=True).start()
    front = Front(int(sys.argv[1]))
    logging.basicConfig(format="%(message)s", handlers=[LogToFront(front)])
    log.setLevel(logging.INFO)
    logging.captureWarnings(True)
    status = 0
    try:
        run(front)
    except ConnectionError:
        pass
    except Exception:
        status = 1
        log.exception("The engine failed")
    finally:
        os._exit(status)  # the socket must not close first, or the front's kill would hide this status


if __name__ == "__main__":
    main()
