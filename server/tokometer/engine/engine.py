"""The step loop: schedule, run, sample, report."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokometer_exporter.records import Step
from tokometer_kernels.interface import Sampling
from tokometer_kernels.memory import upload

from ..models.decoder import Decoder
from ..models.fallback import FallbackModel
from .device_runner import DeviceRunner
from .drafter import Drafter
from .fallback import FallbackRunner
from .messages import Progress, Report, Submit
from .pacer import Pacer
from .runner import Runner, most_rows
from .sampler import Sampler
from .scheduler import Plan, Scheduler
from .sequence import Chunk, Sequence, SequenceError
from .task import BatchEntry, Task

if TYPE_CHECKING:  # benchmarks/gpu.py runs an engine on machines without llguidance
    from .grammar import Grammars


class Engine:
    """Continues prompts on one model, in batches. One thread submits, cancels, and steps while it is `busy`.

    All results go to `emit`, before the call that caused them returns. Each submitted sequence gets exactly
    one Progress with a `finish`, which is its last. A fault in one sequence, such as logits that are not
    finite or a grammar that fails, ends that sequence alone.
    """

    def __init__(
        self,
        model: Decoder | FallbackModel,
        pages: int,
        emit: Callable[[Report], None],
        max_batch: int = 32,
        prefill_chunk: int = 512,
        speculate: bool = False,
        grammars: "Grammars | None" = None,
        clock: Callable[[], float] = time.monotonic,
        state_slots: int = 0,
        graphs: bool = True,
    ) -> None:
        self._kernels = model.kernels
        self._emit = emit
        self._speculate = speculate and isinstance(model, Decoder)
        self._grammars = grammars
        self._clock = clock
        self._scheduler = Scheduler(pages, max_batch, state_slots, share_pages=isinstance(model, Decoder))
        max_rows = most_rows(prefill_chunk, max_batch)
        self._runner: Runner | FallbackRunner
        if isinstance(model, FallbackModel):
            self._runner = FallbackRunner(model)
        elif model.kernels.asynchronous:
            self._runner = DeviceRunner(model, pages, state_slots, max_rows, max_batch, graphs)
        else:
            self._runner = Runner(model, pages, state_slots, max_rows, max_batch)
        self._pacer = Pacer(prefill_chunk)
        self._tasks: dict[int, Task] = {}

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def warm_up(self) -> None:
        self._runner.warm_up()

    def submit(self, order: Submit) -> None:
        grammar = None
        if order.sampling.grammar and self._grammars:
            try:
                grammar = self._grammars.start(order.sampling.grammar)
            except SequenceError as error:
                self._report(self._clock(), [Progress(order.sequence, finish="failed", error=str(error))])
                return
        sequence = Sequence(order.sequence, list(order.prompt), order.cache_scope, order.score_prompt)
        grammar_ends = self._grammars.stop_tokens if self._grammars else frozenset[int]()
        sampler = Sampler(order.sampling, order.prompt, grammar, order.stop_tokens, grammar_ends)
        drafter = Drafter(sequence.tokens) if self._speculate else None
        self._tasks[sequence.id] = Task(order, sequence, sampler, drafter)
        self._scheduler.add(sequence)

    def cancel(self, sequence: int) -> None:
        """Does nothing if the sequence has already ended."""
        task = self._tasks.pop(sequence, None)
        if task:
            self._scheduler.remove(task.sequence)
            self._report(self._clock(), [Progress(sequence, finish="aborted")])

    def step(self) -> None:
        """Compute one batch and report it. The engine must be busy."""
        started = self._clock()
        evictions_before = self._scheduler.pool.evictions
        plan = self._schedule()
        if plan.admitted or plan.preempted:
            self._report_plan(started, plan)

        entries = self._begin_entries(plan.chunks)
        logit_rows = [entry.logit_rows for entry in entries]
        logits = self._runner.run(plan.chunks, logit_rows)

        for entry in entries:
            entry.read_prompt(logits)
        sampling = [entry for entry in entries if entry.wants_token]
        if sampling:
            self._sample(sampling, logits)
        else:  # sampling waits for the device, and without it only the launch would be timed
            self._kernels.synchronize()

        for entry in entries:
            self._record(entry)
        bytes_read, operations = self._runner.cost(plan.chunks, sum(logit_rows))
        ended = self._clock()

        decoding = [entry for entry in entries if entry.chunk.decoding]
        step = Step(
            seconds=ended - started,
            prefill_tokens=sum(chunk.rows for chunk in plan.chunks if not chunk.decoding),
            decode_tokens=sum(entry.chunk.rows for entry in decoding),
            sequences=len(entries),
            decoding_sequences=len(decoding),
            bytes_read=bytes_read,
            operations=operations,
            evicted_pages=self._scheduler.pool.evictions - evictions_before,
            drafted_tokens=sum(entry.progress.drafted_tokens for entry in decoding),
            accepted_tokens=sum(entry.progress.accepted_tokens for entry in decoding),
        )
        self._pacer.observe(step)
        self._report(ended, [entry.progress for entry in entries], step)

    def _schedule(self) -> Plan:
        decoding = [self._tasks[sequence.id] for sequence in self._scheduler.running if sequence.decoding]
        budget = self._pacer.prefill_budget(streaming=bool(decoding))
        return self._scheduler.schedule(budget, self._drafts(decoding))

    def _drafts(self, decoding: list[Task]) -> dict[int, list[int]]:
        # A draft's row delays every sequence in the batch, and can gain a token for only one.
        cost = self._pacer.row_cost() * len(decoding)
        return {
            task.sequence.id: task.drafter.propose(task.tokens_left - 1, cost)  # one token needs no draft
            for task in decoding
            if task.drafter
        }

    def _begin_entries(self, chunks: list[Chunk]) -> list[BatchEntry]:
        entries = []
        first_row = 0
        for chunk in chunks:
            entry = BatchEntry.begin(self._tasks[chunk.sequence.id], chunk, first_row)
            entries.append(entry)
            first_row += entry.logit_rows
        return entries

    def _sample(self, entries: list[BatchEntry], logits: Tensor) -> None:
        """Give each sequence its next token, and one more for each draft token that proves right.

        A sequence that ends in t, with the draft [a, b], has rows of logits for t, a and b. If t's row gives
        a, then a's row is valid and is sampled too, and so on. If it gives another token, that one is the
        output and the later rows go unused. Each token gets the draw that it would get without a draft, so
        the output is the same.

        Sampling goes in rounds, each one call of the kernels for all sequences that still want a token.
        """
        while entries:
            draws = [self._draws(entry) for entry in entries]
            rows = self._adjusted_rows(entries, draws, logits)
            tokens = self._kernels.sample(rows, [draw for own in draws for draw in own])
            self._accept(entries, draws, tokens, logits)
            entries = [entry for entry in entries if entry.wants_token]

    def _draws(self, entry: BatchEntry) -> list[Sampling]:
        """A draw for each row that the entry samples in this round.

        On a CPU that is one row. On a GPU another wait costs more than rows that go unused, so the draft's
        rows are sampled too, before it is known whether they are valid.
        """
        ahead = len(entry.chunk.drafts) - len(entry.progress.tokens) if self._kernels.asynchronous else 0
        return entry.task.sampler.next_draws(ahead)

    def _adjusted_rows(
        self, entries: list[BatchEntry], draws: list[list[Sampling]], logits: Tensor
    ) -> Tensor:
        """A row of logits for each draw, with penalties, biases and grammars applied."""
        picked: list[int] = []
        adjusting: list[tuple[BatchEntry, int]] = []  # each has one draw; this is its place in `picked`
        for entry, own in zip(entries, draws, strict=True):
            if entry.task.sampler.adjusts_logits:
                adjusting.append((entry, len(picked)))
            picked += range(entry.next_row, entry.next_row + len(own))
        if not adjusting and len(picked) == len(logits):
            return logits
        # Indexing copies, which leaves the model's own logits for the logprobs.
        rows = logits[upload(torch.tensor(picked), logits.device)]
        for entry, place in adjusting:
            entry.adjust(rows[place])
        return rows

    def _accept(
        self, entries: list[BatchEntry], draws: list[list[Sampling]], tokens: list[int], logits: Tensor
    ) -> None:
        """Hand each entry the tokens of its draws."""
        first = 0
        for entry, own in zip(entries, draws, strict=True):
            entry.accept(tokens[first : first + len(own)], logits)
            first += len(own)

    def _record(self, entry: BatchEntry) -> None:
        """Tell the scheduler how far the sequence got, and drop it if it has ended."""
        sequence = entry.task.sequence
        if entry.progress.finish != "failed":  # its pages may hold NaN, and must not be shared
            self._scheduler.record(sequence, entry.chunk.end + entry.progress.accepted_tokens)
        if entry.progress.finish:
            del self._tasks[sequence.id]
            self._scheduler.remove(sequence)

    def _report(self, at: float, progress: list[Progress], step: Step | None = None) -> None:
        report = self._gauges(at)
        report.progress = progress
        report.step = step
        self._emit(report)

    def _gauges(self, at: float) -> Report:
        pool = self._scheduler.pool
        states = self._scheduler.states
        return Report(at, pool.used, pool.cached, states.pool.used if states else 0)

    def _report_plan(self, at: float, plan: Plan) -> None:
        """Sent before the step runs, so that a poll during a long one finds its requests running."""
        report = self._gauges(at)
        report.preempted = [sequence.id for sequence in plan.preempted]
        for sequence in plan.admitted:
            cached = 0 if sequence.reached else sequence.computed  # only a first admission counts them
            sequence.reached += cached  # so that no step reports them as computed
            report.admitted.append((sequence.id, cached))
        self._emit(report)
