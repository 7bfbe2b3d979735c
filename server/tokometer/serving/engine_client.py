"""The front's side of one engine process."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import CacheUse, ModelFacts, Step

from ..engine.messages import (
    Cancel,
    CannotStart,
    Checked,
    Grant,
    Loading,
    LogLine,
    Progress,
    Proof,
    Proving,
    Ready,
    Recall,
    Report,
    Submit,
    WantsTurn,
    Yielded,
)
from ..errors import RequestError, ShortOfMemory, StartupError, internal_error
from ..waiting import first_of
from .base_job import Member
from .link import Link
from .turns import Turns

if TYPE_CHECKING:  # it imports PyTorch, which takes seconds
    from ..engine.startup import EngineConfig

log = logging.getLogger("tokometer.engine")


class EngineClient:
    """Sends jobs' sequences to one engine, and hands its reports to the ledger and to the jobs.

    It lives as long as its process: `begin_load`, `answered` and `facts` once, then `submit`, and at last
    `stop`, which fails the jobs that are left. When to do which is for the supervisor to decide.
    """

    def __init__(
        self,
        link: Link,
        model: str,
        ledger: Ledger,
        turns: Turns,
        on_loading: Callable[[float], None] = lambda _: None,
    ) -> None:
        self.pid = link.pid
        self.closed = link.closed
        self.idle = asyncio.Event()  # set while the engine has no sequence
        self.idle.set()
        self.worked_at = 0.0  # when it last became idle
        self.proving: Proof | None = None  # what its load has got to, on a GPU
        self.checked: Checked | None = None
        self._link = link
        self._model = model
        self._ledger = ledger
        self._clock = ledger.clock
        self._turns = turns
        self._on_loading = on_loading
        self._answer: Ready | CannotStart | None = None
        self._answered = asyncio.Event()
        self._numbers = itertools.count()
        self._members: dict[int, Member] = {}  # by sequence number
        self._messages = 0  # that have come from the engine
        self._has_turn = False
        self._measuring = False  # it loads, and wants a turn to measure the machine in
        self._logged: set[str] = set()
        link.listen(self._receive)

    @property
    def loaded(self) -> bool:
        return isinstance(self._answer, Ready)

    @property
    def wants_turn(self) -> bool:
        return (self._measuring or bool(self._members)) and not self.closed.is_set()

    def grant_turn(self, seconds: float) -> None:
        self._has_turn = True
        self._publish_turn()
        self._link.send(Grant(seconds))

    def recall_turn(self) -> None:
        self._link.send(Recall())

    def progress(self) -> tuple[int, ...] | None:
        """A value that changes whenever the engine gets further. None while it has no work, or no turn."""
        if self.wants_turn and not self._has_turn:
            return None
        if not self.loaded:
            return self._messages, *self._link.intake()
        return (self._messages,) if self._members else None

    def cpu_seconds(self) -> float:
        return self._link.cpu_seconds()

    def begin_load(self, config: "EngineConfig", logged: set[str]) -> None:
        """The load adds its lines to `logged`, and leaves out of the log those that are there already."""
        self._logged = logged
        self._link.send(config)

    async def answered(self) -> None:
        """Returns once the load has ended, well or badly."""
        await first_of(self._answered.wait(), self.closed.wait())

    async def facts(self) -> ModelFacts:
        """If the model did not load, this stops the engine and raises ShortOfMemory or StartupError."""
        answer = self._answer
        if isinstance(answer, Ready):
            return answer.facts
        status = await self.stop()
        if answer is None:
            raise StartupError(f"the engine process ended with status {status}")
        if answer.needed_bytes:
            raise ShortOfMemory(answer.needed_bytes, answer.memory)
        raise StartupError(answer.reason)

    async def stop(self) -> int:
        """Returns the process's exit status."""
        self.fail_all(RequestError("The engine stopped during this request", None, "engine_failed", 500))
        self._measuring = False
        self._turns.leave(self)
        return await self._link.stop()

    def fail_all(self, error: RequestError) -> None:
        for member in list(self._members.values()):
            member.job.fail(error)

    def submit(self, orders: Mapping[Member, Submit]) -> None:
        was_idle = not self._members
        numbered = []
        for member, order in orders.items():
            member.sequence = next(self._numbers)
            self._members[member.sequence] = member
            numbered.append(replace(order, sequence=member.sequence))
        self.idle.clear()
        self._link.send(numbered)
        if was_idle:
            self._turns.ask(self)
            self._publish_turn()

    def cancel(self, sequence: int) -> None:
        if sequence in self._members:
            self._link.send(Cancel(sequence))

    def forget(self, sequence: int) -> None:
        if sequence not in self._members:
            return
        del self._members[sequence]
        if not self._members:
            self.worked_at = self._clock()
            self.idle.set()
            self._publish_turn()

    def _receive(self, message: Any) -> None:
        self._messages += 1
        match message:
            case Report():
                self._dispatch(message)
            case Yielded():
                self._has_turn = False
                self._measuring = False
                self._turns.yielded(self)
                self._publish_turn()
            case WantsTurn():
                self._measuring = True
                self._turns.ask(self)
            case LogLine():
                self._log(message)
            case Loading(fraction):
                self._on_loading(fraction)
            case Proving(what):
                self.proving = what
            case Checked():
                self.checked = message
            case Ready() | CannotStart():
                self._answer = message
                self._answered.set()

    def _log(self, line: LogLine) -> None:
        if not self.loaded:
            if line.text in self._logged:
                return
            self._logged.add(line.text)
        logging.getLogger(line.logger).log(line.level, "%s", line.text)

    def _dispatch(self, report: Report) -> None:
        """A report may still name a forgotten sequence."""
        self._book_cache(report)
        self._reschedule(report)
        if report.step and report.step.encoding:
            self._book_encoding(report, report.step)
        elif report.step:
            self._book_step(report, report.step)
        for progress in report.progress:
            if member := self._members.get(progress.sequence):
                self._advance(member, report.at, progress)

    def _book_cache(self, report: Report) -> None:
        use = CacheUse(
            report.used_pages, report.cached_pages, report.used_state_slots, report.used_window_pages
        )
        self._ledger.publish_cache_use(self._model, use)
        if report.preempted:
            self._ledger.book_preemptions(self._model, len(report.preempted))

    def _reschedule(self, report: Report) -> None:
        for sequence in (*report.preempted, *report.displaced):
            if member := self._members.get(sequence):
                member.job.preempted(member, report.at)
        for sequence, cached_tokens in report.admitted:
            if member := self._members.get(sequence):
                member.job.admitted(member, report.at, cached_tokens)

    def _book_step(self, report: Report, step: Step) -> None:
        """This comes before any request can end on the step. Drafts count only if their request is open."""
        drafted_tokens = 0
        accepted_tokens = 0
        for progress in report.progress:
            if member := self._members.get(progress.sequence):
                account = member.job.account
                prefilling = progress.prompt_tokens or progress.recomputed_tokens
                account.join_step(step, progress.rows, decoding=not prefilling)
                if progress.drafted_tokens:
                    account.speculate(progress.drafted_tokens, progress.accepted_tokens)
                    drafted_tokens += progress.drafted_tokens
                    accepted_tokens += progress.accepted_tokens
        booked = replace(step, drafted_tokens=drafted_tokens, accepted_tokens=accepted_tokens)
        self._ledger.book_step(self._model, report.at, booked)

    def _book_encoding(self, report: Report, step: Step) -> None:
        self._ledger.book_step(self._model, report.at, step)
        for progress in report.progress:
            if member := self._members.get(progress.sequence):
                member.job.account.encode_image(report.at, step)

    def _advance(self, member: Member, at: float, progress: Progress) -> None:
        job = member.job
        if progress.finish:
            self.forget(progress.sequence)
        try:
            job.advance(member, at, progress)
        except Exception:  # one that got out would close the engine's socket, and fail every request
            log.exception("Cannot read the reply of request %s", job.account.id)
            job.fail(internal_error())

    def _publish_turn(self) -> None:
        self._ledger.publish_turn(
            self._model, self._clock(), waits=bool(self._members) and not self._has_turn
        )
