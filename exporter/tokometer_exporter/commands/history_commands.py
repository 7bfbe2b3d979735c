"""The `tokometer report` and `tokometer explain` commands, and their options."""

import json
from typing import TYPE_CHECKING

import click

from ..printing import printable
from .local import Local, pass_local
from .options import LONGEST_HISTORY_DAYS, json_option, variable
from .stats import token_option

if TYPE_CHECKING:
    from .history_source import Source

GROUPINGS = ("day", "setup", "depth", "batch", "client")

source_argument = click.argument("source", required=False, envvar="TOKOMETER_URL", metavar="[URL|FILE]")


def open_source(source: str | None, token: str, local: Local) -> "Source":
    from .history_source import source_of  # puts off httpx and pydantic

    return source_of(source, token, local)


@click.command()
@source_argument
@click.option(
    "--by",
    type=click.Choice(GROUPINGS),
    default="day",
    envvar=variable("--by"),
    show_default=True,
    show_envvar=True,
    help="What a row stands for.",
)
@click.option(
    "--days",
    type=click.IntRange(1, LONGEST_HISTORY_DAYS),
    envvar=variable("--days"),
    show_envvar=True,
    help="Only so many days in UTC, today included. Default: all.",
)
@click.option("--model", envvar="TOKOMETER_REPORT_MODEL", show_envvar=True, help="Only this model.")
@json_option
@click.option(
    "--csv", "as_csv", is_flag=True, envvar=variable("--csv"), show_envvar=True, help="Print the rows as CSV."
)
@token_option
@pass_local
def report(
    local: Local,
    source: str | None,
    by: str,
    days: int | None,
    model: str | None,
    as_json: bool,
    as_csv: bool,
    monitoring_token: str,
) -> None:
    """Sum up each model's speed history, compare its setups, and estimate how many users fit.

    It asks the server at URL (TOKOMETER_URL), or reads a history FILE. With neither, it asks
    http://127.0.0.1:8000 (under tokometer-exporter, :8100), and reads its history if nothing is there.
    """
    from .report_text import as_csv_text, as_table  # puts off pydantic

    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both")
    history = open_source(source, monitoring_token, local)
    found = history.report(by, days, model)
    if model and not found["rows"]:
        known = sorted({row["model"] for row in history.report("day", None, None)["rows"]})
        if model not in known:
            message = f"the history has no such model, but these: {', '.join(known) or 'none'}"
            raise click.BadParameter(printable(message), param_hint="--model")
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        click.echo(as_csv_text(found) if as_csv else as_table(found), nl=False)


@click.command()
@click.argument("request_id", envvar="TOKOMETER_REQUEST_ID", metavar="ID")
@source_argument
@json_option
@token_option
@pass_local
def explain(local: Local, request_id: str, source: str | None, as_json: bool, monitoring_token: str) -> None:
    """Say where a request's time went. ID is the response's id, your own X-Request-Id, or a trace id.

    URL and FILE are as for `report`.
    """
    if not request_id.strip() or not request_id.isprintable():
        raise click.BadParameter("expected printable text", param_hint="ID")
    entry = open_source(source, monitoring_token, local).entry(request_id.strip())
    if as_json:
        click.echo(json.dumps(entry, indent=2))
    else:
        click.echo(printable(f"{entry['id']}, on {entry['model']}"))
        click.echo(printable(entry["explanation"]))
