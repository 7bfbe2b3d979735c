"""What the engine asks of any way to draft tokens."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from ..sequence import Chunk, Sequence
from ..task import Task


class Prices(NamedTuple):
    """What drafting costs in the coming step, in the tokens that the batch would decode in the same time."""

    row: float  # verifying one draft token
    second: float  # a second of a proposer's own work; infinite while a plain step needs timing


class Offer(NamedTuple):
    """What a proposer could do for one sequence in the coming step."""

    length: int = 0  # the most tokens that it would draft
    gain: float = 0.0  # the tokens that it expects to be accepted, less their price


class Effort(NamedTuple):
    """A proposer's own forward passes in one step."""

    seconds: float = 0.0
    bytes_read: int = 0
    operations: int = 0

    def plus(self, other: "Effort") -> "Effort":
        return Effort(
            self.seconds + other.seconds,
            self.bytes_read + other.bytes_read,
            self.operations + other.operations,
        )


class Proposer(ABC):
    """Guesses the next tokens of decoding sequences. A wrong guess costs time, and never changes an output.

    In each step the engine calls `offers` before it schedules, then `propose` with the chunks of the offers
    that it took, and `observe` once it has sampled.
    """

    @abstractmethod
    def offers(self, tasks: list[Task], prices: Prices) -> list[Offer]:
        """One for each task. None is longer than its task's `longest_draft`."""

    @abstractmethod
    def propose(self, chunks: list[Chunk], prices: Prices) -> Effort:
        """Set each chunk's `drafts`, to at most its `draft_room`."""

    def observe(self, chunks: list[Chunk], hidden: Tensor) -> None:  # noqa: B027 (tokens may be enough)
        """All the chunks of a sampled step, and a buffer that begins with their last hidden states."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None:
        """It has ended, or has given up its pages."""

    def warm_up(self) -> None:  # noqa: B027 (only a network has anything to compile)
        """Do now whatever would make the first steps slow."""
