"""Lists the models on this machine: in the Hub cache, in Ollama's store and in LM Studio's folder."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import StartupError
from .gguf.header import split_parts
from .hub import Place, find
from .shards import weight_files
from .stores import lm_studio, ollama
from .stores.hub_cache import cached_repos
from .stores.servable import check_gguf, checkpoint_recipe
from .stores.tags import is_gguf, model_of


@dataclass(frozen=True)
class Entry:
    """A model on this machine. `serve` takes its `name` to mean its `path`, with no network."""

    name: str
    place: Place
    path: Path
    format: str | None = None  # such as GGUF Q4_K_M
    bytes: int | None = None  # of its weights
    refusal: str | None = None  # why it cannot be served, if that shows without loading it


def inventory() -> list[Entry]:
    return [*hub_entries(), *ollama_entries(), *lm_studio_entries()]


def hub_entries() -> Iterator[Entry]:
    for repo in cached_repos():
        for name, path in repo.models().items():
            yield describe(unambiguous(path, name), Place.HUB_CACHE, path)


def ollama_entries() -> Iterator[Entry]:
    for manifest in ollama.manifests():
        try:
            model = manifest.read()
        except StartupError as error:
            yield Entry(str(manifest.name), Place.OLLAMA, manifest.path, refusal=str(error))
        else:
            name = unambiguous(model.path, str(manifest.name), manifest.name.full)
            yield describe(name, Place.OLLAMA, model.path, model.recipe)


def lm_studio_entries() -> Iterator[Entry]:
    for path in lm_studio.models():
        yield describe(str(path), Place.LM_STUDIO, path)


def unambiguous(path: Path, *names: str) -> str:
    """The first name that means this path, since a name may mean something else first. Or else the path."""
    for name in names:
        with suppress(StartupError):
            if (found := find(name)) and found.path == path:
                return name
    return str(path)


def describe(name: str, place: Place, path: Path, recipe: str | None = None) -> Entry:
    try:
        if path.is_dir():
            kind = "safetensors"
            recipe = checkpoint_recipe(path)
            files = weight_files(path)
        else:
            kind = "GGUF"
            check_gguf(path)
            if is_gguf(path.name):
                recipe = model_of(path.name).recipe
            files = split_parts(path)
        nbytes = sum(file.stat().st_size for file in files)
    except StartupError as error:
        return Entry(name, place, path, refusal=str(error))
    except OSError as error:
        return Entry(name, place, path, refusal=f"cannot read {error.filename}: {error.strerror}")
    return Entry(name, place, path, f"{kind} {recipe}" if recipe else kind, nbytes)
