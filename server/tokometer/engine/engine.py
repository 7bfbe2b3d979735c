"""The engine of a model that generates."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tokometer_exporter.records import Step
from tokometer_kernels.interface import Sampling
from tokometer_kernels.memory import upload

from ..models.config import CacheSizes
from ..models.decoder import Decoder
from ..models.fallback import FallbackModel
from ..models.mtp import MtpHead
from .device_runner import new_runner
from .drafting.drafters import new_drafter
from .drafting.learned import LearnedProposer
from .drafting.ngrams import NgramProposer
from .drafting.proposer import Effort, Prices, Proposer
from .drafting.speculator import Speculator
from .fallback import FallbackRunner
from .kv_cache import new_cache
from .loop import UNMEASURED, StepLoop
from .messages import Progress, Report, Submit
from .peaks import Peaks
from .runner import Runner, most_rows
from .scheduler import Plan
from .sequence import Chunk, Sequence, SequenceError
from .task import BatchEntry, Task

if TYPE_CHECKING:  # benchmarks/gpu.py runs an engine on machines without llguidance or Pillow
    from .grammar import Grammars
    from .image_encoder import ImageEncoder

MASK_WAIT_SECONDS = 0.005  # a sequence whose grammar takes longer sits steps out, and delays no other


class Engine(StepLoop):
    """Continues prompts. While a sequence waits for an image, every other step is a slice of its encoding."""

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
        window_pages: int = 0,
        graphs: bool = True,
        peaks: Peaks = UNMEASURED,
        images: "ImageEncoder | None" = None,
        drafter: Decoder | MtpHead | None = None,
    ) -> None:
        """`speculate` drafts from n-grams, and a `drafter` with its network. The slow path does neither."""
        self._kernels = model.kernels
        self._grammars = grammars
        self._max_batch = max_batch
        self._images = images
        self._images_see_ahead = model.config.longest_unsplit > 0
        self._encoded_last = False
        self._tasks: dict[int, Task] = {}
        sizes = CacheSizes(pages, state_slots, window_pages)
        proposers: list[Proposer] = []
        self.runners: list[Runner] = []  # the model's and then the drafter's, if they run on our kernels
        runner: Runner | FallbackRunner
        if isinstance(model, FallbackModel):
            runner = FallbackRunner(model)
        else:
            max_rows = most_rows(model.config, prefill_chunk, max_batch)
            runner = new_runner(model, sizes, max_rows, max_batch, graphs)
            self.runners.append(runner)
            if speculate:
                proposers.append(NgramProposer())
            if drafter:
                own = new_drafter(drafter, model, pages, max_batch, graphs)
                self.runners.append(own.runner)
                proposers.append(LearnedProposer(own, model.config.vocabulary, peaks, clock))
        self._speculator = Speculator(proposers)
        cache = new_cache(model.config, sizes, prefill_chunk, share_pages=isinstance(model, Decoder))
        super().__init__(runner, cache, emit, max_batch, prefill_chunk, clock, peaks)

    def warm_up(self) -> None:
        super().warm_up()
        self._speculator.warm_up()

    def record_graphs(self) -> None:
        """Until this is called, a GPU launches the kernels of every step one by one."""
        for runner in self.runners:
            runner.record_graphs()

    def step(self) -> None:
        images = self._images
        if images:
            images.supply(self._scheduler.queue.running)
        if images and images.waiting and not self._encoded_last:
            self._encoded_last = True
            self._encode(images, images.waiting)
        else:
            self._encoded_last = False
            self._hold_unready()
            super().step()

    def _take(self, order: Submit) -> Sequence:
        task = self._tasks[order.sequence] = Task(order, self._images_see_ahead)
        if len(self._tasks) <= self._max_batch:  # it will run soon, and its first mask saves it a step
            task.begin(self._grammars)
        return task.sequence

    def _encode(self, images: "ImageEncoder", sequence: Sequence) -> None:
        started = self._clock()
        progress = Progress(sequence.id)
        finished = False
        try:
            finished = images.encode()
        except SequenceError as error:
            progress.finish = "failed"
            progress.error = str(error)
            self._drop(sequence)
        ended = self._clock()
        self._report(ended, [progress], Step(ended - started, encoding=True, encoded_images=int(finished)))

    def _compute(self, chunks: list[Chunk]) -> tuple[list[Progress], int]:
        entries = self._begin_entries(chunks)
        logit_rows = [entry.logit_rows for entry in entries]
        logits = self._runner.run(chunks, logit_rows)

        for entry in entries:
            entry.read_prompt(logits)
        sampling = [entry for entry in entries if entry.wants_token]
        if sampling:
            self._sample(sampling, logits)
        else:  # sampling waits for the device, and without it only the launch would be timed
            self._kernels.synchronize()
        if isinstance(self._runner, Runner):
            self._speculator.observe(chunks, self._runner.buffers.hidden)
        return [entry.progress for entry in entries], sum(logit_rows)

    def _hold_unready(self) -> None:
        """A mask is waited for only before the first step that could use it."""
        queue = self._scheduler.queue
        deadline = time.monotonic() + MASK_WAIT_SECONDS
        for sequence in (*queue.running, *queue.heads):
            task = self._tasks[sequence.id]
            if task.begun:
                sequence.held = not task.can_sample(0 if sequence.held else deadline)

    def _await_work(self) -> None:
        deadline = time.monotonic() + MASK_WAIT_SECONDS
        for sequence in self._scheduler.queue.running:
            self._tasks[sequence.id].can_sample(deadline)

    def _schedule(self) -> Plan:
        running = self._scheduler.queue.running
        decoding = [self._tasks[sequence.id] for sequence in running if sequence.decoding]
        budget = self._pacer.prefill_budget(streaming=bool(decoding))
        ready = [task for task in decoding if not task.sequence.held]
        plan = self._scheduler.schedule(budget, self._speculator.plan(ready, self._prices(len(ready))))
        for sequence in (*plan.preempted, *plan.displaced):
            self._speculator.forget(sequence)
        for sequence in plan.admitted:
            if not self._tasks[sequence.id].begun:
                self._tasks[sequence.id].begin(self._grammars)
        return plan

    def _prices(self, sequences: int) -> Prices:
        """A draft delays every sequence in the batch, and can gain a token for only one."""
        return Prices(
            row=sequences * self._pacer.row_cost(), second=sequences * self._pacer.steps_per_second(sequences)
        )

    def _draft(self, chunks: list[Chunk]) -> Effort:
        return self._speculator.draft(chunks)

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

    def _drop(self, sequence: Sequence) -> None:
        super()._drop(sequence)
        self._tasks.pop(sequence.id).end()
        self._speculator.forget(sequence)
        if sequence.images and self._images:  # the image that it waited for may no longer be wanted
            self._images.supply(self._scheduler.queue.running)
