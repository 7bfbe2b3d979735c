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
from .fallback import FallbackRunner
from .kv_cache import KvCache
from .messages import Progress, Report, Submit
from .pacer import Pacer
from .peaks import Peaks
from .runner import Runner, most_rows
from .scheduler import Plan, Scheduler
from .sequence import Chunk
from .task import BatchEntry, Task

if TYPE_CHECKING:  # benchmarks/gpu.py runs an engine on machines without llguidance
    from .grammar import Grammars

MASK_WAIT_SECONDS = 0.005  # a sequence whose grammar takes longer sits steps out, and delays no other
UNMEASURED = Peaks(1e15, 1e15)  # so fast that the first step takes a whole chunk


def mean_depth(chunks: list[Chunk]) -> int:
    """The mean position of their tokens."""
    positions = sum(chunk.rows * (chunk.start + chunk.end) // 2 for chunk in chunks)
    return positions // max(1, sum(chunk.rows for chunk in chunks))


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
        peaks: Peaks = UNMEASURED,
    ) -> None:
        self._kernels = model.kernels
        self._emit = emit
        self._speculate = speculate and isinstance(model, Decoder)
        self._grammars = grammars
        self._clock = clock
        self._max_batch = max_batch
        self._cache = KvCache(pages, state_slots, share_pages=isinstance(model, Decoder))
        self._scheduler = Scheduler(self._cache, max_batch)
        max_rows = most_rows(prefill_chunk, max_batch)
        self._runner: Runner | FallbackRunner
        if isinstance(model, FallbackModel):
            self._runner = FallbackRunner(model)
        elif model.kernels.asynchronous:
            self._runner = DeviceRunner(model, pages, state_slots, max_rows, max_batch, graphs)
        else:
            self._runner = Runner(model, pages, state_slots, max_rows, max_batch)
        self._pacer = Pacer(prefill_chunk, self._runner.token_cost, peaks)
        self._tasks: dict[int, Task] = {}

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def warm_up(self) -> None:
        self._runner.warm_up()

    def submit(self, *orders: Submit) -> None:
        """Queue sequences of one request."""
        tasks = [Task(order) for order in orders]
        for task in tasks:
            self._tasks[task.sequence.id] = task
            if len(self._tasks) <= self._max_batch:  # it will run soon, and its first mask saves it a step
                task.begin(self._grammars, self._speculate)
        self._scheduler.add([task.sequence for task in tasks])

    def cancel(self, sequence: int) -> None:
        """Does nothing if the sequence has already ended."""
        if task := self._tasks.get(sequence):
            self._drop(task)
            self._report(self._clock(), [Progress(sequence, finish="aborted")])

    def step(self) -> None:
        """Compute one batch and report it, unless every sequence waits for its grammar. It must be busy."""
        self._hold_unready()
        started = self._clock()
        evictions_before = self._cache.pool.evictions
        plan = self._schedule()
        for sequence in plan.admitted:
            if not self._tasks[sequence.id].begun:
                self._tasks[sequence.id].begin(self._grammars, self._speculate)
        if plan.admitted or plan.preempted or plan.displaced:
            self._report_plan(started, plan)
        if not plan.chunks:
            self._await_a_mask()
            return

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
            evicted_pages=self._cache.pool.evictions - evictions_before,
            drafted_tokens=sum(entry.progress.drafted_tokens for entry in decoding),
            accepted_tokens=sum(entry.progress.accepted_tokens for entry in decoding),
            depth=mean_depth(plan.chunks),
        )
        self._pacer.observe(step, mean_depth([chunk for chunk in plan.chunks if not chunk.decoding]))
        self._report(ended, [entry.progress for entry in entries], step)

    def _hold_unready(self) -> None:
        """A mask is waited for only before the first step that could use it."""
        queue = self._scheduler.queue
        deadline = time.monotonic() + MASK_WAIT_SECONDS
        for sequence in (*queue.running, *queue.heads):
            task = self._tasks[sequence.id]
            if task.begun:
                sequence.held = not task.can_sample(0 if sequence.held else deadline)

    def _await_a_mask(self) -> None:
        deadline = time.monotonic() + MASK_WAIT_SECONDS
        for sequence in self._scheduler.queue.running:
            self._tasks[sequence.id].can_sample(deadline)

    def _schedule(self) -> Plan:
        running = self._scheduler.queue.running
        decoding = [self._tasks[sequence.id] for sequence in running if sequence.decoding]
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
        deadline = time.monotonic() + MASK_WAIT_SECONDS
        while entries:
            draws = [self._draws(entry) for entry in entries]
            rows = self._adjusted_rows(entries, draws, logits)
            tokens = self._kernels.sample(rows, [draw for own in draws for draw in own])
            self._accept(entries, draws, tokens, logits)
            entries = [entry for entry in entries if entry.wants_token and entry.task.can_sample(deadline)]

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
            self._drop(entry.task)

    def _drop(self, task: Task) -> None:
        del self._tasks[task.sequence.id]
        self._scheduler.remove(task.sequence)
        task.end()

    def _report(self, at: float, progress: list[Progress], step: Step | None = None) -> None:
        report = self._gauges(at)
        report.progress = progress
        report.step = step
        self._emit(report)

    def _gauges(self, at: float) -> Report:
        pool = self._cache.pool
        states = self._cache.states
        return Report(at, pool.used, pool.cached, states.pool.used if states else 0)

    def _report_plan(self, at: float, plan: Plan) -> None:
        """Sent before the step runs, so that a poll during a long one finds its requests running."""
        report = self._gauges(at)
        report.preempted = [sequence.id for sequence in plan.preempted]
        report.displaced = [sequence.id for sequence in plan.displaced]
        for sequence in plan.admitted:
            cached = 0 if sequence.reached else sequence.computed  # only a first admission counts them
            sequence.reached += cached  # so that no step reports them as computed
            report.admitted.append((sequence.id, cached))
        self._emit(report)
