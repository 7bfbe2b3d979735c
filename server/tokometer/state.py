"""Where the history is kept."""

import os
from pathlib import Path

from platformdirs import user_state_path

from .settings import OFF


def default_history_path() -> Path:
    return user_state_path("tokometer") / "history.db"


def history_path(option: str | None) -> Path | None:
    """From the value of --history. None if it is off."""
    if option == OFF:
        return None
    if not option:
        return default_history_path()
    return Path(os.path.expanduser(option)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)
