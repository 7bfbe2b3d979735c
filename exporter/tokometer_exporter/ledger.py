"""The one place where figures are booked."""

import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, cast

from .account import Account, KeyTotals
from .books import RECENT_REQUESTS, Books
from .clients import Client
from .records import CUT_OFF, CacheUse, Done, Finish, ModelStatus, Refusal, Step, Trace, ratio
from .refusals import reason_of
from .sinks import DEFAULT_SINKS, Sink, deliver
from .summary import Summary

NO_MODEL = "(none)"  # stands for the model of a refused request that names none of several


@dataclass(frozen=True)
class Objectives:
    """The seconds that a good request may take to its first token, and on average between tokens."""

    time_to_first_token: float = 5.0
    token_gap: float = 0.2

    def verdict(self, done: Done) -> bool | None:
        """Whether the request met both. None for a client that left before either was missed.

        A watched request is judged by those times that are known, and not at all if none is. Nor is a request
        that expects no output.
        """
        if not done.expects_output:
            return None
        figures = done.figures
        waited = done.time_to_first_token
        if waited is None:
            waited = figures.get("prefill_seconds", 0) if done.watched else done.seconds
        gap = ratio(figures.get("decode_seconds", 0), figures.get("decode_tokens", 0))
        if done.outcome == "failed" or waited > self.time_to_first_token or gap > self.token_gap:
            return False
        is_untimed = done.watched and not (waited or gap)
        return None if done.outcome == "aborted" or is_untimed else True


class Entry(NamedTuple):
    """A finished request, as /v1/requests lists it."""

    cursor: int
    at: float  # on the ledger's clock
    request: Done | Refusal


