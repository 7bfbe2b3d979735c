"""The step loop that every engine has: schedule, compute, report."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from tokometer_exporter.records import Step

from .drafting.proposer import Effort
from .fallback import FallbackRunner
from .kv_cache import KvCache
from .messages import Progress, Report, Submit
from .pacer import Pacer
from .peaks import Peaks
from .runner import Runner
from .scheduler import Plan, Scheduler
from .sequence import Chunk, Sequence

UNMEASURED = Peaks(1e15, 1e15)  # so fast that the first step takes a whole chunk


def mean_depth(chunks: list[Chunk]) -> int:
    """The mean position of their tokens."""
    positions = sum(chunk.rows * (chunk.start + chunk.end) // 2 for chunk in chunks)
    return positions // max(1, sum(chunk.rows for chunk in chunks))


def with_drafting(step: Step, drafting: Effort) -> Step:
    if not drafting.seconds:
        return step
    return replace(
        step,
        seconds=step.seconds + drafting.seconds,
        draft_seconds=drafting.seconds,
        bytes_read=step.bytes_read + drafting.bytes_read,
        operations=step.operations + drafting.operations,
    )


class StepLoop(ABC):
    """Computes sequences on one model, in batches. One thread submits, cancels, and steps while it is `busy`.

    All results go to `emit`, before the call that caused them returns. Each submitted sequence gets exactly
    one Progress with a `finish`, which is its last. A fault in one sequence, such as logits that are not
    finite or a grammar that fails, ends that sequence alone.
    """

    def __init__(
        self,
        runner: Runner | FallbackRunner,
        cache: KvCache,
        emit: Callable[[Report], None],
        max_batch: int,
        prefill_chunk: int,
        clock: Callable[[], float],
        peaks: Peaks,
    ) -> None:
        self._runner = runner
        self._cache = cache
        self._emit = emit
        self._clock = clock
        self._scheduler = Scheduler(cache, max_batch)
        self._pacer = Pacer(prefill_chunk, runner.token_cost, peaks)
        self._sequences: dict[int, Sequence] = {}

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def warm_up(self) -> None:
        self._runner.warm_up()

    def submit(self, *orders: Submit) -> None:
        """Queue sequences of one request."""
        sequences = []
        for order in orders:
            self._sequences[order.sequence] = sequence = self._take(order)
            sequences.append(sequence)
        self._scheduler.add(sequences)

    def cancel(self, sequence: int) -> None:
        """Does nothing if the sequence has already ended."""
        if sequence in self._sequences:
            self._drop(self._sequences[sequence])
            self._report(self._clock(), [Progress(sequence, finish="aborted")])

    def step(self) -> None:
        """Compute one batch and report it, unless no sequence can go on. It must be busy."""
        started = self._clock()
        evictions_before = self._cache.evictions
        plan = self._schedule()
        if plan.admitted or plan.preempted or plan.displaced:
            self._report_plan(started, plan)
        if not plan.chunks:
            self._await_work()
            return

        drafting = self._draft(plan.chunks)
        progress, sampled = self._compute(plan.chunks)
        for chunk, own in zip(plan.chunks, progress, strict=True):
            self._record(chunk, own)
        bytes_read, operations = self._runner.cost(plan.chunks, sampled)
        ended = self._clock()

        prefilling = [chunk for chunk in plan.chunks if not chunk.decoding]
        decoding = [own for chunk, own in zip(plan.chunks, progress, strict=True) if chunk.decoding]
        step = Step(
            seconds=ended - started - drafting.seconds,
            prefill_tokens=sum(chunk.rows for chunk in prefilling),
            decode_tokens=sum(own.rows for own in decoding),
            sequences=len(progress),
            decoding_sequences=len(decoding),
            bytes_read=bytes_read,
            operations=operations,
            evicted_pages=self._cache.evictions - evictions_before,
            drafted_tokens=sum(own.drafted_tokens for own in decoding),
            accepted_tokens=sum(own.accepted_tokens for own in decoding),
            depth=mean_depth(plan.chunks),
        )
        self._pacer.observe(step, mean_depth(prefilling))
        self._report(ended, progress, with_drafting(step, drafting))

    @abstractmethod
    def _take(self, order: Submit) -> Sequence: ...

    @abstractmethod
    def _schedule(self) -> Plan: ...

    @abstractmethod
    def _compute(self, chunks: list[Chunk]) -> tuple[list[Progress], int]:
        """Each chunk's progress, and how many rows of logits it took. The device must be done."""

    def _draft(self, chunks: list[Chunk]) -> Effort:
        """Give drafts to the chunks that have room for them."""
        return Effort()

    def _await_work(self) -> None:  # noqa: B027 (only a grammar is worth waiting for)
        """The plan was empty."""

    def _record(self, chunk: Chunk, progress: Progress) -> None:
        """Tell the scheduler how far the sequence got, and drop it if it has ended."""
        if progress.finish != "failed":  # its pages may hold NaN, and must not be shared
            self._scheduler.record(chunk.sequence, chunk.end + progress.accepted_tokens)
        if progress.finish:
            self._drop(chunk.sequence)

    def _drop(self, sequence: Sequence) -> None:
        del self._sequences[sequence.id]
        self._scheduler.remove(sequence)

    def _report(self, at: float, progress: list[Progress], step: Step | None = None) -> None:
        report = self._gauges(at)
        report.progress = progress
        report.step = step
        self._emit(report)

    def _gauges(self, at: float) -> Report:
        pool = self._cache.pool
        states = self._cache.states
        windows = self._cache.windows
        return Report(
            at,
            pool.used,
            pool.cached,
            used_state_slots=states.pool.used if states else 0,
            used_window_pages=windows.pool.used if windows else 0,
        )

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
