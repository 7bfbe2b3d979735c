"""Where the history is kept."""

import os
from pathlib import Path

from platformdirs import user_state_path

from tokometer_exporter.history.database import HistoryError


def history_path(given: str | None = None) -> Path:
    """The file that a user named, or else the one in their state folder. Raises HistoryError."""
    if given:
        return Path(os.path.expanduser(given)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)
    try:
        return user_state_path("tokometer") / "history.db"
    except RuntimeError as error:  # a container's user may have no home
        raise HistoryError("this user has no home folder; set XDG_STATE_HOME, or name a file") from error
