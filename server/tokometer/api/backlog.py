"""A job's events, from when they are taken until they are sent."""

from collections import deque

from ..errors import RequestError
from ..generation import Event, Reasoning, ScoredToken, Text
from ..serving.job import Job
from .adapter import Events
from .budget import Claim
from .json_pieces import CHARACTERS_PER_VALUE

BATCH_WEIGHT = 256  # a token or a log-probability weighs 1


def scores_in(event: Event) -> int:
    return 1 + len(event.alternatives) if isinstance(event, ScoredToken) else 0


def weight(event: Event) -> int:
    if isinstance(event, (Text, Reasoning)):
        return 1 + len(event.text) // CHARACTERS_PER_VALUE
    return scores_in(event) or 1


class Backlog:
    """Counts the log-probabilities that wait for a client, and fails the job if all of them are too many."""

    def __init__(self, job: Job, claim: Claim) -> None:
        self._job = job
        self._claim = claim
        self._scored = job.prepared.sampling.logprobs is not None
        self._events: deque[tuple[int, Event]] = deque()
        self.weight = 0
        self.total_weight = 0  # of those that have been taken too

    def __bool__(self) -> bool:
        return bool(self._events)

    def refill(self) -> None:
        events = self._job.take_events()
        self._events += events
        for _, event in events:
            added = weight(event)
            self.weight += added
            self.total_weight += added
        if self._scored and (scores := sum(scores_in(event) for _, event in events)):
            if not self._claim.has_room(scores):
                self._job.fail(self._replies_full())
            self._claim.add(scores)

    def take_all(self) -> Events:
        events = list(self._events)
        self._events.clear()
        self.weight = 0
        return events

    def take_batch(self) -> Events:
        """The oldest events. A token's score is never parted from the events before it."""
        if self.weight <= BATCH_WEIGHT:
            return self.take_all()
        batch: Events = []
        left = self.weight - BATCH_WEIGHT
        while self._events:
            index, event = self._events.popleft()
            batch.append((index, event))
            self.weight -= weight(event)
            if self.weight <= left and (isinstance(event, ScoredToken) or not self._scored):
                break
        return batch

    def release(self, events: Events) -> None:
        """Nothing holds these any more."""
        if self._scored:
            self._claim.add(-sum(scores_in(event) for _, event in events))

    def _replies_full(self) -> RequestError:
        message = (
            f"Unsent replies fill the room for {self._claim.budget.capacity} log-probabilities, "
            "which follows --max-reply-tokens"
        )
        return RequestError(message, None, "replies_full", 429)
