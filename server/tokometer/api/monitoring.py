"""The exporter's routes, over this server's ledger and processes."""

import os
from importlib.metadata import version
from pathlib import Path

from starlette.routing import Route

from tokometer_exporter.access import Access
from tokometer_exporter.guard import guard
from tokometer_exporter.history.recorder import History
from tokometer_exporter.host import ProcessMeter
from tokometer_exporter.logs import dropped_lines
from tokometer_exporter.metrics import Sources
from tokometer_exporter.routes import health_route, metrics_route, request_routes, stats_route
from tokometer_exporter.starvation import EngineMeter, ThrottleMeter

from ..engine.hardware import cgroup_folders
from ..serving.service import Service
from ..serving.supervisor import Supervisor


def engine_meter(supervisor: Supervisor) -> EngineMeter:
    return EngineMeter(lambda: [supervisor.engine_pid] if supervisor.engine_pid else [])


def monitoring_routes(service: Service, access: Access, history: History | None = None) -> list[Route]:
    ledger = service.ledger
    processes = {
        "front": ProcessMeter(lambda: [os.getpid()]),
        "engine": ProcessMeter(service.pool.engine_pids),
    }
    sources = Sources(
        ledger,
        version("tokometer"),
        processes,
        engines={name: engine_meter(supervisor) for name, supervisor in service.pool.supervisors.items()},
        throttling=ThrottleMeter(cgroup_folders(Path("/"), "cpu")),
        dropped_log_lines=dropped_lines,
        history=history,
    )
    figures = [metrics_route(sources), stats_route(ledger), *request_routes(ledger, history)]
    return [
        *guard([health_route(service.health)], access.check_browser),
        *guard(figures, access.check_browser, access.check_monitor),
    ]
