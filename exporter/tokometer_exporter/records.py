"""The plain values that go into the ledger, and the finished requests that come out of it."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Literal, Self

from .causes import Cause
from .clients import Client
from .figures import Watched

Finish = Literal["stop", "length", "tool_calls", "aborted", "failed"]
Outcome = Literal["completed", "aborted", "failed", "refused"]
Phase = Literal["prefill", "decode"]
Memory = Literal["host", "gpu"]  # a GPU with unified memory has the host's
Fallback = Literal["cpu", "no_graphs"]  # what a model goes on with, when its start on a GPU has failed

CUT_OFF: tuple[Finish, ...] = ("aborted", "failed")  # the finishes of a request that did not complete
TRACEPARENT = re.compile(
    r"[0-9a-f]{2}-(?!0{32})(?P<trace>[0-9a-f]{32})-(?P<parent>[0-9a-f]{16})-(?P<flags>[0-9a-f]{2})"
)
SAMPLED_FLAG = 0x01
DECIMALS = 6  # of seconds and speeds, in every JSON view


def ratio(amount: float, whole: float) -> float:
    """A rate with no time under it is 0, so that no view holds NaN or infinity."""
    return amount / whole if whole > 0 else 0.0


@dataclass(frozen=True)
class ModelFacts:
    """What is known of a model once it has loaded."""

    ctx: int = 0  # the longest request that fits, prompt and reply
    total_pages: int = 0
    page_size: int = 0
    total_state_slots: int = 0
    attn: str = "mha"
    moe: bool = False
    architecture: str = ""
    weights: str = ""
    parameters: int = 0
    weight_bytes: int = 0
    reserved_bytes: int = 0  # set aside for its weights, caches and activations
    least_bytes: int = 0  # the least memory in which it would have loaded
    budget_bytes: int = 0  # the memory that all models share
    device: str = ""
    instruction_set: str = ""
    threads: int = 0
    vram_bytes: int = 0  # the GPU memory that the engine held after warm-up
    gpu_index: int = 0
    gpu_name: str = ""
    gpu_uuid: str = ""  # empty on a CPU
    gpu_total_bytes: int = 0
    load_seconds: float = 0.0
    peak_bytes_per_second: float = 0.0
    peak_operations_per_second: float = 0.0
    version: str = ""  # of the engine
    kv_cache: str = ""
    speculate: str = ""
    max_batch: int = 0
    prefill_chunk: int = 0
    total_window_pages: int = 0  # of the layers that have a sliding window
    memory: Memory = "host"  # which `reserved_bytes` and `budget_bytes` are of
    fallback: Fallback | None = None


@dataclass(frozen=True)
class ModelStatus:
    """Where a model stands, as its owner last published it."""

    facts: ModelFacts = field(default_factory=ModelFacts)
    ready: bool = False  # requests are accepted, though they may have to wait for a load
    loaded: bool = False


@dataclass(frozen=True, slots=True)
class CacheUse:
    """How full a loaded model's caches are."""

    used_pages: int = 0  # held by requests
    cached_pages: int = 0  # held only by the prefix cache
    used_state_slots: int = 0
    used_window_pages: int = 0


@dataclass(frozen=True, slots=True)
class SequenceCounts:
    """Unfinished choices, each of which is one sequence to the engine."""

    running: int = 0
    waiting: int = 0

    def __add__(self, other: "SequenceCounts") -> "SequenceCounts":
        return SequenceCounts(self.running + other.running, self.waiting + other.waiting)


@dataclass(slots=True)
class Step:
    """One pass of the engine over a batch, or one slice of the encoding of an image."""

    seconds: float
    prefill_tokens: int = 0
    decode_tokens: int = 0  # computed for decoding sequences, drafts included
    sequences: int = 0
    decoding_sequences: int = 0
    bytes_read: int = 0
    operations: int = 0
    evicted_pages: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # the drafts that the model confirmed
    depth: int = 0  # the mean position of its tokens
    encoding: bool = False  # a slice of an image's encoding, which has seconds and no tokens
    encoded_images: int = 0  # that the slice finished
    draft_seconds: float = 0.0  # the part of `seconds` in which a draft model or an MTP head ran

    def seconds_of(self, rows: int, decoding: bool) -> float:
        """The share of so many prefill or decode tokens. Only the decode tokens bear the drafting."""
        share = (self.seconds - self.draft_seconds) * ratio(rows, self.prefill_tokens + self.decode_tokens)
        return share + self.draft_seconds * ratio(rows, self.decode_tokens) if decoding else share


