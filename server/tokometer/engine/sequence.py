"""A sequence as the scheduler sees it, and the part of it that one step computes."""

from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from tokometer_kernels.interface import PAGE_SIZE

from .messages import Progress, PromptImage
from .pages import page_digest

NO_SLOT = -1  # the kernels load it as a state of zeros, and save nothing to it
LONGEST_DRAFT = 11
# A chat's next prompt may differ in the last tokens of this one, where the template opens the reply.
OPENING_TOKENS = 8


class SequenceError(Exception):
    """A fault that ends one sequence and leaves the others running."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def settled(tokens: int) -> int:
    """The last page boundary up to which a chat's next prompt is likely to repeat this many tokens."""
    return max(0, tokens - OPENING_TOKENS) // PAGE_SIZE * PAGE_SIZE


@dataclass(eq=False, slots=True)
class Sequence:
    """One prompt and its output so far. The engine appends tokens, and the scheduler gives it pages.

    Preemption takes the pages and sets `computed` back to 0. It leaves `reached`, so the tokens between the
    two are those that must be computed again.
    """

    id: int
    tokens: list[int]  # the prompt, then the output
    cache_scope: str = ""
    score_prompt: bool = False  # needs logits for each prompt token, so it cannot skip cached ones
    key: str = ""  # the name of its API key
    request: str = ""  # the same for all choices of a request; by default it has no siblings
    unsplit: tuple[range, ...] = ()  # spans whose tokens all see each other, so no chunk ends within one
    second_text: int = 0  # as in its order
    images: tuple[PromptImage, ...] = ()
    embeddings: dict[int, Any] = field(default_factory=dict)  # of the images that are ready, by their start
    prompt_length: int = field(init=False)
    ticket: int = 0  # its place in the queue
    held: bool = False  # its next token cannot be sampled yet
    passes: int = 0  # how many younger sequences started while it was the oldest to wait
    lender: int | None = None  # the id of the one whose pages it took, if it started out of turn
    seen_pages: int = 0  # how many of its first pages were found cached while it waited
    computed: int = 0  # tokens whose keys and values are in its pages
    reached: int = 0  # the most that `computed` has been
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # of its full pages, as far as they were needed
    branch: int = 0  # after this many tokens it parts from a prompt whose pages are cached
    # For a model with sliding windows; WindowPages keeps these:
    window_pages: list[int] = field(default_factory=list)
    window_start: int = 0  # the number of the first of them, within its context
    kept_pages: tuple[range, ...] = ()  # the numbers of those that stay cached behind its window
    # For a model with recurrent layers; StateSlots keeps these:
    slot: int = NO_SLOT  # holds the state after `computed` tokens
    saves: dict[int, int] = field(default_factory=dict)  # where this step leaves the state after n tokens
    last_checkpoint: bytes | None = None  # the digest of the newest checkpoint within its output

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.request = self.request or str(self.id)

    @property
    def decoding(self) -> bool:
        """Whether all is computed but its last token, and that token is output."""
        return self.prompt_length <= self.computed == len(self.tokens) - 1

    @property
    def computable(self) -> int:
        """The last token gives the logits, so a sequence that is held stops short of it."""
        return len(self.tokens) - 1 if self.held else len(self.tokens)

    @property
    def computable_now(self) -> int:
        """A running sequence also stops at the first image that it needs and has no embeddings of."""
        for image in self.images:
            if image.end > self.computed and image.start not in self.embeddings:
                return max(image.start, self.computed)
        return self.computable

    def images_within(self, start: int, end: int) -> list[PromptImage]:
        """Those that have any token in this span."""
        return [image for image in self.images if image.start < end and start < image.end]

    def chunk_end(self, wanted: int) -> int:
        """The first place from `wanted` on at which a chunk may end."""
        return next((span.stop for span in self.unsplit if span.start < wanted < span.stop), wanted)

    @property
    def skippable_pages(self) -> int:
        """How many it could take from the prefix cache. The last token is always computed."""
        tokens = len(self.tokens) - 1
        return (min(tokens, self.reached) if self.score_prompt else tokens) // PAGE_SIZE

    def digest(self, page: int) -> bytes:
        """The digest of its page with this number, counted from 0. The page must be full."""
        while len(self.digests) <= page:
            start = len(self.digests) * PAGE_SIZE
            before = self.digests[-1] if self.digests else blake2b(self.cache_scope.encode()).digest()
            end = start + PAGE_SIZE
            # All images have the same tokens, so their content must tell the pages apart.
            contents = [image.digest for image in self.images_within(start, end)]
            self.digests.append(page_digest(b"".join([before, *contents]), self.tokens[start:end]))
        return self.digests[page]


@dataclass(slots=True)
class Chunk:
    """The tokens of one sequence that a step computes: some of its own, then any drafts."""

    sequence: Sequence
    start: int
    tokens: list[int]
    drafts: list[int]
    decoding: bool
    draft_room: int = 0  # how many drafts the sequence has pages and slots for

    @property
    def end(self) -> int:
        """Where its own tokens end, and its drafts begin."""
        return self.start + len(self.tokens)

    @property
    def rows(self) -> int:
        return len(self.tokens) + len(self.drafts)

    @property
    def images(self) -> list[PromptImage]:
        return self.sequence.images_within(self.start, self.end)

    def progress(self) -> Progress:
        """What computing it adds to the sequence, before any output."""
        sequence = self.sequence
        return Progress(
            sequence.id,
            rows=self.rows,
            prompt_tokens=max(0, min(self.end, sequence.prompt_length) - sequence.reached),
            recomputed_tokens=max(0, min(self.end, sequence.reached) - self.start),
            drafted_tokens=len(self.drafts),
        )
