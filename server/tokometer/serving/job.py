"""One generation request in flight: its choices and its events."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tokometer_exporter.account import Account
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import Finish

from ..chat.lines import LineCutter
from ..engine.messages import Progress, Submit, TokenScore
from ..errors import RequestError
from ..generation import End, Event, ScoredToken, Text
from ..sampling import SamplingParams
from .base_job import BaseJob, Member

if TYPE_CHECKING:  # these import transformers, which takes seconds
    from ..chat.transcriber import Transcriber
    from .prepare import Prepared

SEED_BITS = 64


@dataclass(eq=False, kw_only=True)
class Choice(Member):
    """One of the replies that a request asks for."""

    transcriber: "Transcriber"
    cutter: LineCutter | None = None
    prompt_length: int = 0  # once it is submitted
    tokens: int = 0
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


class Job(BaseJob[Choice]):
    """It has `n` choices for each prompt, and turns the engine's reports into events as they come.

    The reader waits for `news` and calls `take_events`.
    """

    prepared: "Prepared"

    def __init__(
        self,
        prepared: "Prepared",
        account: Account,
        ledger: Ledger,
        cache_scope: str = "",
        on_end: Callable[[BaseJob[Any]], None] = lambda _: None,
    ) -> None:
        self.prepared = prepared
        self.news = asyncio.Event()
        self._events: list[tuple[int, Event]] = []
        self._n = prepared.generation.n
        limits = prepared.generation.line_limits
        self.choices = [
            Choice(
                self,
                index,
                transcriber=prepared.new_transcriber(),
                cutter=LineCutter(limits) if limits else None,
            )
            for index in range(len(prepared.prompts) * self._n)
        ]
        super().__init__(self.choices, account, ledger, cache_scope, on_end)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.transcriber.reasoning_tokens for choice in self.choices)

    def take_events(self) -> list[tuple[int, Event]]:
        events, self._events = self._events, []
        self.news.clear()
        return events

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

    def _submit_first(self) -> None:
        """Each prompt's first choice leads. The others follow once they can take its pages from the cache."""
        self._submit(self.choices[:: self._n])

    def _leads(self, member: Choice) -> bool:
        return member.index % self._n == 0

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
        return self._order(
            prompt,
            max_tokens=max_tokens,
            sampling=sampling,
            stop_tokens=prepared.stop_tokens,
            score_prompt=scored,
            images=prepared.images,
        )

    def _sampling(self, choice: Choice) -> SamplingParams:
        sampling = self.prepared.sampling
        if sampling.seed is None:
            return sampling
        unsigned = sampling.seed % 2**SEED_BITS  # Python would take -5 and 5 for the same seed
        own_range = (choice.index % self._n) << SEED_BITS  # so that a prompt's choices differ
        return replace(sampling, seed=own_range + unsigned)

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

    def _finish(self, choice: Choice, at: float, finish: Finish) -> None:
        events, end = choice.transcriber.finish(finish)
        events = choice.within_limits(events, at)
        if choice.cut and end.finish == "stop":
            end = End("length")
        self._events += [(choice.index, event) for event in (*events, end)]
        super()._finish(choice, at, end.finish)

    def _close(self, at: float) -> None:
        super()._close(at)
        self.news.set()
