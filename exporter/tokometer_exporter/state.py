"""The names of the histories in a user's state folder."""

OFF = "off"  # in place of a file or a folder
SERVER_HISTORY = "history.db"


def watcher_history(port: int | str) -> str:
    """Two watchers of one engine, or a watcher of Tokometer, would count twice in a shared file."""
    return f"watch-{port}.db"
