"""Holds a sequence's reasoning to its budget."""

import torch
from torch import Tensor

from ..sampling import ChannelBudget, ReasoningBudget


def force(token: int, logits: Tensor) -> None:
    """The others stay possible, since a grammar may not allow this one yet."""
    logits[token] = torch.finfo(logits.dtype).max


class TagLimit:
    """For reasoning between two tags of its own. Call `spend` with each token, and `enforce` if `active`."""

    def __init__(self, budget: ReasoningBudget) -> None:
        self._budget = budget
        # None outside reasoning. A budget has no opening token if the prompt has opened the reasoning.
        self._left = budget.tokens if budget.open is None else None
        self._cut = False  # the budget ran out, and the reasoning has been closed
        self._label: tuple[int, ...] = ()  # what is still to come of it

    @property
    def active(self) -> bool:
        return self._left == 0 or self._cut

    def enforce(self, logits: Tensor) -> None:
        budget = self._budget
        if self._left == 0:
            force(self._label[0] if self._label else budget.close, logits)
        elif self._cut:  # the model would open or close it again, in its answer
            logits[budget.close] = -torch.inf
            if budget.open is not None:
                logits[budget.open] = -torch.inf

    def spend(self, token: int) -> None:
        if self._label and token == self._label[0]:
            self._label = self._label[1:]
            return
        self._label = ()
        if token == self._budget.close:
            self._cut = self._left == 0
            self._left = None
        elif self._left is not None:
            self._left = max(0, self._left - 1)
        elif token == self._budget.open:
            self._left = self._budget.tokens
            self._label = self._budget.label


class ChannelLimit:
    """Like a TagLimit, for reasoning in messages whose tags the answer needs as well."""

    def __init__(self, budget: ChannelBudget) -> None:
        self._budget = budget
        self._left = budget.tokens
        self._inside = budget.started
        self._spent = False  # a message of reasoning has ended with nothing left
        self._matched = 0  # how many of the header's tokens the reply ends with

    @property
    def active(self) -> bool:
        if self._inside:
            return self._left == 0
        return self._spent and self._matched == 1

    def enforce(self, logits: Tensor) -> None:
        if not self.active:
            return
        if self._inside:
            force(self._budget.close, logits)
        else:  # the channel's name comes next
            logits[self._budget.header[1]] = -torch.inf

    def spend(self, token: int) -> None:
        header = self._budget.header
        if self._inside and token == self._budget.close:
            self._inside = False
            self._spent = self._left == 0
        elif self._inside:
            self._left = max(0, self._left - 1)
        elif token != header[self._matched]:
            self._matched = 1 if token == header[0] else 0
        elif self._matched + 1 < len(header):
            self._matched += 1
        else:
            self._inside = True
            self._matched = 0


def reasoning_limit(budget: ReasoningBudget | ChannelBudget | None) -> TagLimit | ChannelLimit | None:
    if isinstance(budget, ChannelBudget):
        return ChannelLimit(budget)
    return TagLimit(budget) if budget else None
