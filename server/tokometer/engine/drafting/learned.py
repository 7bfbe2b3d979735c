"""Drafts with a network, as far as that is expected to pay."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..peaks import Peaks
from ..sequence import LONGEST_DRAFT, Chunk, Sequence
from ..task import Task
from .acceptance import Acceptance, Streak
from .drafters import CATCH_UP_ROWS, Drafter
from .follower import Follower, Guess, Trail
from .pass_timer import PassTimer
from .proposer import Effort, Offer, Prices, Proposer

MARGIN = 1.25  # prices count for this much more, since drafts make a token worth less than a plain step
LEAST_GAIN = 0.1  # in tokens a step; the estimates are too rough to tell less from a loss
ROOM_FACTOR = 2  # a draft may grow to this many times its expected length, while the drafter stays sure
CATCH_UP_MARGIN = 2  # the rest of a reply must be expected to repay the reading of its context so many times
CATCH_UP_STEPS = 2  # reading a context delays a step by at most the time of so many plain ones
FIRST_REPLY_TOKENS = 64
REPLY_SMOOTHING = 0.25  # the weight of the newest reply in the usual length


@dataclass(eq=False, slots=True)
class Draft:
    """One sequence's draft, while it grows."""

    chunk: Chunk
    trail: Trail
    acceptance: Acceptance
    chance: float = 1.0  # that all its guesses so far are right


