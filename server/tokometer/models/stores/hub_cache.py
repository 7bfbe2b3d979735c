"""Reads the standard Hub cache, which transformers and llama.cpp fill too. It never uses the network."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, get_cached_repo_tree
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from ...errors import StartupError
from ..shards import CONFIG, INDEX, SINGLE, is_checkpoint
from .folders import files_under
from .repo import HubName, checkpoint_files, parse_hub_name
from .tags import gguf_models, tag_of

PREFIX = "models--"
BRANCH = "main"
KEPT = "tokometer-safetensors"  # a ref to their commit, once a GGUF file has come from a later one
TOKENIZER_CONFIG = "tokenizer_config.json"
# A copy is complete with its shards and those of these that its repository has. transformers fetches no more.
READ_FILES = (
    CONFIG,
    INDEX,
    SINGLE,
    TOKENIZER_CONFIG,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
)


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser()


def cached_repos() -> list["CachedRepo"]:
    folders = sorted(cache_folder().glob(f"{PREFIX}*"))
    repos = [folder.name.removeprefix(PREFIX).replace("--", "/") for folder in folders]
    return [CachedRepo(repo) for repo in repos if parse_hub_name(repo) == HubName(repo)]


class CachedRepo:
    """What the cache has of one repository: a snapshot, with some of the files, for each commit.

    A name means the same here as on the Hub, since it is looked up in the commit's whole list of files,
    which the cache keeps. Only a complete copy is ever found.
    """

    def __init__(self, repo: str) -> None:
        self.repo = repo
        self._folder = cache_folder() / (PREFIX + repo.replace("/", "--"))

    def find(self, tag: str | None, guess: bool = False) -> Path | None:
        """A GGUF file or a folder.

        llama.cpp keeps no list of files. What its GGUF files are with no tag is then only a `guess`.
        """
        for snapshot in self._snapshots():
            with suppress(OSError, StartupError):
                if path := self._find_in(snapshot, HubName(self.repo, tag), guess):
                    return path
        return None

    def models(self) -> dict[str, Path]:
        """Each complete model, by a name that means it."""
        tags: dict[str | None, None] = {}
        for snapshot in self._snapshots():
            with suppress(OSError):
                tags |= dict.fromkeys(self._tags_in(snapshot))
        return {str(HubName(self.repo, tag)): path for tag in tags if (path := self.find(tag))}

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def set_newest(self, commit: str, has_safetensors: bool) -> None:
        """Make it the commit that this and other programs use with no network. Raises OSError."""
        older = self.find(None)
        if not has_safetensors and older and older.is_dir() and older.name != commit:
            self._set_ref(KEPT, older.name)
        self._set_ref(BRANCH, commit)
        if has_safetensors and KEPT in self._refs():
            (self._folder / "refs" / KEPT).unlink(missing_ok=True)

    def _set_ref(self, name: str, commit: str) -> None:
        if self._refs().get(name) != commit:
            ref = self._folder / "refs" / name
            ref.parent.mkdir(exist_ok=True)
            written = self._folder / f"{name}.{uuid.uuid4().hex}"
            written.write_text(commit)
            written.replace(ref)

    def _find_in(self, snapshot: Path, name: HubName, guess: bool) -> Path | None:
        listed = self._listed_files(snapshot)
        files = listed or files_under(snapshot)
        if model := name.gguf_model(files):
            usable = bool(listed or name.chosen_tag or guess)
            path = snapshot / model.parts[0]
            needed = list(model.parts)
        else:
            # Another commit may be any stage of its training.
            usable = snapshot.name in map(self._refs().get, (BRANCH, KEPT))
            path = snapshot
            known = listed or [*files, TOKENIZER_CONFIG]
            needed = checkpoint_files([each for each in known if each in READ_FILES], snapshot)
        return path if usable and all((snapshot / each).is_file() for each in needed) else None

    def _tags_in(self, snapshot: Path) -> Iterator[str | None]:
        present = files_under(snapshot)
        if is_checkpoint(present):
            yield None
        models = gguf_models(self._listed_files(snapshot) or present)
        yield from (tag_of(model, models) for model in models if model.parts[0] in present)

    def _listed_files(self, snapshot: Path) -> list[str]:
        try:
            return [file.path for file in get_cached_repo_tree(self.repo, revision=snapshot.name)]
        except CachedRepoTreeNotFoundError:
            return []

    def _refs(self) -> dict[str, str]:
        """The commit of each branch."""
        folder = self._folder / "refs"
        return {name: (folder / name).read_text(errors="replace").strip() for name in files_under(folder)}

    def _snapshots(self) -> list[Path]:
        """That of the main branch, and then the others from the newest on, but for other branches'.

        A file stays in an old snapshot when another tag is downloaded from a later commit.
        """
        try:
            refs = self._refs()
            snapshots = list((self._folder / "snapshots").iterdir())
            snapshots.sort(key=lambda snapshot: snapshot.stat().st_mtime, reverse=True)
        except OSError:
            return []
        newest = [snapshot for snapshot in snapshots if snapshot.name == refs.get(BRANCH)]
        branches = {commit for name, commit in refs.items() if name != KEPT}
        return newest + [snapshot for snapshot in snapshots if snapshot.name not in branches]
