"""Holds sequences to grammars. The masks come from other processes, so a step need never wait for one."""

import socket
import threading
import weakref
from contextlib import suppress
from functools import cached_property, partial
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from tokometer_kernels.memory import upload

from .forking import Channel, Died, ForkServer, hand_over
from .matchers import MASK_SECONDS, SEQUENCE_BYTES, Built, Failed, Mask, TokenizerSpec, set_up
from .sequence import SequenceError

CACHE_BYTES = 256 << 20  # for grammars that no sequence is using
LEAST_GRAMMAR_BYTES = 8 << 20  # what any process counts for
LIMITS = {
    "time": f"it takes over {MASK_SECONDS} s of processor time for one token",
    "memory": f"it takes over {SEQUENCE_BYTES >> 20} MiB for one choice",
    "stack": "it is too deep",
}


def failure(message: Died | Failed) -> Failed:
    return Failed(LIMITS.get(message.cause, message.detail)) if isinstance(message, Died) else message


def cannot_start(error: OSError) -> Failed:
    return Failed(f"its process could not start: {error.strerror or error}")


class GrammarProcess:
    """The process that holds one grammar's matcher, and forks it for each sequence.

    No method blocks, since a thread does the talking. The process ends at `close`.
    """

    def __init__(self, server: ForkServer, grammar: str) -> None:
        self.sequences = 0  # that are using it
        self.size: int | None = None  # in bytes, once it is built
        self._failure: Failed | None = None
        self._ends: SimpleQueue[socket.socket | None] = SimpleQueue()
        self._control, theirs = socket.socketpair()
        threading.Thread(target=self._run, args=(server, theirs, grammar), daemon=True).start()

    @property
    def broken(self) -> bool:
        if self._failure:
            return True
        # Once built, the process says nothing more unless it dies.
        return self.size is not None and Channel(self._control).ready(0)

    def follow(self) -> Channel:
        """A channel to a new sequence's process."""
        ours, theirs = socket.socketpair()
        self._ends.put(theirs)
        self.sequences += 1
        return Channel(ours)

    def close(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._ends.put(None)

    def _run(self, server: ForkServer, theirs: socket.socket, grammar: str) -> None:
        with self._control:
            self._build(server, theirs, grammar)
            while end := self._ends.get():
                with end:
                    self._hand_over(end)

    def _build(self, server: ForkServer, theirs: socket.socket, grammar: str) -> None:
        try:
            with theirs:
                server.start(theirs)
        except OSError as error:
            self._failure = cannot_start(error)
            return
        channel = Channel(self._control)
        channel.send(grammar)
        answer = channel.receive()
        if isinstance(answer, Built):
            self.size = max(answer.size, LEAST_GRAMMAR_BYTES)
        elif isinstance(answer, Died):
            self._failure = Failed(f"it could not be built: {answer.detail or answer.cause}")
        else:
            self._failure = answer

    def _hand_over(self, end: socket.socket) -> None:
        if not self._failure:
            try:
                hand_over(self._control, end)
            except OSError as error:
                self._failure = cannot_start(error)
        if self._failure:
            Channel(end).send(self._failure)


class GrammarCache:
    """Keeps the grammars that are in use, and the latest others up to CACHE_BYTES."""

    def __init__(self, tokenizer: TokenizerSpec) -> None:
        self._server = ForkServer(partial(set_up, tokenizer))
        self._processes: dict[str, GrammarProcess] = {}  # the one that was used last is last
        weakref.finalize(self, close_all, self._processes)

    def get(self, grammar: str) -> GrammarProcess:
        process = self._processes.pop(grammar, None)
        if process and process.broken:
            process.close()
            process = None
        self._processes[grammar] = process or GrammarProcess(self._server, grammar)
        return self._processes[grammar]

    def release(self, process: GrammarProcess) -> None:
        """One of its sequences has ended. A build that nobody waits for is dropped."""
        process.sequences -= 1
        room = CACHE_BYTES
        for grammar, each in reversed(list(self._processes.items())):
            if each.sequences:
                continue
            if each.size is None or each.size > room:
                self._processes.pop(grammar).close()
            else:
                room -= each.size


def close_all(processes: dict[str, GrammarProcess]) -> None:
    for process in processes.values():
        process.close()


class GrammarState:
    """How far one sequence has come in its grammar. Only `mask` waits, and only `mask` fails."""

    def __init__(self, cache: GrammarCache, grammar: str) -> None:
        self._cache = cache
        self._mask: Mask | None = None  # None while it is being computed
        self._process: GrammarProcess | None = None
        try:
            process = cache.get(grammar)
            self._channel = process.follow()
        except OSError as error:
            self._mask = cannot_start(error)
        else:
            self._process = process
            self._hang_up = weakref.finalize(self, self._channel.socket.close)

    def ready(self, seconds: float = 0) -> bool:
        """Whether `mask` would return or fail at once. This waits up to `seconds` for that."""
        return self._mask is not None or self._channel.ready(seconds)

    def mask(self, logits: Tensor) -> None:
        """Rule out, in place, the tokens that may not come next. Raises SequenceError."""
        mask = self._wait()
        if isinstance(mask, Failed):
            raise SequenceError(f"the grammar failed: {mask.error}")
        bits = np.frombuffer(mask, np.uint8)
        forbidden = np.unpackbits(~bits, count=len(logits), bitorder="little").view(bool)
        logits.masked_fill_(upload(torch.from_numpy(forbidden), logits.device), -torch.inf)

    def advance(self, token: int) -> None:
        """Start on the next mask. Call it after `mask`."""
        if isinstance(self._wait(), bytes):
            self._mask = None
            self._channel.send(token)

    def close(self) -> None:
        """The sequence has ended. Its process is killed, even in the middle of a mask."""
        if self._process:
            self._hang_up()
            self._cache.release(self._process)
            self._process = None
            self._mask = Failed("its sequence has ended")

    def _wait(self) -> Mask:
        if self._mask is None:
            answer = self._channel.receive()
            self._mask = answer if isinstance(answer, bytes) else failure(answer)
        return self._mask


class Grammars:
    """Starts grammars for one tokenizer, on one thread. It can be pickled until it starts the first."""

    def __init__(self, tokenizer_json: str, vocabulary: int, stop_tokens: frozenset[int]) -> None:
        self.tokenizer = TokenizerSpec(tokenizer_json, vocabulary, stop_tokens)
        self.stop_tokens = stop_tokens

    @cached_property
    def _cache(self) -> GrammarCache:
        return GrammarCache(self.tokenizer)

    def start(self, grammar: str) -> GrammarState:
        """Returns at once. The sequences of one grammar share its compilation."""
        return GrammarState(self._cache, grammar)
