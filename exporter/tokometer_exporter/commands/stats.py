"""The `tokometer stats` command and its options."""

import click

from .local import Local


def checked_token(context: click.Context, parameter: click.Parameter, given: str | None) -> str:
    token = (given or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise click.BadParameter("expected printable ASCII", param_hint="--monitoring-token")
    return token


token_option = click.option(
    "--monitoring-token",
    envvar="TOKOMETER_MONITORING_TOKEN",
    show_envvar=True,
    callback=checked_token,
    help="The server's monitoring token, if it has one.",
)


@click.command()
@click.argument("url", default=Local.url, envvar="TOKOMETER_URL")
@click.option("--watch", is_flag=True, envvar="TOKOMETER_WATCH", show_envvar=True, help="Poll until Ctrl-C.")
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 3600),
    default=1.0,
    envvar="TOKOMETER_INTERVAL",
    show_default=True,
    show_envvar=True,
    help="Seconds between polls.",
)
@token_option
def stats(url: str, watch: bool, interval: float, monitoring_token: str) -> None:
    """Print the speeds of the server or the watcher at URL (TOKOMETER_URL).

    Default: http://127.0.0.1:8000, and :8100 under tokometer-exporter.
    """
    from . import polling  # it imports httpx, which would slow down --help

    address = polling.stats_url(url)
    if address is None:
        raise click.BadParameter(f"expected an address such as {Local.url}", param_hint="URL")
    with polling.open_client(address, monitoring_token) as client:
        try:
            polling.report(client, address, interval, watch)
        except KeyboardInterrupt:
            click.echo()
