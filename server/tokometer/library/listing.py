"""Runs `tokometer list`."""

import json
from collections.abc import Sequence
from dataclasses import asdict

import click

from tokometer_exporter.printing import printable

from ..models.inventory import Entry, inventory
from ..models.stores.ollama import closed_stores
from ..models.stores.text import size_text

HEADINGS = ("NAME", "SIZE", "FORMAT", "PLACE", "")
GAP = "  "


def show_models(everything: bool, as_json: bool) -> None:
    for store in closed_stores():
        click.echo(printable(f"This user may not read Ollama's store, {store}"), err=True)
    entries = inventory()
    shown = [entry for entry in entries if everything or not entry.refusal]
    if as_json:
        click.echo(json.dumps([asdict(entry) for entry in shown], indent=2, default=str))
        return
    if shown:
        click.echo(table(shown))
    else:
        click.echo("There is no model to serve yet; download one with tokometer pull", err=True)
    if hidden := len(entries) - len(shown):
        click.echo(f"Left out {hidden} that cannot be served; --all says why", err=True)


def table(entries: Sequence[Entry]) -> str:
    """No name is ever cut or folded, so each can be copied."""
    rows = [HEADINGS, *map(cells, entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(GAP.join(map(str.ljust, row, widths)).rstrip() for row in rows)


def cells(entry: Entry) -> tuple[str, ...]:
    size = "-" if entry.bytes is None else size_text(entry.bytes)
    refusal = f"cannot be served: {entry.refusal}" if entry.refusal else ""
    return tuple(map(printable, (entry.name, size, entry.format or "-", entry.place, refusal)))
