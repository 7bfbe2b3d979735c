"""Engines that do what a test tells them, on an event loop whose time passes only when nothing else can."""

import asyncio
import selectors

from tokometer.engine.messages import Cancel, CannotStart, Grant, Loading, Progress, Ready, Recall, Report
from tokometer_exporter.records import ModelFacts

FREE_BYTES = 9
KILLED = -9


class SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout):
        assert timeout is not None, "every task waits for ever"
        self.now += timeout
        return super().select(0)


class InstantLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._skipping = SkippingSelector()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now

    def suspend(self, seconds):
        """Time passes, and no timer runs."""
        self._skipping.now += seconds

    def run_in_executor(self, executor, function, *arguments):
        """Time would pass beside a real thread."""

        async def inline():
            return function(*arguments)

        return self.create_task(inline())


def run_instantly(coroutine):
    with asyncio.Runner(loop_factory=InstantLoop) as runner:
        return runner.run(coroutine)


async def settle():
    """Let every task run until it waits."""
    await asyncio.sleep(0.001)


class FakeEngine:
    """A Link. It takes `nbytes` of memory, loads in a second, and computes nothing until `finish`."""

    def __init__(self, pid, nbytes, ctx, refusal=None, hangs=False):
        self.pid = pid
        self.closed = asyncio.Event()
        self.name = None
        self.orders = {}
        self.status = None
        self.exit_seconds = 0.0001  # a process takes a moment to go
        self.gone = False  # and with it its memory
        self.computing = True
        self.bytes_read = 0
        self._hangs = hangs  # halfway through its load
        self._nbytes = nbytes
        self._ctx = ctx
        self._refusal = refusal

    def listen(self, on_message):
        self._on_message = on_message

    def say(self, message):
        if not self.closed.is_set():
            self._on_message(message)

    def send(self, message):
        loop = asyncio.get_running_loop()
        match message:
            case list():
                self.orders |= {order.sequence: order for order in message}
            case Grant() | Recall():
                pass  # it never yields, so the others pass it over
            case Cancel(sequence):
                loop.call_soon(self._end, sequence, "aborted", [])
            case config:
                self.name = config.path.name
                self.load(config)

    def load(self, config, memory="host"):
        loop = asyncio.get_running_loop()
        loop.call_later(0.5, self.say, Loading(0.5))
        if not self._hangs:
            loop.call_later(1, self.say, self._answer(config.allowances[memory], memory))

    def cpu_seconds(self):
        return asyncio.get_running_loop().time() if self.computing else 0

    def intake(self):
        return (self.bytes_read,)

    async def stop(self):
        self.exit(KILLED)
        await asyncio.sleep(self.exit_seconds)
        self.gone = True
        return self.status

    def exit(self, status):
        if not self.closed.is_set():
            self.status = status
            self.closed.set()

    def report(self, **fields):
        self.say(Report(asyncio.get_running_loop().time(), len(self.orders), 0, **fields))

    def finish(self):
        """Answer every sequence with one token."""
        for sequence in list(self.orders):
            self.report(admitted=[(sequence, 0)])
            self._end(sequence, "length", [65])

    def _end(self, sequence, finish, tokens):
        if self.orders.pop(sequence, None):
            self.report(progress=[Progress(sequence, tokens=tokens, finish=finish)])

    def _answer(self, allowance, memory):
        if self._refusal:
            return CannotStart(self._refusal)
        budget = allowance.budget or FREE_BYTES
        if allowance.taken + self._nbytes > budget:
            return CannotStart("short of memory", needed_bytes=self._nbytes, memory=memory)
        sizes = {
            "reserved_bytes": self._nbytes,
            "least_bytes": self._nbytes,
            "budget_bytes": budget,
        }
        return Ready(ModelFacts(ctx=self._ctx, memory=memory, **sizes))


class FakeEngines(list):
    """Every engine that was spawned, oldest first. The attributes say how the next ones behave."""

    kind = FakeEngine
    nbytes = 1
    ctx = 100
    refusal = None
    hangs = False
    spawn_error = None
    most_at_once = 0

    async def spawn(self):
        if self.spawn_error:
            raise self.spawn_error
        self.most_at_once = max(self.most_at_once, 1 + sum(not engine.gone for engine in self))
        self.append(self.kind(len(self) + 1, self.nbytes, self.ctx, self.refusal, self.hangs))
        return self[-1]

    @property
    def alive(self):
        return [engine for engine in self if not engine.closed.is_set()]

    def of(self, name):
        [engine] = [engine for engine in self.alive if engine.name == name]
        return engine
