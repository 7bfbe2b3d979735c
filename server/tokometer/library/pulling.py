"""Runs `tokometer pull`. Paths go to standard output, and all else to standard error."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from tokometer_exporter.printing import printable

from ..errors import StartupError
from ..models.hub import Place, pull
from ..models.stores.progress import DownloadLog, Report
from ..options import distinct_names


def pull_all(names: Sequence[str]) -> bool:
    """Whether all are now on this machine. One that fails does not stop the others."""
    succeeded = True
    with plain_log():
        for name in distinct_names(names):
            try:
                pull_one(name)
            except StartupError as error:
                say(f"Error: {error}")
                succeeded = False
    return succeeded


def pull_one(name: str) -> None:
    with progress_of(name) as report:
        found = pull(name, report)
    if found.place is Place.OLLAMA:
        say(f"{name} is in Ollama's store, so only ollama pull updates it")
    elif found.place is Place.PATH:
        say(f"{name} is a path on this machine, so nothing is downloaded")
    click.echo(os.fsencode(found.path))  # it need not be UTF-8


def say(line: str) -> None:
    click.echo(printable(line), err=True)


@contextmanager
def plain_log() -> Iterator[None]:
    logger = logging.getLogger("tokometer")
    handler = logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def progress_of(name: str) -> Iterator[Report]:
    """A bar on a terminal, from the first byte on, and lines anywhere else."""
    console = Console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield DownloadLog(name)
        return
    title = TextColumn("{task.description}", markup=False)
    columns = (title, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console)
    task = bar.add_task(name)

    def report(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield report
    finally:
        bar.stop()