class Ledger:
    """Every figure of one server, booked once.

    A server writes through the methods, and through the `Account` that `open` returns. It decides nothing
    by reading the ledger back: the attributes are for the views. Each finished request is counted, listed
    among the recent ones, and then handed to each of `sinks`.

    The ledger belongs to one thread, so each view is one snapshot and needs no lock. Every `at` and
    `arrival` is a time on `clock`.
    """

    def __init__(
        self,
        models: Iterable[str],
        keys: Iterable[str] = (),
        objectives: Objectives | None = None,
        clock: Callable[[], float] = time.monotonic,
        sinks: Iterable[Sink] = DEFAULT_SINKS,
    ) -> None:
        self.clock = clock
        self.started = clock()
        self.instance_id = str(uuid.uuid4())
        self.objectives = objectives or Objectives()
        self.books = {model: Books(model, last_step_at=self.started) for model in models}
        self.refused_without_model = 0
        self.refusals_without_model: Counter[str] = Counter()  # the same, by reason
        self.keys = {key: KeyTotals() for key in keys}
        self.http_requests: Counter[tuple[str, int]] = Counter()
        self.entries: deque[Entry] = deque(maxlen=RECENT_REQUESTS)
        self.recent: deque[Done] = deque(maxlen=RECENT_REQUESTS)  # refusals push none of these out
        self.cursor = 0
        self._sinks = tuple(sinks)

    @property
    def unix_offset(self) -> float:
        """What to add to a time on the ledger's clock to get Unix time."""
        return time.time() - self.clock()

    @property
    def default_model(self) -> str:
        """What a refusal is booked under before its model is known."""
        return next(iter(self.books)) if len(self.books) == 1 else NO_MODEL

    @property
    def accounts(self) -> list[Account]:
        """Those of the requests in flight."""
        return [cast(Account, account) for books in self.books.values() for account in books.accounts]

    def summaries(self) -> list[Summary]:
        now = self.clock()
        return [Summary.of(books, now) for books in self.books.values()]

    def in_flight(self) -> list[Done]:
        """Each request in flight, as it would be listed if its client left now."""
        return [account.record(self.clock(), "aborted", self.unix_offset) for account in self.accounts]

    # Models and their engines

    def publish(self, model: str, status: ModelStatus) -> None:
        """Replace the model's status. One that is not loaded has empty caches."""
        self.books[model].set_status(status)

    def publish_cache_use(self, model: str, use: CacheUse) -> None:
        self.books[model].set_cache_use(use)

    def publish_turn(self, model: str, at: float, waits: bool) -> None:
        """Whether the model's engine has work, and must leave the cores to other models."""
        self.books[model].set_turn(at, waits)

    def book_step(self, model: str, at: float, step: Step) -> None:
        self.books[model].book_step(at, step)

    def book_preemptions(self, model: str, sequences: int) -> None:
        self.books[model].engine.preemptions += sequences

    def book_load(self, model: str) -> None:
        self.books[model].engine.loads += 1

    def book_restart(self, model: str) -> None:
        self.books[model].engine.restarts += 1

    # Requests

    def book_response(self, route: str, status: int) -> None:
        """Count an HTTP response. `route` becomes a label, so it must be a pattern, not a client's path."""
        self.http_requests[route, status] += 1

    def publish_preparing(self, model: str, requests: int) -> None:
        """So many requests wait for or use a tokenizer thread or the grammar compiler. None is queued yet."""
        self.books[model].preparing = requests

    def open(
        self,
        request_id: str,
        model: str,
        arrival: float,
        key: str | None = None,
        trace_id: str | None = None,
        trace: Trace | None = None,
        client: Client | None = None,
    ) -> Account:
        """Queue a request. Give `trace`, or `trace_id` if no more of the trace is known."""
        books = self.books[model]
        user = self.keys[key] if key else KeyTotals()
        account = Account(books, request_id, arrival, key, user, trace_id, trace, client)
        books.accounts.add(account)
        user.requests += 1
        return account

    def close(self, account: Account, at: float, finish: Finish) -> Done:
        """End a queued request. Each account is closed exactly once."""
        books = account.books
        books.accounts.remove(account)
        if not account.admitted:
            account.leave_queue(at)
        elif not account.expects_output and finish not in CUT_OFF:
            account.end_prefill(at)
        done = account.record(at, finish, self.unix_offset)
        for cause, seconds in done.causes.items():
            books.causes[cause] += seconds
        books.outcomes[done.outcome] += 1
        self._judge(done)
        self._observe(account, at)
        self.enter(done, at)
        return done

    def refuse(self, refusal: Refusal) -> None:
        """End a request that was never queued."""
        reason = reason_of(refusal.code)
        if books := self.books.get(refusal.model):
            books.outcomes["refused"] += 1
            books.refusals[reason] += 1
        else:
            self.refused_without_model += 1
            self.refusals_without_model[reason] += 1
        self.enter(refusal)

    def settle(self, done: Done) -> None:
        """End a request that its replica cannot. Only its outcome is counted: its work already was."""
        self.books[done.model].outcomes[done.outcome] += 1
        self.enter(done)

    def enter(self, request: Done | Refusal, at: float | None = None) -> None:
        """List a request that has already been counted, here or by a replica, and hand it to the sinks."""
        if isinstance(request, Done):
            self.recent.append(request)
            if not request.watched:
                self.books[request.model].recent.append(request)
        self.cursor += 1
        self.entries.append(Entry(self.cursor, self.clock() if at is None else at, request))
        deliver(request, self._sinks)

    def _judge(self, done: Done) -> None:
        books = self.books[done.model]
        match self.objectives.verdict(done):
            case True:
                books.slo_met += 1
            case False:
                books.slo_missed += 1

    def _observe(self, account: Account, at: float) -> None:
        histograms = account.books.histograms
        work = account.work
        histograms.duration.observe(at - account.arrival, account.exemplar, at)
        if account.admitted:
            histograms.prefill.observe(work.prefill_seconds, account.exemplar, at)
            histograms.prompt_length.observe(work.prompt_tokens, account.exemplar, at)
        if account.admitted and account.expects_output:
            histograms.output_length.observe(work.completion_tokens, account.exemplar, at)
        for seconds in account.decode_seconds_by_choice.values():
            histograms.decode.observe(seconds, account.exemplar, at)
