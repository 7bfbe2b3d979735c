"""Gives a prepared request its grammar."""

import asyncio
import hashlib
import io
import itertools
import logging
import pickle
import socket
import sys
from collections import OrderedDict
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..chat.constraints import MAX_SCHEMA_BYTES, Constraint, Demand, cannot_enforce, demand_of
from ..engine.forking import RECEIVE_BYTES, Died, ForkServer
from ..engine.matchers import COMPILE_BYTES, COMPILE_SECONDS, TokenizerSpec
from ..engine.messages import Inbox, encode
from ..errors import RequestError, not_ready
from ..waiting import awake_timeout
from .compiler import Refusal, set_up
from .prepare import Prepared

log = logging.getLogger("tokometer.grammar")

LANE_SECONDS = (0.05, 0.3, COMPILE_SECONDS)  # enough for a schema, for an agent's tools, and the limit
SILENT_SECONDS = 120  # on the wall clock, for a process that is stopped or gets no core
MAX_DEMAND_BYTES = 4 * MAX_SCHEMA_BYTES
CACHE_BYTES = 32 << 20
ENTRY_BYTES = 512  # beside its text
LIMITS = {
    "time": f"it takes over {COMPILE_SECONDS} s to compile",
    "memory": f"it takes over {COMPILE_BYTES >> 20} MiB to compile",
    "stack": "it is too deep to compile",
}

Outcome = Constraint | Refusal


class DemandBuffer(io.BytesIO):
    """Stops the pickler at MAX_DEMAND_BYTES, so that a huge schema costs the event loop no more than that."""

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > MAX_DEMAND_BYTES:
            raise OverflowError
        return super().write(data)


def pickled(demand: Demand) -> bytes:
    """Equal demands give equal bytes."""
    buffer = DemandBuffer()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True  # or the bytes would depend on which equal strings are one object
    try:
        pickler.dump(demand)
    except OverflowError:
        message = (
            f"{demand.field}: the schemas and grammars have over {MAX_DEMAND_BYTES} bytes together; "
            f"for schemas the limit is {MAX_SCHEMA_BYTES}"
        )
        raise RequestError(message, demand.field, "limit_exceeded") from None
    except RecursionError:
        raise cannot_enforce(demand.field, "the schema", LIMITS["stack"]) from None
    return buffer.getvalue()


def size_of(outcome: Outcome) -> int:
    if isinstance(outcome, Refusal):
        return ENTRY_BYTES + sys.getsizeof(outcome.message)
    return ENTRY_BYTES + sum(map(sys.getsizeof, (outcome.grammar, *outcome.skipped)))


class OutcomeCache:
    """The outcomes that were used last, up to CACHE_BYTES."""

    def __init__(self) -> None:
        self._outcomes: OrderedDict[bytes, Outcome] = OrderedDict()
        self._bytes = 0

    def get(self, key: bytes) -> Outcome | None:
        if key in self._outcomes:
            self._outcomes.move_to_end(key)
        return self._outcomes.get(key)

    def add(self, key: bytes, outcome: Outcome) -> None:
        self._outcomes[key] = outcome
        self._bytes += size_of(outcome)
        while self._bytes > CACHE_BYTES:
            _, oldest = self._outcomes.popitem(last=False)
            self._bytes -= size_of(oldest)


