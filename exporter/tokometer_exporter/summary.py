"""A copy of a model's books that can be sent elsewhere."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

from .books import Books
from .records import ModelFacts, Outcome, SequenceCounts, Work


@dataclass(frozen=True, slots=True)
class Summary:
    """One model's figures at one moment. They are plain values, so those of several servers can be summed."""

    model: str
    facts: ModelFacts
    work: Work = field(default_factory=Work)
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    engine_prefill_seconds: float = 0.0
    engine_decode_seconds: float = 0.0
    loaded: bool = False
    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    used_state_slots: int = 0
    throughput: tuple[float, float] = (0.0, 0.0)  # prefill and decode tokens a second
    preparing: int = 0
    sequences: SequenceCounts = field(default_factory=SequenceCounts)
    engine_image_seconds: float = 0.0
    encoded_images: int = 0
    used_window_pages: int = 0

    @classmethod
    def of(cls, books: Books, now: float) -> Self:
        return cls(
            books.model,
            books.facts,
            replace(books.work),
            books.outcomes.copy(),
            books.engine.prefill_seconds,
            books.engine.decode_seconds,
            books.loaded,
            books.running,
            books.waiting,
            books.used_pages,
            books.used_state_slots,
            books.throughput(now),
            books.preparing,
            books.sequences,
            books.engine.image_seconds,
            books.engine.encoded_images,
            books.used_window_pages,
        )

    def counters_only(self) -> "Summary":
        """What is left of a server that has gone."""
        return Summary(
            self.model,
            self.facts,
            self.work,
            self.outcomes,
            self.engine_prefill_seconds,
            self.engine_decode_seconds,
            engine_image_seconds=self.engine_image_seconds,
            encoded_images=self.encoded_images,
        )
