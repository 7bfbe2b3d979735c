"""One request's figures while it is in flight."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from .books import Books
from .causes import Cause, Stopwatch
from .clients import Client
from .records import CUT_OFF, Done, Finish, PlainSteps, SequenceCounts, Step, Trace, Work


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
    time to first token, in whatever order the choices are admitted and computed. After `expect_no_output`
    it ends with the request.

    Those three calls alone give the causes `waiting`, `own_prefill` and `own_decode`. The others tell the
    rest apart. A step goes to `Ledger.book_step` and `join_step` before it goes to `prefill` or `output`.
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
        client: Client | None = None,
    ) -> None:
        if trace_id and not trace:
            trace = Trace(trace_id)
        self.books = books
        self.id = request_id
        self.arrival = arrival
        self.key = key
        self.trace = trace
        self.client = client or Client()
        self.work = Work()
        self.waiting_since: float | None = arrival
        self.time_to_first_token: float | None = None
        self.expects_output = True
        self.exemplar = {"request_id": request_id}
        if trace:
            self.exemplar["trace_id"] = trace.trace_id
        self.decode_seconds_by_choice: defaultdict[int, float] = defaultdict(float)  # of those that decoded
        self._user = user
        self._prefill_booked_to: float | None = None
        self._last_outputs: dict[int, float] = {}  # when each choice last had output
        self._sequences: SequenceCounts | None = None
        self._stopwatch = Stopwatch(arrival, books.engine_time(arrival))
        self._plain_prefill = PlainSteps()
        self._last_plain_prefill: tuple[Step, float] | None = None  # with the books' time when it was joined
        self._plain_decode = PlainSteps()
        self._decode_steps = 0
        self._batch_sum = 0  # over those steps
        self._depth_sum = 0  # over its decode tokens
        self._prefill_depth = 0  # of its last chunk, whose band gets the prefill seconds
        self._deepest_prompt = 0
        self._most_sequences = 1
        self._longest_gap = 0.0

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
        self._most_sequences = max(self._most_sequences, running + waiting)

    def expect_no_output(self) -> None:
        """The request's sequences are prefilled and end without a token, as for embeddings and reranking.

        No objective judges it, and it has no output length. Call this before `admit`. Give `prefill` each
        sequence's `depth`, and `count_choices` all unfinished sequences, whether submitted or not.
        """
        self.expects_output = False

    def end_preparing(self, at: float) -> None:
        """All the time since the arrival went to reading the request. Call this before anything else."""
        self._switch("preparing", self.arrival)
        self._switch("waiting", at)

    def await_model(self, at: float) -> None:
        """The request is held until its model has loaded."""
        self._switch("model_load", at)

    def await_engine(self, at: float) -> None:
        """The request joins the scheduler's queue."""
        self._switch("waiting", at)

    def admit(self, at: float, cached_tokens: int = 0) -> None:
        """The scheduler gives the request compute. Only the first admission ends its queue time."""
        self.waiting_since = None
        if self._stopwatch.state != "preempted":  # that lasts until it has caught up
            self._switch("own_prefill" if self.time_to_first_token is None else "own_decode", at)
        self._deepest_prompt = max(self._deepest_prompt, cached_tokens)
        self._book(prompt_tokens=cached_tokens, cached_prompt_tokens=cached_tokens)
        if not self.admitted:
            self._prefill_booked_to = at
            self.leave_queue(at)

    def leave_queue(self, at: float) -> None:
        self._book(queue_seconds=at - self.arrival)
        self.books.histograms.queue.observe(at - self.arrival, self.exemplar, at)

    def wait_again(self, at: float, preempted: bool = True) -> None:
        """The request holds no compute for now. Its prefill or decode clock keeps running."""
        self.waiting_since = at
        self._switch("preempted" if preempted else "waiting", at)

    def join_step(self, step: Step, rows: int, decoding: bool) -> None:
        """One of the request's choices had so many of the step's rows."""
        share = step.seconds_of(rows, decoding)
        self.use_engine(share)
        if decoding:
            self._decode_steps += 1
            self._batch_sum += step.decoding_sequences
            if not (step.prefill_tokens or step.drafted_tokens or step.draft_seconds):
                self._plain_decode.add(step)
        else:
            self._stopwatch.claim_prefill(share)
            if not step.decode_tokens:
                self._add_plain_prefill(step)

    def encode_image(self, at: float, step: Step) -> None:
        """A slice of the encoding of one of the request's images has ended.

        `at` is when, and `step` is the slice: the same two that `Ledger.book_step` has just been given. This
        takes the place of `join_step` and `prefill`. The whole slice is the request's own.
        """
        self.use_engine(step.seconds)
        self._stopwatch.claim_images(step.seconds)
        if self.time_to_first_token is None:
            self._extend_prefill(at)

    def prefill(self, at: float, tokens: int, depth: int | None = None) -> None:
        """Prompt tokens were computed for the first time. After the first output they are late.

        `depth` is how many tokens of their prompt came before them. With one prompt it need not be given.
        """
        if depth is None:
            depth = self.work.prompt_tokens
        self._book(prompt_tokens=tokens)
        self._deepest_prompt = max(self._deepest_prompt, depth + tokens)
        in_step_of_first_output = at == self._prefill_booked_to  # which is still part of the prefill
        if self.time_to_first_token is not None and not in_step_of_first_output:
            self._book(late_prompt_tokens=tokens)
            return
        self._prefill_depth = depth + tokens // 2
        self.books.prefill_depths.add(self._prefill_depth, tokens, seconds=0.0)
        if self.time_to_first_token is None:
            self._extend_prefill(at)
            self._switch("own_prefill", at)

    def end_prefill(self, at: float) -> None:
        """A request that expects no output has completed. `Ledger.close` calls this."""
        self._extend_prefill(at)

    def recompute(self, tokens: int) -> None:
        """Tokens were computed again, after a preemption or for a further choice."""
        self.books.engine.recomputed_tokens += tokens

    def output(self, at: float, tokens: int, choice: int = 0, depth: int | None = None) -> None:
        """A choice got tokens. Those of its first output come from its prompt, and are no decode.

        `depth` is the length of its prompt and its reply before them. With one choice it need not be given.
        """
        previous = self._last_outputs.get(choice)
        self._last_outputs[choice] = at
        histograms = self.books.histograms
        if previous is None:
            self._book(completion_tokens=tokens)
        else:
            if depth is None:
                depth = self.work.prompt_tokens + self.work.completion_tokens
            self._book_decode(tokens, at - previous, depth)
            self.decode_seconds_by_choice[choice] += at - previous
            histograms.token_gap.observe((at - previous) / tokens, self.exemplar, at, times=tokens)
        if self.time_to_first_token is None:
            self._extend_prefill(at)
            self.time_to_first_token = self.work.queue_seconds + self.work.prefill_seconds
            histograms.time_to_first_token.observe(self.time_to_first_token, self.exemplar, at)
        if self._stopwatch.state != "own_decode":
            self._switch("own_decode", at)

    def speculate(self, drafted_tokens: int, accepted_tokens: int) -> None:
        """A step verified draft tokens. `Ledger.book_step` books the same ones as the engine's."""
        self._book(drafted_tokens=drafted_tokens, accepted_tokens=accepted_tokens)

    def use_engine(self, seconds: float) -> None:
        """Charge the request's share of a step to its API key."""
        self._user.engine_seconds += seconds

    def record(self, at: float, finish: Finish, unix_offset: float) -> Done:
        """The request as it would be listed if it ended at `at`. This books nothing."""
        work = replace(self.work)
        if not self.admitted:
            work.queue_seconds = at - self.arrival
        decoded = work.decode_tokens
        stepping_since = self.books.stepping_since if finish in CUT_OFF else None  # the others saw theirs end
        return Done(
            self.id,
            self.books.model,
            self.key,
            finish,
            work,
            ctx=self.books.facts.ctx,
            seconds=at - self.arrival,
            time_to_first_token=self.time_to_first_token,
            trace=self.trace,
            ended_at=at + unix_offset,
            causes=self._stopwatch.read(at, self.books.engine_time(at), stepping_since),
            mean_batch=self._batch_sum / self._decode_steps if self._decode_steps else None,
            longest_gap=self._longest_gap if decoded else None,
            sequences=self._most_sequences,
            depth=self._depth_sum // decoded if decoded else self._deepest_prompt,
            plain_steps={"prefill": replace(self._plain_prefill), "decode": replace(self._plain_decode)},
            client=self.client,
            setup=self.books.setup,
            expects_output=self.expects_output,
        )

    def _switch(self, state: Cause, at: float) -> None:
        self._stopwatch.switch(state, at, self.books.engine_time(at))

    def _add_plain_prefill(self, step: Step) -> None:
        """A step counts once, however many of the request's sequences it holds."""
        joined = (step, self.books.last_step_at)
        if joined != self._last_plain_prefill:
            self._plain_prefill.add(step)
            self._last_plain_prefill = joined

    def _extend_prefill(self, at: float) -> None:
        if self._prefill_booked_to is None:
            self.admit(at)
        else:
            seconds = at - self._prefill_booked_to
            self._book(prefill_seconds=seconds)
            self.books.prefill_depths.add(self._prefill_depth, tokens=0, seconds=seconds)
            self._prefill_booked_to = at

    def _book(self, **amounts: float) -> None:
        for work in (self.work, self.books.work, self._user.work):
            work.add(amounts)

    def _book_decode(self, tokens: int, seconds: float, depth: int) -> None:
        """This runs for every token, and `_book` takes several times as long."""
        for work in (self.work, self.books.work, self._user.work):
            work.completion_tokens += tokens
            work.decode_tokens += tokens
            work.decode_seconds += seconds
        self.books.decode_depths.add(depth, tokens, seconds)
        self._depth_sum += depth * tokens
        if seconds > self._longest_gap:
            self._longest_gap = seconds
