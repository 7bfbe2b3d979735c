"""Downloads a model from the Hub into the standard cache."""

import glob
import shutil
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError

from ...errors import StartupError
from ..quantization import folder_scheme
from ..shards import CONFIG, INDEX
from .hub_cache import CachedRepo, cache_folder
from .progress import Report, reporting_bar
from .repo import HubName, checkpoint_files
from .text import size_text

UNKNOWN_STATUSES = (401, 403, 404)  # the Hub does not tell a private repository from a missing one


class NotOnHub(StartupError):
    """The Hub shows us no such repository."""


class HubUnreachable(StartupError):
    """The Hub could not be asked, so nothing has been downloaded."""

    def __init__(self, name: HubName, reason: str) -> None:
        super().__init__(f"{name} is not in the cache and could not be downloaded: {reason}")
        self.reason = reason


def download(name: HubName, report: Report) -> Path:
    """The model's GGUF file or folder, from the newest commit. Raises StartupError.

    Only files that the cache lacks are fetched. An older copy stays in use until this one is complete.
    """
    commit, files = newest_commit(name)
    cached = CachedRepo(name.repo)
    snapshot = cached.snapshot(commit)
    if model := name.gguf_model(files):
        path = snapshot / model.parts[0]
        needed = list(model.parts)
    else:
        fetch(name, commit, [each for each in (CONFIG, INDEX) if each in files], lambda *_: None)
        folder_scheme(snapshot)  # refuses a quantisation that is not read, before its weights are fetched
        path = snapshot
        needed = checkpoint_files(files, snapshot)
    if missing := [each for each in needed if each not in files]:
        raise StartupError(f"{name} is incomplete on the Hub, which has no {missing[0]}")
    fetch(name, commit, needed, report)
    try:
        cached.set_newest(commit, has_safetensors=not model)
    except OSError as error:
        raise StartupError(f"cannot write to {cache_folder()}: {error.strerror}") from error
    return path


def newest_commit(name: HubName) -> tuple[str, list[str]]:
    """Its hash and its files."""
    hub = HfApi()
    try:
        commit = hub.model_info(name.repo, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        if not commit:
            raise ValueError("the Hub's answer names no commit")
        return commit, hub.list_repo_files(name.repo, revision=commit)
    except GatedRepoError as error:
        raise gated(name) from error
    except Exception as error:  # the client raises many kinds
        if isinstance(error, HfHubHTTPError) and error.response.status_code in UNKNOWN_STATUSES:
            raise NotOnHub(
                f"{name} is not a folder, and the Hub has no such model (a private one needs HF_TOKEN)"
            ) from error
        raise HubUnreachable(name, cause_of(error)) from error


def fetch(name: HubName, commit: str, files: Sequence[str], report: Report) -> None:
    """One file at a time and on this thread, so Ctrl-C stops it at once and the finished files are kept."""
    patterns = [glob.escape(each) for each in files]
    silent = reporting_bar(lambda _: None, 0)
    try:
        plan = snapshot_download(
            name.repo, revision=commit, allow_patterns=patterns, tqdm_class=silent, dry_run=True
        )
        sizes = {file.filename: file.file_size for file in plan if file.will_download and file.file_size}
        if sizes:
            check_room(name, sum(sizes.values()))
            fetch_each(name, commit, sizes, report)
        # This links the files that an older commit has brought, and stores the commit's list of files.
        snapshot_download(name.repo, revision=commit, allow_patterns=patterns, tqdm_class=silent)
    except StartupError:
        raise
    except GatedRepoError as error:
        raise gated(name) from error
    except Exception as error:  # the client raises many kinds
        raise StartupError(f"{name} could not be downloaded: {cause_of(error)}") from error


def fetch_each(name: HubName, commit: str, sizes: dict[str, int], report: Report) -> None:
    total = sum(sizes.values())
    finished = 0

    def on_count(nbytes: int) -> None:
        if finished + nbytes < total:
            report(finished + nbytes, total)

    report(0, total)
    for file in sorted(sizes):
        bar = reporting_bar(on_count, sizes[file])
        hf_hub_download(name.repo, file, revision=commit, tqdm_class=bar)
        finished += sizes[file]
    report(total, total)


def check_room(name: HubName, nbytes: int) -> None:
    cache = cache_folder().absolute()
    free = shutil.disk_usage(next(each for each in (cache, *cache.parents) if each.exists())).free
    if nbytes > free:
        raise StartupError(
            f"{name} needs {size_text(nbytes)} of disk, and {cache} has {size_text(free)} free; "
            "make room, or set HF_HOME to another disk"
        )


def gated(name: HubName) -> StartupError:
    return StartupError(f"{name} is gated; accept its terms on the Hub and set HF_TOKEN")


def cause_of(error: Exception) -> str:
    """In one line."""
    cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) and error.__cause__ else error
    return " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
