"""`tokometer serve --replicas`: starts or joins a Ray, and runs the entry point in this process."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from tokometer_exporter.access import Access

from ..accounting import Accounting
from ..engine.hardware import available_memory, usable_cores
from ..errors import StartupError
from ..settings import Settings
from .application import QUIET, replicas
from .entry import EntryPoint
from .local import start_local_ray

log = logging.getLogger("tokometer.cluster")

APPLICATION = "tokometer"
RAY_OPTIONS: dict[str, Any] = {"log_to_driver": False, "configure_logging": False}


def start_locally(settings: Settings) -> tuple[Settings, float]:
    """Returns each replica's share of this machine: its settings, and its GPUs."""
    _, most = settings.replicas or (1, 1)
    threads = settings.engine.threads or max(1, usable_cores() // most)
    start_local_ray(num_cpus=most * threads, **RAY_OPTIONS)
    settings = replace(
        settings,
        engine=replace(settings.engine, threads=threads),
        # They start together, so each would count on the same free memory, also after a fall-back from a GPU.
        host_share=available_memory() // most,
    )
    if gpus := usable_gpus(settings):
        replicas_per_gpu = math.ceil(most / gpus)
        return settings, 1 / replicas_per_gpu
    return settings, 0


def usable_gpus(settings: Settings) -> int:
    return 0 if settings.engine.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))


def deploy(settings: Settings, on_loopback: bool, gpus: float) -> DeploymentHandle[Any]:
    serve.start(proxy_location="Disabled", logging_config=QUIET)
    try:
        return serve.run(replicas(settings, on_loopback, gpus), name=APPLICATION, route_prefix=None)
    except RuntimeError as error:
        deployments = serve.status().applications[APPLICATION].deployments.values()
        traceback = "\n".join(deployment.message for deployment in deployments)
        reasons = re.findall(r"StartupError: (.+)", traceback)
        raise StartupError(reasons[-1] if reasons else f"{error} {traceback}") from error


def join(address: str) -> None:
    try:
        ray.init(address, **RAY_OPTIONS)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise StartupError(f"cannot join the Ray cluster at {address}: {error}") from error


@contextmanager
def entry_point(
    settings: Settings, access: Access, accounting: Accounting, on_loopback: bool
) -> Iterator[EntryPoint]:
    for name in ("ray", "ray.serve"):  # their records take the server's format, and only warnings show
        logger = logging.getLogger(name)
        logger.handlers = []
        logger.propagate = True
        logger.addFilter(lambda record: record.levelno >= logging.WARNING)
        logger.setLevel(logging.WARNING)
    if settings.ray_address:
        join(settings.ray_address)
        gpus: float = min(1, usable_gpus(settings))
    else:
        settings, gpus = start_locally(settings)
    if settings.engine.device == "cuda" and not gpus:
        log.warning(
            "Ray has no GPU to give the replicas. Because of --device cuda, each takes one that its node has "
            "without Ray's knowledge, or fails to start. A node declares its GPUs with `ray start --num-gpus`"
        )
    try:
        yield EntryPoint(settings, access, accounting, partial(deploy, settings, on_loopback, gpus))
    finally:
        if settings.ray_address:
            serve.delete(APPLICATION)
        ray.shutdown()
