"""Finds the model that a path on this machine means."""

from pathlib import Path

from ...errors import StartupError
from ..shards import is_checkpoint
from .tags import gguf_models


def model_at(name: str) -> Path | None:
    """A folder or a file, or None if there is no such path. Raises StartupError.

    Links are not resolved: in the Hub cache, only the links have the names that join a split file's parts.
    """
    try:
        path = Path(name).expanduser()
    except RuntimeError:  # ~nobody
        return None
    try:
        if path.is_dir():
            return model_in(path)
        if path.is_file():
            return path
        if path.exists():
            raise StartupError(f"{name} is neither a folder nor a plain file")
    except OSError as error:
        raise StartupError(f"cannot read {name}: {error.strerror}") from error
    return None


def model_in(folder: Path) -> Path:
    """Its one GGUF model, or else the folder itself, whose reader will say if anything is missing."""
    files = [path.name for path in folder.iterdir() if not path.is_dir()]
    models = [] if is_checkpoint(files) else gguf_models(files)
    if len(models) > 1:
        names = ", ".join(model.parts[0] for model in models)
        raise StartupError(f"{folder} holds several GGUF models; give the path of one: {names}")
    return folder / models[0].parts[0] if models else folder


def files_under(folder: Path) -> list[str]:
    """Their paths from the folder. A link whose file is gone is left out."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
