"""Finds a model's folder, downloading it if need be."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from ..errors import StartupError
from .shards import weight_files

# Nothing that could be run: no code and no pickles.
FILES = ("*.json", "*.jinja", "*.txt", "tokenizer.model", "model*.safetensors")


def cached_folder(name: str) -> Path | None:
    """The model's folder in the Hub cache, if the copy there is complete."""
    try:
        folder = Path(
            snapshot_download(name, allow_patterns=list(FILES), ignore_patterns="*/*", local_files_only=True)
        )
        needed = [*weight_files(folder), folder / "config.json", folder / "tokenizer_config.json"]
    except (OSError, StartupError):
        return None
    return folder if all(path.exists() for path in needed) else None


def download(name: str, on_progress: Callable[[float], None]) -> Path:
    class ReportingBar(tqdm):
        def update(self, n: float | None = 1) -> bool | None:
            drawn: bool | None = super().update(n)
            if not self.disable and self.unit == "B" and self.total:
                on_progress(self.n / self.total)
            return drawn

    return Path(
        snapshot_download(name, allow_patterns=list(FILES), ignore_patterns="*/*", tqdm_class=ReportingBar)
    )


def locate(name: str, on_progress: Callable[[float], None] = lambda _: None) -> Path:
    """A complete copy in the cache is used as it is, so a restart needs no network and changes no model."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise StartupError(f"{name} is a file; give the folder with config.json and the .safetensors files")
    try:
        return cached_folder(name) or download(name, on_progress)
    except HFValidationError as error:
        raise StartupError(f"{name} is neither a folder nor a Hub name such as owner/model") from error
    except GatedRepoError as error:
        raise StartupError(f"{name} is gated; accept its terms on the Hub and set HF_TOKEN") from error
    except Exception as error:
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            message = f"{name} is not a folder, and the Hub has no such model (a private one needs HF_TOKEN)"
        else:
            message = f"{name} is not in the cache and could not be downloaded: {cause}"
        raise StartupError(message) from error
