"""Finds the model that a name means, downloading it if need be. It imports neither torch nor transformers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from ..errors import StartupError
from .stores import ollama
from .stores.download import HubUnreachable, NotOnHub, download
from .stores.folders import model_at
from .stores.hub_cache import CachedRepo
from .stores.progress import DownloadLog, Report
from .stores.repo import HOSTS, HubName, parse_hub_name
from .stores.tags import is_gguf

log = logging.getLogger(__name__)


class Place(StrEnum):
    PATH = "path"
    HUB_CACHE = "Hub cache"
    OLLAMA = "Ollama"
    LM_STUDIO = "LM Studio"


@dataclass(frozen=True)
class Found:
    path: Path  # a folder or a GGUF file
    place: Place
    unused: tuple[str, ...] = ()  # what Ollama keeps with the file


def locate(name: str, on_progress: Callable[[float], None] = lambda _: None) -> Path:
    """A folder or a GGUF file, which need not end in .gguf. Raises StartupError.

    A copy on this machine is used as it is, so a restart needs no network and changes no model.
    """
    lines = DownloadLog(name)

    def report(done: int, total: int) -> None:
        lines(done, total)
        on_progress(done / total)

    found = find(name) or fetch(name, report)
    if found.path.is_file() and found.path != Path(name):
        log.info("%s is %s", name, found.path)
    if found.unused:
        log.warning("%s: only the GGUF file is used, and not Ollama's %s", name, ", ".join(found.unused))
    return found.path


def pull(name: str, report: Report) -> Found:
    """Like `locate`, but it brings a copy in the Hub cache up to date."""
    found = find(name)
    if not found:
        return fetch(name, report)
    hub_name = parse_hub_name(name)
    if hub_name and found.place is Place.HUB_CACHE:
        try:
            return Found(download(hub_name, report), Place.HUB_CACHE)
        except HubUnreachable as error:
            log.warning("%s is in the cache, but may be out of date: %s", name, error.reason)
    return found


def find(name: str) -> Found | None:
    """What the name means on this machine: a path, or else a model in the Hub cache, or else Ollama's.

    A name that starts with the Hub's host is in Ollama's spelling, so its store goes before the cache.
    Raises StartupError if what it means is no single model.
    """
    if name and (path := model_at(name)):
        return Found(path, Place.PATH)
    if not name.strip() or not name.isprintable():
        raise StartupError(f"{name!r} is no name for a model")
    if name.partition("/")[0] in HOSTS:
        return in_ollama(name) or in_hub_cache(name)
    return in_hub_cache(name) or in_ollama(name)


def in_hub_cache(name: str) -> Found | None:
    hub_name = parse_hub_name(name)
    path = CachedRepo(hub_name.repo).find(hub_name.tag) if hub_name else None
    return Found(path, Place.HUB_CACHE) if path else None


def in_ollama(name: str) -> Found | None:
    ollama_name = ollama.parse_ollama_name(name)
    manifest = ollama.find_manifest(ollama_name) if ollama_name else None
    if not manifest:
        return None
    model = manifest.read()
    return Found(model.path, Place.OLLAMA, model.unused)


def fetch(name: str, report: Report) -> Found:
    """For a name that `find` does not know."""
    if is_gguf(name) and ":" not in name:
        raise StartupError(f"there is no file {name}; one on the Hub is named owner/repo:TAG")
    hub_name = parse_hub_name(name)
    if not hub_name:
        raise unknown(name)
    try:
        return Found(download(hub_name, report), Place.HUB_CACHE)
    except NotOnHub as error:
        hints = ollama_hints(name)
        if not hints and "/" not in name:
            hints = f". If it is one of Ollama's, run ollama pull {name}"
        raise StartupError(f"{error}{hints}") from error
    except HubUnreachable as error:
        if path := CachedRepo(hub_name.repo).find(hub_name.tag, guess=True):
            return Found(path, Place.HUB_CACHE)
        raise StartupError(f"{error}{cache_hint(hub_name)}{ollama_hints(name)}") from error


def unknown(name: str) -> StartupError:
    """For a name that the Hub is not asked about."""
    if ":" in name and ollama.parse_ollama_name(name):
        return StartupError(
            f"{name} is not in Ollama's store; run ollama pull {name}, "
            f"or give a Hub name such as owner/repo:Q4_K_M{ollama_hints(name)}"
        )
    return StartupError(
        f"{name} is neither a folder nor a Hub name such as owner/model, "
        f"and no file or Ollama model has that name{ollama_hints(name)}"
    )


def cache_hint(name: HubName) -> str:
    cached = CachedRepo(name.repo).models()
    return f". The cache has: {', '.join(cached)}" if cached else ""


def ollama_hints(name: str) -> str:
    ollama_name = ollama.parse_ollama_name(name)
    if not ollama_name:
        return ""
    if others := ollama.other_tags(ollama_name):
        return f". Ollama's store has: {', '.join(others)}"
    return "".join(f". This user may not read Ollama's store, {store}" for store in ollama.closed_stores())
