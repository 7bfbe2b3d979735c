"""The exporter's routes, over this server's ledger and processes."""

import os
from importlib.metadata import version

from starlette.routing import Route

from tokometer_exporter.host import ProcessMeter
from tokometer_exporter.metrics import Sources
from tokometer_exporter.routes import health_route, metrics_route, request_routes, stats_route

from ..serving.service import Service
from .access import Access
from .guard import guard


def monitoring_routes(service: Service, access: Access) -> list[Route]:
    ledger = service.ledger
    processes = {
        "front": ProcessMeter(lambda: [os.getpid()]),
        "engine": ProcessMeter(service.pool.engine_pids),
    }
    sources = Sources(ledger, version("tokometer"), processes)
    figures = [metrics_route(sources), stats_route(ledger), *request_routes(ledger)]
    return [
        *guard([health_route(service.health)], access.check_browser),
        *guard(figures, access.check_browser, access.check_monitor),
    ]