class LearnedProposer(Proposer):
    """Runs a drafter for one guess of each sequence at a time, and takes its likeliest token.

    A guess is verified only if its chance of being accepted is greater than the price of its row. Another
    pass is run only if its guesses are expected to gain more than it costs. The chances come from the
    drafter's confidence, corrected by its record, and the costs from the clock. So a poor drafter, or a batch
    that leaves no time to spare, gets no pass at all.
    """

    def __init__(self, drafter: Drafter, vocabulary: int, peaks: Peaks, clock: Callable[[], float]) -> None:
        """`vocabulary` is that of the served model."""
        self._drafter = drafter
        self._vocabulary = vocabulary
        self._clock = clock
        self._follower = Follower(drafter)
        self._timer = PassTimer(peaks)
        self._greedy = Acceptance()
        self._sampled = Acceptance()  # a sampler often passes over the likeliest token
        self._acceptances: dict[Sequence, Acceptance] = {}  # of the sequences in the last offers
        self._streaks: defaultdict[Sequence, Streak] = defaultdict(Streak)
        self._drafts: list[Draft] = []  # of this step
        self._usual_reply = float(FIRST_REPLY_TOKENS)

    def offers(self, tasks: list[Task], prices: Prices) -> list[Offer]:
        self._acceptances = {
            task.sequence: self._sampled if task.order.sampling.temperature else self._greedy
            for task in tasks
        }
        prices = with_margin(prices)
        pass_price = self._pass_price([task.sequence for task in tasks], prices) / len(tasks)
        outlooks = {each: outlook(each, prices.row, pass_price) for each in set(self._acceptances.values())}
        return [self._offer(task, outlooks[self._acceptances[task.sequence]], prices) for task in tasks]

    def propose(self, chunks: list[Chunk], prices: Prices) -> Effort:
        prices = with_margin(prices)
        drafts = [
            Draft(chunk, self._follower.trail(chunk.sequence), self._acceptances[chunk.sequence])
            for chunk in chunks
        ]
        if not self._is_worth_a_pass(drafts, prices):  # they were priced as part of a larger batch
            return Effort()
        reading = self._read(drafts, prices)
        self._drafts = growing = [draft for draft in reading if not self._follower.behind(draft.trail)]
        effort = self._run(reading, growing)
        while growing := self._keep_guesses(growing, prices):
            if not self._is_worth_a_pass(growing, prices):
                break
            extensions = {draft: self._follower.extend(draft.trail) for draft in growing}
            effort = effort.plus(self._run(extensions, growing))
        return effort

    def observe(self, chunks: list[Chunk], hidden: Tensor) -> None:
        self._drafter.observe(chunks, hidden)
        for draft in self._drafts:
            self._score(draft)
        for acceptance in {self._greedy, self._sampled} - {draft.acceptance for draft in self._drafts}:
            acceptance.idle()
        if not self._drafts:
            self._timer.idle()
        self._drafts = []

    def forget(self, sequence: Sequence) -> None:
        self._follower.forget(sequence)
        self._streaks.pop(sequence, None)
        if self._acceptances.pop(sequence, None):
            reply = len(sequence.tokens) - sequence.prompt_length
            self._usual_reply += REPLY_SMOOTHING * (reply - self._usual_reply)

    def warm_up(self) -> None:
        self._drafter.warm_up()

    def _offer(self, task: Task, usual: Offer, prices: Prices) -> Offer:
        """The usual offer, unless the sequence rests, or its reply would not repay the catching up."""
        sequence = task.sequence
        rests = self._streaks[sequence].rests_at(len(sequence.tokens))
        if rests or not (usual.length and task.longest_draft):
            return Offer()
        trail = self._follower.trail(sequence)
        if not self._follower.can_read(trail):
            return Offer()
        behind = self._follower.behind(trail)
        if behind > 1 + LONGEST_DRAFT:
            # A reply that has outgrown the usual length is taken to be half done.
            generated = len(sequence.tokens) - sequence.prompt_length
            steps = min(task.tokens_left, max(self._usual_reply, generated)) / (1 + usual.gain)
            price = self._seconds([(trail.computed, trail.computed + behind)], 0) * prices.second
            if CATCH_UP_MARGIN * price > steps * usual.gain:
                return Offer()
        return Offer(min(ROOM_FACTOR * usual.length, task.longest_draft), usual.gain)

    def _read(self, drafts: list[Draft], prices: Prices) -> dict[Draft, Chunk]:
        """The chunks of a step's first pass. Those who are least behind come first."""
        follower = self._follower
        depth = max(draft.trail.computed for draft in drafts)
        row_price = self._seconds([(depth, depth + CATCH_UP_ROWS)], 0) * prices.second / CATCH_UP_ROWS
        affordable = CATCH_UP_STEPS * len(self._acceptances) / row_price if row_price else CATCH_UP_ROWS
        spare = int(min(CATCH_UP_ROWS, max(LONGEST_DRAFT, affordable)))
        reading = {}
        for draft in sorted(drafts, key=lambda draft: follower.behind(draft.trail)):
            if follower.can_read(draft.trail):
                rows = min(follower.behind(draft.trail), 1 + spare)
                spare -= rows - 1
                reading[draft] = follower.read(draft.trail, rows)
        return reading

    def _run(self, chunks: dict[Draft, Chunk], guessing: list[Draft]) -> Effort:
        """One pass, which adds a guess to some of its drafts."""
        if not chunks:
            return Effort()
        drafter = self._drafter
        started = self._clock()
        logits = drafter.run(list(chunks.values()), [int(draft in guessing) for draft in chunks])
        confidences, tokens = logits[:, : self._vocabulary].softmax(-1).nan_to_num_().max(-1)
        for draft, token, confidence in zip(guessing, tokens.tolist(), confidences.tolist(), strict=True):
            draft.trail.guesses.append(Guess(token, confidence))
        drafter.decoder.kernels.synchronize()
        effort = Effort(self._clock() - started, *drafter.runner.cost(list(chunks.values()), len(guessing)))
        self._timer.record(*effort)
        return effort

    def _keep_guesses(self, drafts: list[Draft], prices: Prices) -> list[Draft]:
        """Draft each newest guess that is worth its row. Returns the drafts that could grow further."""
        growing = []
        for draft in drafts:
            guess = draft.trail.guesses[-1]
            draft.chance *= draft.acceptance.chance(guess.confidence)
            if draft.chance > prices.row:
                draft.chunk.drafts.append(guess.token)
                if len(draft.chunk.drafts) < draft.chunk.draft_room:
                    growing.append(draft)
        return [draft for draft in growing if draft.acceptance.worth(draft.chance, prices.row)]

    def _is_worth_a_pass(self, drafts: list[Draft], prices: Prices) -> bool:
        worth = sum(draft.acceptance.worth(draft.chance, prices.row) for draft in drafts)
        return worth > self._pass_price([draft.chunk.sequence for draft in drafts], prices)

    def _score(self, draft: Draft) -> None:
        """The step's last token also tests the guess after the verified ones."""
        sequence = draft.chunk.sequence
        sampled = sequence.tokens[draft.chunk.end :]
        right = 0
        for guess, token in zip(draft.trail.guesses, sampled, strict=False):
            draft.acceptance.record(guess.confidence, hit=guess.token == token)
            if guess.token != token:
                break
            right += 1
        self._streaks[sequence].record(right > 0, len(sequence.tokens))
        self._follower.settle(draft.trail, right)

    def _pass_price(self, sequences: list[Sequence], prices: Prices) -> float:
        depth = sum(len(sequence.tokens) for sequence in sequences) // len(sequences)
        return self._seconds([(depth - 1, depth)] * len(sequences), len(sequences)) * prices.second

    def _seconds(self, spans: list[tuple[int, int]], sampled: int) -> float:
        return self._timer.seconds(*self._drafter.runner.expected_cost(spans, sampled))


def with_margin(prices: Prices) -> Prices:
    return Prices(MARGIN * prices.row, MARGIN * prices.second)


def outlook(acceptance: Acceptance, row_price: float, pass_price: float) -> Offer:
    """The length and the gain of a usual draft, for a sequence that pays this share of each pass."""
    length = 0
    gain = 0.0
    while length < LONGEST_DRAFT:
        worth = acceptance.worth(acceptance.mean**length, row_price)
        if worth <= pass_price:
            break
        length += 1
        gain += worth - pass_price
    return Offer(length, gain) if gain >= LEAST_GAIN else Offer()
