"""The Serve application. A config file names `tokometer.cluster.application:build`."""

import asyncio
from os import PathLike
from typing import Any

import click
from ray import serve
from ray.serve.config import AutoscalingConfig
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from tokometer_exporter.access import Access

from ..accounting import Accounting
from ..config_file import as_list
from ..configuration import server_settings
from ..options import serve_parameters
from ..process import prepare_process
from ..settings import Settings
from .entry import EntryPoint
from .local import keep_replica_on_loopback
from .replica import Replica

QUIET = {"enable_access_log": False, "log_level": "WARNING"}
ROUTER = {
    "request_router_class": "tokometer.cluster.router:ConversationRouter",
    "request_routing_stats_period_s": 1,
}
SPARE_CALLS = 32  # for snapshots, and for requests that a full replica refuses


def capacity(settings: Settings) -> int:
    """Ray must let through all that a replica can queue, so that the 429 is the replica's."""
    return len(settings.models) * (settings.engine.max_batch + settings.max_queue) + SPARE_CALLS


def replicas(settings: Settings, on_loopback: bool, gpus: float) -> serve.Application:
    least, most = settings.replicas or (1, 1)
    options: dict[str, Any] = {"num_replicas": least}
    if least < most:
        target = max(1, settings.engine.max_batch // 2)
        scaling = AutoscalingConfig(min_replicas=least, max_replicas=most, target_ongoing_requests=target)
        options = {"autoscaling_config": scaling}
    if not settings.engine.threads:  # the engine then takes every core of its machine
        options["max_replicas_per_node"] = 1
    deployment = serve.deployment(Replica).options(
        ray_actor_options={"num_cpus": settings.engine.threads or 1, "num_gpus": gpus},
        max_ongoing_requests=capacity(settings),
        request_router_config=ROUTER,
        health_check_period_s=2,
        max_constructor_retry_count=1,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        logging_config=QUIET,
        **options,
    )
    return deployment.bind(settings, on_loopback)


class Ingress:
    """The entry point as a deployment, behind Ray's HTTP proxies. There is one, since it keeps the sums."""

    async def __init__(self, settings: Settings, replicas: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        prepare_process(settings)
        keep_replica_on_loopback()
        access = Access(settings.access, on_loopback=False)
        self._accounting = Accounting(settings, access.key_names)
        self._entry = EntryPoint(settings, access, self._accounting, lambda: replicas)
        self._running = asyncio.create_task(self._entry.upstream.run())
        self._sampling = asyncio.create_task(self._accounting.follow(self._entry.upstream.summaries))

    async def __del__(self) -> None:
        """Ray awaits this when it stops the deployment."""
        self._accounting.close()

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._entry.create_app()

    async def check_health(self) -> None:
        if self._running.done():
            raise RuntimeError("the entry point has stopped") from self._running.exception()


def read_settings(arguments: dict[str, Any]) -> Settings:
    """The arguments are those of `tokometer serve`, and TOKOMETER_* variables take precedence."""
    given = {name.replace("-", "_"): value for name, value in arguments.items()}
    command = click.Command("serve", params=serve_parameters())
    parameters = {parameter.name: parameter for parameter in command.params}
    for name, value in given.items():
        if name not in parameters or name in ("host", "port", "ray_address"):
            raise ValueError(f"{name} is not an argument of this application")
        if any(isinstance(each, dict) for each in as_list(value)):
            raise ValueError(f"{name} takes no mapping; a model's own keys go in a config file")
        if isinstance(parameters[name].type, click.Path) and not isinstance(value, str | PathLike | None):
            raise ValueError(f"{name} should be a path")
        takes_a_list = parameters[name].multiple or parameters[name].nargs < 0
        if takes_a_list:
            given[name] = as_list(value)
    try:
        return server_settings(command.make_context("serve", [], default_map=given))
    except click.ClickException as error:
        raise ValueError(error.format_message()) from None


def build(arguments: dict[str, Any]) -> serve.Application:
    settings = read_settings(arguments)
    _, most = settings.replicas or (1, 1)
    ingress: serve.Deployment = serve.deployment(serve.ingress()(Ingress)).options(
        num_replicas=1,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=most * capacity(settings),
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        logging_config=QUIET,
    )
    gpus = 1 if settings.engine.device == "cuda" else 0
    return ingress.bind(settings, replicas(settings, on_loopback=False, gpus=gpus))
