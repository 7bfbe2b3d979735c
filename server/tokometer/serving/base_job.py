"""What every request in flight has: its sequences in the engine, and its account."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from tokometer_exporter.account import Account
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import Finish

from ..engine.messages import Progress, Submit
from ..errors import RequestError

# When sequences end in different ways, the request is booked with the first of these that applies.
FINISH_ORDER: tuple[Finish, ...] = ("failed", "aborted", "length", "tool_calls", "stop")


@dataclass(eq=False)
class Member:
    """One of a job's sequences."""

    job: "BaseJob[Any]"
    index: int
    sequence: int | None = None  # the engine's number for it, once it is submitted
    prefilled: int = 0  # of its prompt, cached or computed
    finish: Finish | None = None


M = TypeVar("M", bound=Member)


class Sequences(Protocol):
    """The engine, as a job sees it."""

    def submit(self, orders: Mapping[Member, Submit]) -> None:
        """Gives each member its sequence's number. Reports on it go to the member's job."""

    def cancel(self, sequence: int) -> None:
        """Ask the engine to drop it. Reports keep coming, up to one that says `aborted`."""

    def forget(self, sequence: int) -> None:
        """Pass on no more reports."""


class Queueable(Protocol):
    """A request in the tokens of one model."""

    @property
    def vocabulary(self) -> object:
        """That of the model as it was when the request was prepared."""

    @property
    def keep_alive(self) -> float | None: ...

    def check_length(self, ctx: int) -> None:
        """Raises a RequestError unless it fits this context."""


class BaseJob(ABC, Generic[M]):
    """A request from the moment that it is queued until it ends, which it does exactly once.

    The engine's reports come in through `admitted`, `preempted` and `advance`, and are booked at once, so a
    slow reader changes no figure. By the time that `ended` is set, the account is closed.
    """

    prepared: Queueable
    _sequences: Sequences  # these two are given at the start
    ctx: int

    def __init__(
        self,
        members: Sequence[M],
        account: Account,
        ledger: Ledger,
        cache_scope: str,
        on_end: Callable[["BaseJob[Any]"], None],
    ) -> None:
        self.account = account
        self.error: RequestError | None = None
        self.aborted = False
        self.waiting = True  # none of its members is running
        self.ended = asyncio.Event()
        self._ledger = ledger
        self._cache_scope = cache_scope
        self._on_end = on_end
        self._unfinished = dict.fromkeys(members)  # in order
        self._running: set[M] = set()  # admitted, and not preempted
        self._finishes: set[Finish] = set()
        self._count_members()

    def start(self, sequences: Sequences, ctx: int) -> None:
        self._sequences = sequences
        self.ctx = ctx
        self.account.await_engine(self._ledger.clock())
        self._submit_first()

    def abort(self) -> None:
        """The client has gone. The account closes when the engine confirms, with its last step booked."""
        if self.aborted or self.ended.is_set():
            return
        self.aborted = True
        for member in list(self._unfinished):
            if member.sequence is None:
                self._mark_finished(member, "aborted")
            else:
                self._sequences.cancel(member.sequence)
        self._count_members()
        if not self._unfinished:  # it was still waiting for its model
            self._close(self._ledger.clock())

    def fail(self, error: RequestError) -> None:
        if self.ended.is_set():
            return
        self.error = error
        for member in list(self._unfinished):
            self._drop(member)
            self._mark_finished(member, "aborted" if self.aborted else "failed")
        self._close(self._ledger.clock())

    def admitted(self, member: M, at: float, cached_tokens: int) -> None:
        self._running.add(member)
        member.prefilled += cached_tokens
        self.waiting = False
        self.account.admit(at, cached_tokens if self._leads(member) else 0)
        self._count_members()

    def preempted(self, member: M, at: float) -> None:
        self._running.discard(member)
        self._note_waiting(at, preempted=True)

    @abstractmethod
    def advance(self, member: M, at: float, progress: Progress) -> None: ...

    @abstractmethod
    def _submit_first(self) -> None: ...

    def _leads(self, member: M) -> bool:
        """Of the members that share a prompt, only one does, and it books the prompt."""
        return True

    def _order(self, prompt: list[int], **fields: Any) -> Submit:
        account = self.account
        return Submit(  # it is numbered as it is submitted
            0, prompt, cache_scope=self._cache_scope, key=account.key or "", request=account.id, **fields
        )

    def _book_prompt(self, member: M, at: float, progress: Progress) -> None:
        """A prompt counts once. What another member computes of it is computed again."""
        again = progress.recomputed_tokens
        if not self._leads(member):
            again += progress.prompt_tokens
        elif progress.prompt_tokens:
            self.account.prefill(at, progress.prompt_tokens, depth=member.prefilled)
            member.prefilled += progress.prompt_tokens
        self.account.recompute(again)

    def _drop(self, member: M) -> None:
        if member.sequence is not None:
            self._sequences.cancel(member.sequence)
            self._sequences.forget(member.sequence)

    def _finish(self, member: M, at: float, finish: Finish) -> None:
        self._mark_finished(member, finish)
        if self._unfinished:
            self._note_waiting(at, preempted=False)
        else:
            self._close(at)

    def _mark_finished(self, member: M, finish: Finish) -> None:
        member.finish = finish
        self._finishes.add(finish)
        self._running.discard(member)
        del self._unfinished[member]

    def _count_members(self) -> None:
        running = len(self._running)
        self.account.count_choices(running, waiting=len(self._unfinished) - running)

    def _note_waiting(self, at: float, preempted: bool) -> None:
        self._count_members()
        if not self.waiting and not self._running:
            self.waiting = True
            self.account.wait_again(at, preempted)

    def _close(self, at: float) -> None:
        self._ledger.close(self.account, at, min(self._finishes, key=FINISH_ORDER.index))
        self._on_end(self)
        self.ended.set()
