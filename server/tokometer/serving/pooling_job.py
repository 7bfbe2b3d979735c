"""One embedding or reranking request in flight."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tokometer_exporter.account import Account
from tokometer_exporter.ledger import Ledger

from ..engine.messages import Progress, Submit
from ..errors import RequestError
from .base_job import BaseJob, Member

if TYPE_CHECKING:  # it imports transformers, which takes seconds
    from .prepare_pooling import PreparedPooling

# The engine is sent so many inputs at a time, and holds at most twice as many. Sending thousands at once, or
# cancelling them, would hold up the event loop and the engine.
WINDOW_INPUTS = 128


class PoolingJob(BaseJob[Member]):
    """It has a member for each input, and books only prefill. If it ends well, `vectors` is complete."""

    prepared: "PreparedPooling"

    def __init__(
        self,
        prepared: "PreparedPooling",
        account: Account,
        ledger: Ledger,
        cache_scope: str = "",
        on_end: Callable[[BaseJob[Any]], None] = lambda _: None,
    ) -> None:
        self.prepared = prepared
        self.vectors = [b""] * len(prepared.texts)  # in fp32
        self._unsent = deque(Member(self, index) for index in range(len(prepared.texts)))
        account.expect_no_output()
        super().__init__(self._unsent, account, ledger, cache_scope, on_end)

    def advance(self, member: Member, at: float, progress: Progress) -> None:
        self._book_prompt(member, at, progress)
        if progress.finish == "failed":
            path = self.prepared.request.path_of(member.index)
            self.fail(RequestError(f"{path} failed: {progress.error}", None, "generation_failed", 500))
        elif progress.finish:
            self.vectors[member.index] = progress.vector
            self._finish(member, at, progress.finish)
            if not self.aborted:
                self._top_up()

    def _submit_first(self) -> None:
        self._top_up()

    def _top_up(self) -> None:
        while self._unsent and len(self._unfinished) - len(self._unsent) <= WINDOW_INPUTS:
            window = [self._unsent.popleft() for _ in range(min(WINDOW_INPUTS, len(self._unsent)))]
            self._sequences.submit({member: self._order_of(member) for member in window})

    def _order_of(self, member: Member) -> Submit:
        tokens, second_text = self.prepared.input(member.index, self.ctx)
        return self._order(tokens, max_tokens=0, second_text=second_text)
