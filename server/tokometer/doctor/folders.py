"""What the doctor finds of the places that a server writes to."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from tokometer_exporter.history.database import HistoryError, examine, explained
from tokometer_exporter.history.opening import history_path

from ..engine.cache_folder import cache_folder
from ..settings import OFF, EngineSettings
from .findings import Finding, gigabytes

LEAST_FREE_BYTES = 10**9  # the default model's download, and a little more


def writable(subject: str, path: Path, folder: Path, advice: str) -> Finding:
    """`path` is in `folder`, or is that folder. Neither need exist yet, and nothing is left behind."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
        free = shutil.disk_usage(nearest).free
    except OSError as error:
        return Finding(subject, f"{path} cannot be written: {error.strerror}", "warn", advice)
    text = f"{path}, {gigabytes(free)} free"
    if free < LEAST_FREE_BYTES:
        return Finding(subject, text, "warn", f"Free some space. {advice}")
    return Finding(subject, text)


def caches(settings: EngineSettings) -> Iterator[Finding]:
    downloads = Path(HF_HUB_CACHE).absolute()
    advice = "Without room there, only a model that is on this machine can be served; HF_HOME moves it."
    yield writable("downloads", downloads, downloads, advice)
    advice = "Without it, --quantize does its work at every start; --quantize-cache moves it."
    if settings.quantize_cache == OFF:
        yield Finding("quantize cache", OFF)
    elif folder := cache_folder(settings):
        yield writable("quantize cache", folder.absolute(), folder.absolute(), advice)
    else:
        yield Finding("quantize cache", "its path is in a home folder that does not exist", "warn", advice)


def history(given: str | None) -> Finding:
    if given == OFF:
        return Finding("history", OFF)
    advice = "A server would keep no history there; --history names another file."
    try:
        path = history_path(given)
    except HistoryError as error:
        return Finding("history", str(error), "warn", advice)
    try:
        with explained():
            if path.exists():
                examine(path)
                path.open("r+b").close()
    except HistoryError as error:
        return Finding("history", f"{path} cannot be used: {error}", "warn", advice)
    return writable("history", path, path.parent, advice)
