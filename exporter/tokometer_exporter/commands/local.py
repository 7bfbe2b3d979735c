"""What a command reads when it is given no address."""

from dataclasses import dataclass

import click

from ..state import SERVER_HISTORY, watcher_history
from ..watch.settings import WATCHER_PORT


@dataclass(frozen=True)
class Local:
    """The server that is usually on this machine, and the file that it leaves in the state folder."""

    url: str = "http://127.0.0.1:8000"
    history: str = SERVER_HISTORY


LOCAL_WATCHER = Local(f"http://127.0.0.1:{WATCHER_PORT}", watcher_history(WATCHER_PORT))

pass_local = click.make_pass_decorator(Local, ensure=True)
