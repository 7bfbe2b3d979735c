"""Makes tokens less likely once they have come up."""

from collections import Counter, deque

import torch
from torch import Tensor

from ..sampling import WHOLE_CONTEXT, SamplingParams
from .tensors import to_device


class Penalties:
    """The repetition, presence and frequency penalties of one sequence.

    Without a window, the first looks at the prompt and the reply, and the other two at the reply alone, as
    OpenAI's do. With one, all three look at the last tokens of prompt and reply together, as Ollama's do.
    """

    def __init__(self, params: SamplingParams, prompt: list[int]) -> None:
        self._params = params
        self._scales = params.repetition_penalty != 1
        self._subtracts = bool(params.presence_penalty or params.frequency_penalty)
        self._counts = Counter[int]()  # of the tokens that all three look at
        self._prompt_tokens: set[int] = set()  # those that only the repetition penalty looks at
        self._window = deque[int]()  # the counted tokens in order, if they have to be let go again
        if params.penalty_window is None:
            self._prompt_tokens = set(prompt) if self._scales else set()
        elif params.penalty_window == WHOLE_CONTEXT:
            self._counts.update(prompt)
        else:
            self._window.extend(prompt[max(0, len(prompt) - params.penalty_window) :])
            self._counts.update(self._window)

    @property
    def active(self) -> bool:
        return (self._scales or self._subtracts) and bool(self._counts or self._prompt_tokens)

    def apply(self, logits: Tensor) -> None:
        """In place. The penalties must be `active`."""
        params = self._params
        if self._scales:
            tokens = to_device(self._prompt_tokens.union(self._counts), logits.device)
            seen = logits[tokens]
            penalty = params.repetition_penalty
            logits[tokens] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if self._subtracts and self._counts:
            tokens = to_device(self._counts.keys(), logits.device)
            counts = to_device(self._counts.values(), logits.device)
            logits[tokens] -= params.presence_penalty + params.frequency_penalty * counts

    def add(self, token: int) -> None:
        self._counts[token] += 1
        size = self._params.penalty_window
        if size is None or size == WHOLE_CONTEXT:
            return
        self._window.append(token)
        if len(self._window) > size:
            oldest = self._window.popleft()
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]
