"""One request in flight: its choices, its events and its account."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from tokometer_exporter.account import Account
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import Finish

from ..chat.lines import LineCutter
from ..engine.messages import Progress, Submit, TokenScore
from ..errors import RequestError
from ..generation import End, Event, ScoredToken, Text
from ..sampling import SamplingParams

if TYPE_CHECKING:  # these import transformers, which takes seconds
    from ..chat.transcriber import Transcriber
    from .prepare import Prepared

# When choices end in different ways, the request is booked with the first of these that applies.
FINISH_ORDER: tuple[Finish, ...] = ("failed", "aborted", "length", "tool_calls", "stop")
SEED_BITS = 64


@dataclass(eq=False)
class Choice:
    """One of the replies that a request asks for. The engine knows it as a sequence."""

    job: "Job"
    index: int
    transcriber: "Transcriber"
    cutter: LineCutter | None = None
    sequence: int | None = None  # once it is submitted
    running: bool = False  # admitted, and not preempted
    prompt_length: int = 0  # once it is submitted
    prefilled: int = 0  # of its prompt, cached or computed
    tokens: int = 0
    finish: Finish | None = None
    stopped: bool = False  # its text has ended the reply, which the engine cannot know

    @property
    def cut(self) -> bool:
        return bool(self.cutter and self.cutter.cut)

    def feed(self, token: int, at: float) -> list[Event]:
        events = self.within_limits(self.transcriber.feed(token), at)
        self.stopped = self.transcriber.stopped or self.cut
        return events

    def within_limits(self, events: list[Event], at: float) -> list[Event]:
        return self.cutter.feed(events, at) if self.cutter else events


class Sequences(Protocol):
    """The engine, as a job sees it."""

    def submit(self, orders: Mapping[Choice, Submit]) -> None:
        """Gives each choice its sequence's number. Reports on it go to the choice's job."""

    def cancel(self, sequence: int) -> None:
        """Ask the engine to drop it. Reports keep coming, up to one that says `aborted`."""

    def forget(self, sequence: int) -> None:
        """Pass on no more reports."""


class Job:
    """A request from the moment that it is queued until it ends, which it does exactly once.

    It has `n` choices for each prompt. The engine's reports come in through `admitted`, `preempted` and
    `advance`, and are booked and turned into events at once, so a slow reader changes no figure. The reader
    waits for `news` and calls `take_events`. By the time that `ended` is set, the account is closed.
    """

    _sequences: Sequences  # these two are given at the start
    ctx: int

    def __init__(
        self,
        prepared: "Prepared",
        account: Account,
        ledger: Ledger,
        cache_scope: str = "",
        on_end: Callable[["Job"], None] = lambda _: None,
    ) -> None:
        self.prepared = prepared
        self.account = account
        self.error: RequestError | None = None
        self.aborted = False
        self.waiting = True  # none of its choices is running
        self.ended = asyncio.Event()
        self.news = asyncio.Event()
        self._ledger = ledger
        self._cache_scope = cache_scope
        self._on_end = on_end
        self._events: list[tuple[int, Event]] = []
        self._n = prepared.generation.n
        limits = prepared.generation.line_limits
        self.choices = [
            Choice(self, index, prepared.new_transcriber(), LineCutter(limits) if limits else None)
            for index in range(len(prepared.prompts) * self._n)
        ]
        self._count_choices()

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.transcriber.reasoning_tokens for choice in self.choices)

    def start(self, sequences: Sequences, ctx: int) -> None:
        """Each prompt's first choice leads. The others follow once they can take its pages from the cache."""
        self._sequences = sequences
        self.ctx = ctx
        self.account.await_engine(self._ledger.clock())
        self._submit(self.choices[:: self._n])

    def take_events(self) -> list[tuple[int, Event]]:
        events, self._events = self._events, []
        self.news.clear()
        return events

    def abort(self) -> None:
        """The client has gone. The account closes when the engine confirms, with its last step booked."""
        if self.aborted or self.ended.is_set():
            return
        self.aborted = True
        for choice in self.choices:
            if choice.sequence is None:
                choice.finish = "aborted"
            elif not choice.finish:
                self._sequences.cancel(choice.sequence)
        self._count_choices()
        if all(choice.finish for choice in self.choices):  # it was still waiting for its model
            self._close(self._ledger.clock())

    def fail(self, error: RequestError) -> None:
        if self.ended.is_set():
            return
        self.error = error
        for choice in self.choices:
            if not choice.finish:
                self._drop(choice)
                choice.finish = "aborted" if self.aborted else "failed"
        self._close(self._ledger.clock())

    def admitted(self, choice: Choice, at: float, cached_tokens: int) -> None:
        choice.running = True
        choice.prefilled += cached_tokens
        self.waiting = False
        self.account.admit(at, cached_tokens if self._leads(choice) else 0)
        self._count_choices()

    def preempted(self, choice: Choice, at: float) -> None:
        choice.running = False
        self._note_waiting(at, preempted=True)

    def advance(self, choice: Choice, at: float, progress: Progress) -> None:
        if progress.prompt_tokens or progress.recomputed_tokens:
            self._book_prompt(choice, at, progress)
        if progress.finish == "failed":
            self.fail(RequestError(f"Generation failed: {progress.error}", None, "generation_failed", 500))
            return
        prompt_done = not choice.tokens and (progress.tokens or progress.finish == "length")
        if prompt_done and self._leads(choice) and not self.aborted:
            self._submit(self.choices[choice.index + 1 : choice.index + self._n])
        used = self._transcribe(choice, at, progress)
        if used:
            self.account.output(at, used, choice.index, depth=choice.prompt_length + choice.tokens)
            choice.tokens += used
        if choice.stopped:
            self._drop(choice)
            self._finish(choice, at, "stop")
        elif progress.finish:
            self._finish(choice, at, progress.finish)
        if self._events:
            self.news.set()

    def _leads(self, choice: Choice) -> bool:
        return choice.index % self._n == 0

    def _submit(self, choices: list[Choice]) -> None:
        if choices:
            self._sequences.submit({choice: self._begin(choice) for choice in choices})

    def _begin(self, choice: Choice) -> Submit:
        """Emit the choice's echo, if it has one, and write its order."""
        prepared = self.prepared
        generation = prepared.generation
        prompt = prepared.prompts[choice.index // self._n]
        choice.prompt_length = len(prompt)
        sampling = self._sampling(choice)
        room = self.ctx - len(prompt)
        max_tokens = room if generation.max_tokens is None else min(room, generation.max_tokens)
        scored = generation.echo and sampling.logprobs is not None
        if generation.echo:
            self._events.append((choice.index, Text(prepared.echoes[choice.index // self._n])))
        if scored:
            self._events.append((choice.index, ScoredToken(prepared.vocabulary.piece(prompt[0]), None, [])))
        return Submit(
            sequence=0,  # numbered as it is submitted
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=sampling,
            stop_tokens=prepared.stop_tokens,
            score_prompt=scored,
            cache_scope=self._cache_scope,
            key=self.account.key or "",
            request=self.account.id,
        )

    def _sampling(self, choice: Choice) -> SamplingParams:
        sampling = self.prepared.sampling
        if sampling.seed is None:
            return sampling
        unsigned = sampling.seed % 2**SEED_BITS  # Python would take -5 and 5 for the same seed
        own_range = (choice.index % self._n) << SEED_BITS  # so that a prompt's choices differ
        return replace(sampling, seed=own_range + unsigned)

    def _book_prompt(self, choice: Choice, at: float, progress: Progress) -> None:
        """A prompt counts once, for its leader. What a follower computes of it is computed again."""
        again = progress.recomputed_tokens
        if not self._leads(choice):
            again += progress.prompt_tokens
        elif progress.prompt_tokens:
            self.account.prefill(at, progress.prompt_tokens, depth=choice.prefilled)
            choice.prefilled += progress.prompt_tokens
        self.account.recompute(again)

    def _transcribe(self, choice: Choice, at: float, progress: Progress) -> int:
        """Returns how many of the tokens belong to the reply: those after a stop string do not."""
        for score in progress.prompt_scores:
            self._events.append((choice.index, self._scored(score)))
        used = 0
        for token in progress.tokens:
            for event in choice.feed(token, at):
                self._events.append((choice.index, event))
            if progress.scores:
                self._events.append((choice.index, self._scored(progress.scores[used])))
            used += 1
            if choice.stopped:
                break
        return used

    def _scored(self, score: TokenScore) -> ScoredToken:
        piece = self.prepared.vocabulary.piece
        return ScoredToken(
            piece(score.token), score.logprob, [(piece(t), logprob) for t, logprob in score.alternatives]
        )

    def _drop(self, choice: Choice) -> None:
        if choice.sequence is not None:
            self._sequences.cancel(choice.sequence)
            self._sequences.forget(choice.sequence)

    def _finish(self, choice: Choice, at: float, finish: Finish) -> None:
        events, end = choice.transcriber.finish(finish)
        events = choice.within_limits(events, at)
        if choice.cut and end.finish == "stop":
            end = End("length")
        self._events += [(choice.index, event) for event in (*events, end)]
        choice.finish = end.finish
        choice.running = False
        if all(other.finish for other in self.choices):
            self._close(at)
        else:
            self._note_waiting(at, preempted=False)

    def _count_choices(self) -> None:
        unfinished = [choice for choice in self.choices if not choice.finish]
        running = [choice for choice in unfinished if choice.running]
        self.account.count_choices(len(running), waiting=len(unfinished) - len(running))

    def _note_waiting(self, at: float, preempted: bool) -> None:
        self._count_choices()
        if not self.waiting and not any(choice.running for choice in self.choices):
            self.waiting = True
            self.account.wait_again(at, preempted)

    def _close(self, at: float) -> None:
        finish = min((choice.finish for choice in self.choices if choice.finish), key=FINISH_ORDER.index)
        self._ledger.close(self.account, at, finish)
        self._on_end(self)
        self.ended.set()
        self.news.set()
