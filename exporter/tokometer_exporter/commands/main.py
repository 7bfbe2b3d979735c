"""The `tokometer-exporter` command. Heavy imports wait until a command runs, so --help answers at once."""

import click

from .. import __version__
from .history_commands import explain, report
from .local import LOCAL_WATCHER
from .stats import stats
from .watch import watch

COMMANDS = (watch, stats, report, explain)
SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "max_content_width": 110,
    "obj": LOCAL_WATCHER,
    "default_map": {"stats": {"url": LOCAL_WATCHER.url}},
}


@click.group(commands=COMMANDS, context_settings=SETTINGS)
@click.version_option(__version__)
def main() -> None:
    """Tokometer's counters, log line and dashboards, for the LLM server that you have."""
