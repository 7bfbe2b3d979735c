"""The engine's calls to llguidance, in a fork for each grammar, and a fork of that for each sequence.

A fork is also the only true copy of a matcher. Those of `deep_copy` share a lexer, with its lock and limits.
"""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from .forking import Channel, Died, Forker, Job
from .job_limits import SPENT, Throttle, data_bytes, limit_memory, limit_time

COMPILE_SECONDS = 2  # the front's limit for one request, which covers the writing of its grammar too
COMPILE_BYTES = 256 << 20
BUILD_SECONDS = (
    2 * COMPILE_SECONDS
)  # with room to spare, so that what the front has passed does not fail here
MASK_SECONDS = 1
SEQUENCE_BYTES = 128 << 20
STACK_BYTES = 8 << 20


@dataclass(frozen=True)
class Failed:
    """llguidance gave up."""

    error: str


Mask = bytes | Failed  # a bit for each token, set if it may come next
Start = tuple[LLMatcher, bytes]  # a matcher at the start of its grammar, and its first mask


@dataclass(frozen=True)
class Built:
    """A grammar's process is ready for sequences to be handed over."""

    size: int  # in bytes


@dataclass(frozen=True)
class TokenizerSpec:
    """What llguidance needs to know of a model's tokens."""

    json: str
    vocabulary: int  # the larger of the tokenizer's and the model's
    stop_tokens: frozenset[int]

    def load(self) -> LLTokenizer | Failed:
        try:
            return LLTokenizer(self.json, n_vocab=self.vocabulary, eos_token=sorted(self.stop_tokens))
        except ValueError as error:
            return Failed(f"this model's tokenizer cannot follow a grammar: {error}")


def build(tokenizer: LLTokenizer | Failed, grammar: str) -> Start | Failed:
    if isinstance(tokenizer, Failed):
        return tokenizer
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    mask = next_mask(matcher)
    return mask if isinstance(mask, Failed) else (matcher, mask)


def next_mask(matcher: LLMatcher) -> Mask:
    mask = matcher.compute_bitmask()
    return Failed(matcher.get_error().splitlines()[0]) if matcher.is_error() else mask


def set_up(spec: TokenizerSpec) -> Job:
    threading.stack_size(STACK_BYTES)
    signal.pthread_sigmask(signal.SIG_BLOCK, {SPENT})
    return partial(serve_grammar, spec.load())


def serve_grammar(tokenizer: LLTokenizer | Failed, channel: Channel) -> None:
    """Receive a grammar and build its matcher. Then fork for each sequence that is handed over."""
    grammar = channel.receive()
    # On a thread, or each sequence would inherit the priority that a slow build is left with.
    with ThreadPoolExecutor(1) as thread:
        built, size = thread.submit(build_within_limits, tokenizer, grammar).result()
    if isinstance(built, Failed):
        channel.send(built)
        return
    channel.send(Built(size))
    Forker(channel.socket, partial(serve_sequence, *built)).run()


def build_within_limits(tokenizer: LLTokenizer | Failed, grammar: str) -> tuple[Start | Failed, int]:
    """Also gives the bytes that the process has grown by."""
    with closing(Throttle()) as throttle:
        size_before = data_bytes()
        limit_memory(2 * COMPILE_BYTES)
        with limit_time(BUILD_SECONDS), throttle.call():
            built = build(tokenizer, grammar)
        return built, data_bytes() - size_before + len(grammar)


def serve_sequence(matcher: LLMatcher, first_mask: bytes, channel: Channel) -> None:
    """Send the first mask, and another for each token that is received."""
    channel.send(first_mask)
    throttle = Throttle()
    limit_memory(SEQUENCE_BYTES)
    while not isinstance(token := channel.receive(), Died):
        with limit_time(MASK_SECONDS), throttle.call():
            matcher.consume_token(token)
            mask = next_mask(matcher)
        channel.send(mask)
