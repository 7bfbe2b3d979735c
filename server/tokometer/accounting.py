"""Makes a server's ledger, and chooses its sinks."""

from collections.abc import Iterable
from importlib.metadata import version

from tokometer_exporter.history.opening import open_history
from tokometer_exporter.history.retention import Retention
from tokometer_exporter.history.sampler import ReadSummaries
from tokometer_exporter.ledger import Ledger, Objectives
from tokometer_exporter.logline import log_request
from tokometer_exporter.sinks import Sink
from tokometer_exporter.tracing import open_traces

from .settings import Settings


def objectives_of(settings: Settings) -> Objectives:
    return Objectives(settings.slo_ttft, settings.slo_token_gap)


def replica_ledger(settings: Settings, key_names: Iterable[str]) -> Ledger:
    """It has no sinks. Its finished requests travel to the entry point, whose ledger has them."""
    return Ledger(settings.models, key_names, objectives_of(settings), sinks=[])


class Accounting:
    """The ledger of a single server or an entry point, with the log line, the history and the traces.

    The history samples the ledger while `follow` runs. Call `close` before the process ends.
    """

    def __init__(self, settings: Settings, key_names: Iterable[str]) -> None:
        retention = Retention(settings.history_days, settings.history_size)
        self.history = open_history(settings.history, retention, objectives_of(settings))
        self._traces = open_traces(version("tokometer"))
        sinks: list[Sink] = [log_request]
        sinks += [sink for sink in (self.history, self._traces) if sink]
        self.ledger = Ledger(settings.models, key_names, objectives_of(settings), sinks=sinks)

    async def follow(self, read_summaries: ReadSummaries | None = None) -> None:
        if self.history:
            await self.history.follow(self.ledger, read_summaries)

    def close(self) -> None:
        for sink in (self.history, self._traces):
            if sink:
                sink.close()
