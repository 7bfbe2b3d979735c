"""Makes a server's ledger, and chooses its sinks."""

from collections.abc import Iterable

from tokometer_exporter.ledger import Ledger, Objectives
from tokometer_exporter.logline import log_request
from tokometer_exporter.sinks import Sink

from .settings import Settings


def create_ledger(settings: Settings, key_names: Iterable[str], replica: bool = False) -> Ledger:
    """A replica has no sinks. Its finished requests travel to the entry point, whose ledger has them."""
    sinks: list[Sink] = [] if replica else [log_request]
    objectives = Objectives(settings.slo_ttft, settings.slo_token_gap)
    return Ledger(settings.models, key_names, objectives, sinks=sinks)
