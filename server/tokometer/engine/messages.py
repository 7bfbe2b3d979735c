"""What the front and the engine say to each other, and how it travels over their private socket."""

import pickle
import struct
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from tokometer_exporter.records import Memory, ModelFacts, Step

from ..sampling import SamplingParams

Proof = Literal["gpu", "graphs"]  # what a loading engine may have to do without

LENGTH = struct.Struct("<I")  # comes before each pickled message


@dataclass(frozen=True, slots=True)
class PromptImage:
    """An image, and the span of a prompt from its first token to its last."""

    file: bytes = field(repr=False)
    digest: bytes
    start: int
    end: int
    token: int  # those tokens of the span that have this id take its embeddings
    tokens: int
    columns: int = 0  # if they are a grid whose rows and columns are positions


@dataclass(frozen=True, slots=True)
class Submit:
    """Continue one prompt once, or make a vector of it. The prompt and max_tokens must fit the context.

    These travel in lists, so that a prompt or a grammar that several choices share is sent once.
    """

    sequence: int
    prompt: list[int]
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    stop_tokens: frozenset[int] = frozenset()
    score_prompt: bool = False
    cache_scope: str = ""  # sequences share cached pages only within a scope
    key: str = ""  # the engine is shared evenly among keys,
    request: str = ""  # and a key's share among its requests
    images: tuple[PromptImage, ...] = ()
    second_text: int = 0  # where a cross-encoder's tokens of the second type begin, if it has any


@dataclass(frozen=True, slots=True)
class Cancel:
    """End a sequence now. It is reported as aborted, unless it has already ended."""

    sequence: int


class TokenScore(NamedTuple):
    token: int
    logprob: float
    alternatives: list[tuple[int, float]]


@dataclass(slots=True)
class Progress:
    """What one step did for one sequence."""

    sequence: int
    rows: int = 0  # tokens computed, drafts included
    prompt_tokens: int = 0  # computed for the first time
    recomputed_tokens: int = 0  # computed again, after a preemption
    tokens: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    prompt_scores: list[TokenScore] = field(default_factory=list)
    finish: Literal["stop", "length", "aborted", "failed"] | None = None
    error: str | None = None
    drafted_tokens: int = 0
    vector: bytes = b""  # in fp32, from an embedder or a reranker

    @property
    def accepted_tokens(self) -> int:
        """Each token after the step's first came from the row of a draft token that was right."""
        return max(0, len(self.tokens) - 1)

    def __reduce__(self) -> tuple[type["Progress"], tuple[Any, ...]]:
        """One travels for every token. Without the fields' names, it takes half the time at either end."""
        return Progress, PROGRESS_VALUES(self)


PROGRESS_VALUES = attrgetter(*(each.name for each in fields(Progress)))


@dataclass(slots=True)
class Report:
    """Sent after each step, and before one that admits or preempts. `at` is on the monotonic clock."""

    at: float
    used_pages: int
    cached_pages: int
    used_state_slots: int = 0
    used_window_pages: int = 0
    admitted: list[tuple[int, int]] = field(default_factory=list)  # sequence, cached tokens
    preempted: list[int] = field(default_factory=list)
    displaced: list[int] = field(default_factory=list)  # they gave their slots to others, and wait again
    progress: list[Progress] = field(default_factory=list)
    step: Step | None = None


@dataclass(frozen=True, slots=True)
class Grant:
    """The engine may step for this long. It steps only in its turn."""

    seconds: float


@dataclass(frozen=True, slots=True)
class Recall:
    """The turn ends with the step that is running."""


@dataclass(frozen=True, slots=True)
class Yielded:
    """The engine's one answer to a Grant."""


@dataclass(frozen=True, slots=True)
class WantsTurn:
    """Only a loading engine asks. Later the front knows when it has work."""


@dataclass(frozen=True, slots=True)
class LogLine:
    """The front writes the engine's log too, so that a full pipe cannot block a step."""

    logger: str
    level: int
    text: str


@dataclass(frozen=True)
class Allowance:
    """What an engine may take of one memory."""

    budget: int | None = None  # for all models together
    taken: int = 0  # by those that are loaded
    models: int = 1  # how many are served, loaded or not


@dataclass(frozen=True)
class Loading:
    fraction: float  # of the weights that have been read


@dataclass(frozen=True)
class Proving:
    """From now on, a failure of the load may be the fault of this. A crash or a hang could not say so."""

    what: Proof | None


@dataclass(frozen=True)
class Checked:
    """The kernels match the reference."""

    operations: int  # how many forms were compared
    worst_error: float  # relative
    seconds: float

    def __str__(self) -> str:
        return (
            f"{self.operations} operations match the reference, "
            f"with a relative error of at most {self.worst_error:.1g} ({self.seconds:.1f} s)"
        )


@dataclass(frozen=True)
class Ready:
    """The model has loaded, and the engine now takes Submit and Cancel."""

    facts: ModelFacts


@dataclass(frozen=True)
class CannotStart:
    """Sent in place of Ready. The process then exits."""

    reason: str
    needed_bytes: int = 0  # set if unloading other models would help
    memory: Memory = "host"  # where they are needed


def encode(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(payload)) + payload


class Inbox:
    """Cuts a stream of bytes back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[LENGTH.size : end]))
            del self._buffer[:end]
        return messages
