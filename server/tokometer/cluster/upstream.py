"""The replicas, as the entry point sees them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from tokometer_exporter.summary import Summary

from ..errors import RequestError, not_ready, shutting_down
from ..settings import Settings
from ..waiting import wait_until
from .messages import Snapshot
from .totals import ClusterTotals

ROLL_CALL_SECONDS = 1
ANSWER_SECONDS = 2


class OpenResponse(Protocol):
    def fail(self, error: RequestError) -> None: ...


class Upstream:
    """Deploys the replicas, asks them for their figures each second, and knows the responses in flight.

    It is to an entry point what `Service` is to a single server.
    """

    replicas: DeploymentHandle[Any]  # once they are deployed

    def __init__(
        self, settings: Settings, totals: ClusterTotals, deploy: Callable[[], DeploymentHandle[Any]]
    ) -> None:
        self.settings = settings
        self.totals = totals
        self.started = asyncio.Event()
        self.responses: set[OpenResponse] = set()
        self._deploy = deploy
        self._roll_call: asyncio.Task[None] | None = None
        self._draining = False

    async def run(self) -> None:
        """Serve until cancelled. Raises StartupError if the replicas cannot start."""
        self.replicas = await asyncio.to_thread(self._deploy)
        while True:
            await self._share_roll_call()
            if self.totals.live:
                self.started.set()
            await asyncio.sleep(ROLL_CALL_SECONDS)

    def health(self) -> dict[str, Any]:
        return {"status": self._status, "replicas": len(self.totals.live)}

    def summaries(self) -> list[Summary]:
        return self.totals.summaries()

    def check_available(self) -> None:
        """Raises a 503 unless a replica accepts requests."""
        if self._status != "ok":
            raise not_ready("The server", self._status)

    async def refresh(self) -> None:
        """Bring the totals up to date."""
        if self.started.is_set():
            await self._share_roll_call()

    async def unload(self, model: str) -> None:
        """Ask every replica to unload the model once it is idle. One that is slow to answer still does."""
        self.check_available()
        with suppress(DeploymentUnavailableError, TimeoutError):
            asked = self.replicas.broadcast("unload", model)
            await asked.results_async(timeout_s=ANSWER_SECONDS, return_exceptions=True)

    async def drain(self) -> None:
        self._draining = True
        await wait_until(lambda: not self.responses, self.settings.shutdown_timeout)
        await self.refresh()
        self.fail_all()

    def fail_all(self) -> None:
        for response in list(self.responses):
            response.fail(shutting_down())
        self.totals.settle_abandoned()

    @property
    def _status(self) -> str:
        if self._draining:
            return "stopping"
        if any(snapshot.ready for snapshot in self.totals.live):
            return "ok"
        return "restarting" if self.started.is_set() else "starting"

    async def _share_roll_call(self) -> None:
        """Callers share a roll call, so that no number of pollers can burden the replicas."""
        if not self._roll_call or self._roll_call.done():
            self._roll_call = asyncio.create_task(self._call_replicas())
        await asyncio.shield(self._roll_call)

    async def _call_replicas(self) -> None:
        try:
            asked = self.replicas.broadcast("snapshot", self.totals.cursors)
            answers = await asked.results_async(timeout_s=ANSWER_SECONDS, return_exceptions=True)
        except DeploymentUnavailableError:
            answers = []
        except TimeoutError:  # the last snapshots stand until Ray's health check has removed the slow one
            return
        self.totals.roll_call(answer for answer in answers if isinstance(answer, Snapshot))
