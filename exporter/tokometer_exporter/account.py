"""One request's figures while it is in flight."""

from collections import defaultdict
from dataclasses import dataclass, field

from .books import Books
from .records import SequenceCounts, Trace, Work


@dataclass
class KeyTotals:
    """What the holder of one API key has used."""

    work: Work = field(default_factory=Work)
    engine_seconds: float = 0.0
    requests: int = 0


class Account:
    """Books one request, from `Ledger.open` to `Ledger.close`.

    Call `admit` first, then `prefill` and `output` as steps end. Each call books tokens together with the
    seconds that they took: to the request, to its model and to its API key. So a speed taken between any two
    polls is true. Every `at` is on the ledger's clock.

    The prefill ends at the first output of any choice. Queue and prefill seconds therefore add up to the
    time to first token, in whatever order the choices are admitted and computed.
    """

    def __init__(
        self,
        books: Books,
        request_id: str,
        arrival: float,
        key: str | None,
        user: KeyTotals,
        trace_id: str | None,
        trace: Trace | None = None,
    ) -> None:
        if trace_id and not trace:
            trace = Trace(trace_id)
        self.books = books
        self.id = request_id
        self.arrival = arrival
        self.key = key
        self.trace = trace
        self.work = Work()
        self.waiting_since: float | None = arrival
        self.time_to_first_token: float | None = None
        self.exemplar = {"request_id": request_id}
        if trace:
            self.exemplar["trace_id"] = trace.trace_id
        self.decode_seconds_by_choice: defaultdict[int, float] = defaultdict(float)  # of those that decoded
        self._user = user
        self._prefill_booked_to: float | None = None
        self._last_outputs: dict[int, float] = {}  # when each choice last had output
        self._sequences: SequenceCounts | None = None

    @property
    def admitted(self) -> bool:
        return self._prefill_booked_to is not None

    @property
    def sequences(self) -> SequenceCounts:
        """Until its choices are counted, a request is one sequence."""
        if self._sequences is not None:
            return self._sequences
        return SequenceCounts(running=1) if self.waiting_since is None else SequenceCounts(waiting=1)

    def count_choices(self, running: int, waiting: int) -> None:
        """Of the request's unfinished choices, so many hold a slot in the batch and so many wait for one."""
        self._sequences = SequenceCounts(running, waiting)

    def admit(self, at: float, cached_tokens: int = 0) -> None:
        """The scheduler gives the request compute. Only the first admission ends its queue time."""
        self.waiting_since = None
        self._book(prompt_tokens=cached_tokens, cached_prompt_tokens=cached_tokens)
        if not self.admitted:
            self._prefill_booked_to = at
            self.leave_queue(at)

    def leave_queue(self, at: float) -> None:
        self._book(queue_seconds=at - self.arrival)
        self.books.histograms.queue.observe(at - self.arrival, self.exemplar, at)

    def wait_again(self, at: float) -> None:
        """The request holds no compute for now. Its prefill or decode clock keeps running."""
        self.waiting_since = at

    def prefill(self, at: float, tokens: int) -> None:
        """Prompt tokens were computed for the first time. After the first output they are late."""
        self._book(prompt_tokens=tokens)
        if self.time_to_first_token is None:
            self._extend_prefill(at)
        elif at != self._prefill_booked_to:  # the step of the first output is still part of the prefill
            self._book(late_prompt_tokens=tokens)

    def recompute(self, tokens: int) -> None:
        """Tokens were computed again, after a preemption or for a further choice."""
        self.books.engine.recomputed_tokens += tokens

    def output(self, at: float, tokens: int, choice: int = 0) -> None:
        """A choice got tokens. Those of its first output come from its prompt, and are no decode."""
        previous = self._last_outputs.get(choice)
        self._last_outputs[choice] = at
        histograms = self.books.histograms
        if previous is None:
            self._book(completion_tokens=tokens)
        else:
            self._book_decode(tokens, at - previous)
            self.decode_seconds_by_choice[choice] += at - previous
            histograms.token_gap.observe((at - previous) / tokens, self.exemplar, at, times=tokens)
        if self.time_to_first_token is None:
            self._extend_prefill(at)
            self.time_to_first_token = self.work.queue_seconds + self.work.prefill_seconds
            histograms.time_to_first_token.observe(self.time_to_first_token, self.exemplar, at)

    def speculate(self, drafted_tokens: int, accepted_tokens: int) -> None:
        """A step verified draft tokens. `Ledger.book_step` books the same ones as the engine's."""
        self._book(drafted_tokens=drafted_tokens, accepted_tokens=accepted_tokens)

    def use_engine(self, seconds: float) -> None:
        """Charge the request's share of a step to its API key."""
        self._user.engine_seconds += seconds

    def _extend_prefill(self, at: float) -> None:
        if self._prefill_booked_to is None:
            self.admit(at)
        else:
            self._book(prefill_seconds=at - self._prefill_booked_to)
            self._prefill_booked_to = at

    def _book(self, **amounts: float) -> None:
        for work in (self.work, self.books.work, self._user.work):
            work.add(amounts)

    def _book_decode(self, tokens: int, seconds: float) -> None:
        """This runs for every token, and `_book` takes several times as long."""
        for work in (self.work, self.books.work, self._user.work):
            work.completion_tokens += tokens
            work.decode_tokens += tokens
            work.decode_seconds += seconds
