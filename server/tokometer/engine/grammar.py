"""Holds a sequence to a grammar, through llguidance."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from tokometer_kernels.memory import upload

from .sequence import SequenceError


class GrammarState:
    """How far one sequence has come in its grammar. Each method raises SequenceError if the grammar fails."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def ready(self, seconds: float = 0) -> bool:
        """Whether `mask` would return or fail at once. This waits up to `seconds` for that."""
        return True

    def close(self) -> None:
        """The sequence has ended."""

    def mask(self, logits: Tensor) -> None:
        """Rule out, in place, the tokens that may not come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        forbidden = np.unpackbits(~bits, count=len(logits), bitorder="little").view(bool)
        logits.masked_fill_(upload(torch.from_numpy(forbidden), logits.device), -torch.inf)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise SequenceError(f"the grammar failed: {self._matcher.get_error().splitlines()[0]}")


@dataclass
class Grammars:
    """Starts grammars for one tokenizer. llguidance's tables for it are built when first needed."""

    tokenizer_json: str
    vocabulary: int  # the larger of the tokenizer's and the model's
    stop_tokens: frozenset[int]

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self.tokenizer_json, n_vocab=self.vocabulary, eos_token=sorted(self.stop_tokens))

    def start(self, grammar: str) -> GrammarState:
        try:
            return GrammarState(LLMatcher(self._tokenizer, grammar, log_level=0))
        except ValueError as error:
            raise SequenceError(f"this model's tokenizer cannot follow a grammar: {error}") from error
