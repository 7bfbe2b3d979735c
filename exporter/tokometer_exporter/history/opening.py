"""Finds and opens the history that --history asks for."""

import logging
import os
from pathlib import Path

from platformdirs import user_state_path

from ..ledger import Objectives
from ..state import OFF, SERVER_HISTORY
from .database import HistoryError
from .recorder import History
from .retention import Retention

log = logging.getLogger("tokometer")


def history_path(given: str | None = None, usual_name: str = SERVER_HISTORY) -> Path:
    """The file that a user named, or else the one in their state folder. Raises HistoryError."""
    if given:
        return Path(os.path.expanduser(given)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)
    try:
        return user_state_path("tokometer", appauthor=False) / usual_name
    except RuntimeError as error:  # a container's user may have no home
        raise HistoryError("this user has no home folder; set XDG_STATE_HOME, or name a file") from error


def open_history(
    given: str | None, retention: Retention, objectives: Objectives, usual_name: str = SERVER_HISTORY
) -> History | None:
    """`given` is a file, OFF, or None for the usual file. Having no place for one stops nothing."""
    if given == OFF:
        return None
    try:
        path = history_path(given, usual_name)
    except HistoryError as error:
        log.warning("Cannot keep a history: %s", error)
        return None
    return History(path, retention, objectives)
