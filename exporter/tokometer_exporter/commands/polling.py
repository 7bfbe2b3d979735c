"""Polls a server's /v1/stats, and prints the table."""

import time

import click
import httpx

from .stats_table import Poll, Table

TIMEOUT_SECONDS = 5
MAX_PORT = 65535
HINTS = {401: "; give the right --monitoring-token", 403: "; see the server's --allow-host"}


class Unreachable(click.ClickException):
    """A fault that may pass, so --watch carries on."""


def root_url(address: str) -> httpx.URL | None:
    """Takes what people have at hand: host:port, the server's root, or a client's base URL.

    Anything else gives None.
    """
    with_scheme = address if "://" in address else f"http://{address}"
    root = with_scheme.rstrip("/").removesuffix("/v1/stats").removesuffix("/metrics").removesuffix("/v1")
    try:
        url = httpx.URL(root)
    except httpx.InvalidURL:
        return None
    usable = url.scheme in ("http", "https") and url.host and (url.port or 0) <= MAX_PORT
    return url if usable else None


def stats_url(address: str) -> httpx.URL | None:
    root = root_url(address)
    return root and httpx.URL(f"{root}/v1/stats")


def open_client(url: httpx.URL, token: str) -> httpx.Client:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    remote = url.host not in ("localhost", "127.0.0.1", "::1")  # a proxy's loopback is not ours
    return httpx.Client(headers=headers, timeout=TIMEOUT_SECONDS, trust_env=remote)


def fetch(client: httpx.Client, url: httpx.URL) -> Poll:
    try:
        response = client.get(url)
    except httpx.RequestError as error:
        raise Unreachable(f"Cannot reach {url}: {error}") from error
    status = f"{url} answers {response.status_code} {response.reason_phrase}"
    if response.is_server_error:  # a proxy, while the server behind it restarts
        raise Unreachable(status)
    if not response.is_success:
        raise click.ClickException(status + HINTS.get(response.status_code, ""))
    try:
        return Poll.read(response.json(), time.monotonic())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise click.ClickException(f"{url} does not answer with Tokometer's statistics") from error


def report(client: httpx.Client, url: httpx.URL, interval: float, watch: bool) -> None:
    """Without `watch`, print two rows: one since the server's start, and one over the interval."""
    table = Table()
    reachable = True
    polls = 0
    while watch or polls < 2:
        if polls > 0:
            time.sleep(interval)
        polls += 1
        try:
            click.echo("\n".join(table.lines(fetch(client, url))))
            reachable = True
        except Unreachable as error:
            if not watch:
                raise
            if reachable:
                click.echo(f"{error.message}. Still trying.", err=True)
            reachable = False