class Lane:
    """Lets one compile run at a time. Of those that wait it takes the oldest, newest and smallest by turns.

    So a request does not wait out a flood if it came before it, or after it, or is smaller than its requests.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds  # of processor time, for each
        self._running: asyncio.Event | None = None
        self._waiting: dict[asyncio.Event, int] = {}  # their sizes, oldest first
        self._rules = itertools.cycle((self._oldest, self._newest, self._smallest))

    @asynccontextmanager
    async def turn(self, size: int) -> AsyncIterator[None]:
        called = asyncio.Event()
        self._waiting[called] = size
        self._call_next()
        try:
            await called.wait()
            yield
        finally:
            if self._running is called:
                self._running = None
                self._call_next()
            else:
                del self._waiting[called]

    def _call_next(self) -> None:
        if self._waiting and not self._running:
            rule = next(self._rules)
            self._running = rule()
            del self._waiting[self._running]
            self._running.set()

    def _oldest(self) -> asyncio.Event:
        return next(iter(self._waiting))

    def _newest(self) -> asyncio.Event:
        return next(reversed(self._waiting))

    def _smallest(self) -> asyncio.Event:
        return min(self._waiting, key=self._waiting.__getitem__)


@dataclass
class Compilation:
    task: asyncio.Task[Outcome]
    requests: int = 0  # that wait for it


class Constrainer:
    """Writes and checks the grammars of one model's requests, each in a fork with limits of its own.

    Outcomes are cached, refusals included, and equal requests share one compile. A compile's cost is
    unknown until it has run, so it starts in the quickest lane, and again in the next if it runs out of time.
    """

    def __init__(self, tokenizer: TokenizerSpec, added_tokens: dict[str, int]) -> None:
        self._server = ForkServer(partial(set_up, tokenizer, added_tokens))
        self._starter = ThreadPoolExecutor(1, "grammar")
        self._lanes = [Lane(seconds) for seconds in LANE_SECONDS]
        self._cache = OutcomeCache()
        self._compilations: dict[bytes, Compilation] = {}

    async def apply(self, prepared: Prepared) -> Prepared:
        """The same request, held to its schemas. Raises a RequestError. It may be cancelled."""
        demand = demand_of(prepared.generation, prepared.shape)
        if demand is None:
            return prepared
        outcome = await self._outcome(demand)
        if isinstance(outcome, Refusal):
            raise RequestError(outcome.message, outcome.param, outcome.code)
        if prepared.generation.ignore_eos:
            raise RequestError(
                "ignore_eos cannot be combined with a schema, or a tool that is required or strict",
                "ignore_eos",
            )
        return replace(
            prepared,
            sampling=replace(prepared.sampling, grammar=outcome.grammar),
            shape=replace(prepared.shape, constrained=True),
            skipped_schema_parts=outcome.skipped,
        )

    async def _outcome(self, demand: Demand) -> Outcome:
        data = pickled(demand)
        key = hashlib.sha256(data).digest()
        if outcome := self._cache.get(key):
            return outcome
        if key not in self._compilations:
            self._compilations[key] = Compilation(asyncio.create_task(self._compile(key, data, demand.field)))
        compilation = self._compilations[key]
        compilation.requests += 1
        try:
            return await asyncio.shield(compilation.task)
        finally:
            compilation.requests -= 1
            if not compilation.requests:
                compilation.task.cancel()
                del self._compilations[key]

    async def _compile(self, key: bytes, data: bytes, field: str) -> Outcome:
        for lane in self._lanes:
            async with lane.turn(len(data)):
                answer = await self._attempt(data, lane.seconds)
            if not (isinstance(answer, Died) and answer.cause == "time"):
                break
        if isinstance(answer, Died):
            if answer.cause == "fault":
                log.error("A grammar could not be compiled: %s", answer.detail)
                raise not_ready("The compiler of grammars", "unavailable")
            answer = Refusal.of(cannot_enforce(field, "the schema", LIMITS[answer.cause]))
        self._cache.add(key, answer)
        return answer

    async def _attempt(self, data: bytes, seconds: float) -> Outcome | Died:
        loop = asyncio.get_running_loop()
        slow = seconds > LANE_SECONDS[0]
        try:
            ours, theirs = socket.socketpair()
            with ours:
                async with awake_timeout(SILENT_SECONDS):
                    # Shielded, since the thread must get to close its end.
                    await asyncio.shield(loop.run_in_executor(self._starter, self._start_job, theirs))
                    return await exchange(ours, (data, seconds, slow))
        except OSError as error:
            return Died("fault", str(error) or "its process did not answer")

    def _start_job(self, end: socket.socket) -> None:
        with end:
            self._server.start(end)


async def exchange(job: socket.socket, message: object) -> Outcome | Died:
    loop = asyncio.get_running_loop()
    job.setblocking(False)
    with suppress(ConnectionError):  # its last message says why
        await loop.sock_sendall(job, encode(message))
    inbox = Inbox()
    while data := await loop.sock_recv(job, RECEIVE_BYTES):
        answers: list[Outcome | Died] = inbox.feed(data)
        if answers:
            return answers[0]
    return Died("fault", "its process has gone")
