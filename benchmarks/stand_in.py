"""An engine that computes nothing, and gives each running sequence one token a step."""

import time
from collections.abc import Callable
from typing import Any

from tokometer.engine.messages import Progress, Report, Submit
from tokometer_exporter.records import ModelFacts, Step

CONTEXT = 8192
PAGE_SIZE = 16
FIRST_TOKEN = 1000  # past the special tokens and single bytes with which vocabularies begin


def reply(length: int) -> range:
    """The tokens that every sequence gets."""
    return range(FIRST_TOKEN, FIRST_TOKEN + length)


class StandIn:
    """Admits every sequence at once. A step sleeps, as a process does while it waits for a GPU."""

    def __init__(self, send: Callable[[Report], None], step_seconds: float) -> None:
        self._send = send
        self._step_seconds = step_seconds
        self._step_ends = 0.0
        self._orders: dict[int, Submit] = {}
        self._given: dict[int, int] = {}  # tokens so far, of the admitted sequences

    @property
    def busy(self) -> bool:
        return bool(self._orders)

    def submit(self, *orders: Submit) -> None:
        self._orders |= {order.sequence: order for order in orders}

    def cancel(self, sequence: int) -> None:
        if sequence in self._orders:
            self._end(sequence)
            self._report(progress=[Progress(sequence, finish="aborted")])

    def step(self) -> None:
        started = time.monotonic()
        if new := [sequence for sequence in self._orders if sequence not in self._given]:
            self._report(admitted=[(sequence, 0) for sequence in new])
        progress = [self._advance(order) for order in list(self._orders.values())]
        # Counted from the last step's end, so that oversleeping does not slow the pace.
        self._step_ends = max(self._step_ends + self._step_seconds, started)
        time.sleep(max(0, self._step_ends - time.monotonic()))
        decoding = len(progress) - len(new)
        step = Step(
            time.monotonic() - started,
            prefill_tokens=sum(each.prompt_tokens for each in progress),
            decode_tokens=decoding,
            sequences=len(progress),
            decoding_sequences=decoding,
        )
        self._report(progress=progress, step=step)

    def _advance(self, order: Submit) -> Progress:
        given = self._given.get(order.sequence, 0)
        self._given[order.sequence] = given + 1
        progress = Progress(order.sequence, rows=1, tokens=[reply(order.max_tokens)[given]])
        if not given:
            progress.rows = progress.prompt_tokens = len(order.prompt)
        if given + 1 == order.max_tokens:
            progress.finish = "length"
            self._end(order.sequence)
        return progress

    def _end(self, sequence: int) -> None:
        del self._orders[sequence]
        self._given.pop(sequence, None)

    def _report(self, **fields: Any) -> None:
        self._send(Report(time.monotonic(), used_pages=len(self._orders), cached_pages=0, **fields))


def install(step_seconds: float) -> None:
    """Call this as an engine's process starts. Its loop and its link to the front stay the real ones."""
    from tokometer.engine import startup  # puts off PyTorch, which the client does not need

    def start_engine(_: object, send: Callable[[Report], None], *__: object) -> tuple[StandIn, ModelFacts]:
        facts = ModelFacts(CONTEXT, CONTEXT // PAGE_SIZE, PAGE_SIZE, weights="no", device="stand-in")
        return StandIn(send, step_seconds), facts

    startup.start_engine = start_engine