@dataclass(slots=True)
class PlainSteps:
    """Sums over those steps of a request that did one phase's work only, and made no draft.

    Their time depends on the setup, their depth and their rows, and on nothing else of the traffic. So they
    can be compared like for like.
    """

    steps: int = 0
    rows: int = 0  # the tokens that they computed, for any request
    depth: int = 0  # summed over those rows
    seconds: float = 0.0

    def add(self, step: Step) -> None:
        rows = step.prefill_tokens + step.decode_tokens
        self.steps += 1
        self.rows += rows
        self.depth += rows * step.depth
        self.seconds += step.seconds


@dataclass(slots=True)
class Work:
    """The tokens and seconds of one request, or of many. docs/accounting.md defines each."""

    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    completion_tokens: int = 0
    decode_tokens: int = 0
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # the drafts that the model confirmed
    late_prompt_tokens: int = 0  # computed after the first output, and so outside `prefill_seconds`

    def add(self, amounts: dict[str, float]) -> None:
        for name, amount in amounts.items():
            setattr(self, name, getattr(self, name) + amount)

    @property
    def computed_prompt_tokens(self) -> int:
        return self.prompt_tokens - self.cached_prompt_tokens

    @property
    def prefill_tokens(self) -> int:
        """Those that were computed within `prefill_seconds`."""
        return self.computed_prompt_tokens - self.late_prompt_tokens

    @property
    def prefill_speed(self) -> float:
        return ratio(self.prefill_tokens, self.prefill_seconds)

    @property
    def decode_speed(self) -> float:
        return ratio(self.decode_tokens, self.decode_seconds)


@dataclass(frozen=True, slots=True)
class Trace:
    """The client's trace, in the terms of W3C Trace Context."""

    trace_id: str
    parent_id: str | None = None  # the client's span
    sampled: bool = True

    @classmethod
    def from_traceparent(cls, header: str) -> Self | None:
        """None for a malformed header, which is no reason to refuse a request."""
        match = TRACEPARENT.match(header)
        if not match:
            return None
        sampled = bool(int(match["flags"], 16) & SAMPLED_FLAG)
        parent_id = match["parent"] if int(match["parent"], 16) else None  # all zeros names no span
        return cls(match["trace"], parent_id, sampled)


@dataclass(frozen=True, slots=True)
class Done:
    """A request that was queued, and has ended. `arrived_at` and `ended_at` are Unix times.

    If it is `watched`, its `work` is empty: `figures` has what is known. A `ctx` or `seconds` of 0 is then
    unknown, and its `causes` need not add up.
    """

    id: str
    model: str
    key: str | None
    finish: Finish | None  # None if a watched engine tells only that it completed
    work: Work
    ctx: int
    seconds: float  # from arrival to end
    time_to_first_token: float | None
    replica: str | None = None
    trace: Trace | None = field(default=None, compare=False)
    ended_at: float = field(default_factory=time.time, compare=False)
    causes: Mapping[Cause, float] = field(default_factory=dict, compare=False)  # they sum to `seconds`
    mean_batch: float | None = field(default=None, compare=False)  # of the steps in which it decoded
    longest_gap: float | None = field(default=None, compare=False)  # between two outputs of a choice
    sequences: int = field(default=1, compare=False)  # its prompts times their choices
    depth: int = field(default=0, compare=False)  # the mean of its decode, or as far as any prompt got
    plain_steps: Mapping[Phase, PlainSteps] = field(default_factory=dict, compare=False)
    client: Client = field(default_factory=Client, compare=False)
    setup: str | None = field(default=None, compare=False)  # its id
    watched: Watched | None = None
    expects_output: bool = True  # an embedding or a reranking does not

    @property
    def figures(self) -> dict[str, float]:
        """Its tokens and seconds by name, without those that are unknown."""
        if self.watched:
            return self.watched.figures.told()
        names = (*(each.name for each in fields(Work)), "prefill_tokens")
        return {name: getattr(self.work, name) for name in names}

    @property
    def arrived_at(self) -> float:
        return self.ended_at - self.seconds

    @property
    def outcome(self) -> Outcome:
        return self.finish if self.finish == "aborted" or self.finish == "failed" else "completed"


@dataclass(frozen=True, slots=True)
class Refusal:
    """A request that was never queued. `arrived_at` and `ended_at` are Unix times."""

    id: str
    model: str
    key: str | None
    status: int
    code: str
    replica: str | None = None
    seconds: float = field(default=0.0, compare=False)  # from arrival to refusal
    trace: Trace | None = field(default=None, compare=False)
    ended_at: float = field(default_factory=time.time, compare=False)
    param: str | None = None  # the field at fault. It is logged, so it must hold no text of the client's.
    client: Client = field(default_factory=Client, compare=False)

    @property
    def arrived_at(self) -> float:
        return self.ended_at - self.seconds

    @property
    def causes(self) -> Mapping[Cause, float]:
        return {"preparing": self.seconds}
