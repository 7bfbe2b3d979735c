"""Starts a Ray that stays on this machine.

Ray has no option for two of these steps, so they replace private parts of it. The tests look at the sockets,
and pyproject.toml holds Ray to the release in which those parts were read.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray._private import node, ray_constants
from ray.serve._private import replica

from tokometer_exporter.access import is_loopback

OBJECT_STORE_BYTES = 256 << 20  # only large request bodies pass through it


def swap(owner: object, name: str, value: object) -> object:
    """Returns the old value. If Ray has moved it, this raises AttributeError rather than do nothing."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    return original


@contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    original = swap(owner, name, value)
    try:
        yield
    finally:
        swap(owner, name, original)


def start_local_ray(**options: Any) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite the name it holds on Linux too. Ray then takes loopback as its address, and binds to it.
    # Otherwise it finds an address by connecting a socket to a public name server.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ.setdefault("RAY_worker_niceness", "0")  # or any other program would take the engines' cores
    with (
        # This process read the variable above when it imported Ray, before it was set.
        swapped(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Without a dashboard and without usage reports, the API server still starts, and asks three clouds'
        # metadata services where it is. Serve does not need it.
        swapped(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            resources={"TPU": 0},  # to learn about a TPU, Ray would ask Google's metadata service
            **options,
        )


def keep_replica_on_loopback() -> None:
    """After its constructor, each Serve replica opens a gRPC port on every interface, even in such a Ray."""
    host = ray.util.get_node_ip_address()

    def on_loopback(server: Any, address: str) -> Any:
        return add_port_to_grpc_server(server, f"[{host}]:0" if ":" in host else f"{host}:0")

    if is_loopback(host):
        swap(replica, "add_port_to_grpc_server", on_loopback)
