"""A model's name on the Hub, and which of a repository's files that name needs."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ...errors import StartupError
from ..shards import SINGLE, is_checkpoint, weight_files
from .tags import GgufModel, choose, gguf_models

HOSTS = ("hf.co", "huggingface.co")  # Ollama's way to name the Hub
LATEST = "latest"  # Ollama's word for the default GGUF file
# All that goes with safetensors weights. Nothing that could be run: no code and no pickles.
SMALL_FILE = re.compile(
    r"[^/]+\.(json|jinja|txt)|tokenizer\.model|additional_chat_templates/[^/]+\.jinja|\d+_Pooling/config\.json"
)


@dataclass(frozen=True)
class HubName:
    """`owner/repo` or `owner/repo:TAG`. The oldest repositories, such as gpt2, have no owner."""

    repo: str
    tag: str | None = None

    def __str__(self) -> str:
        return f"{self.repo}:{self.tag}" if self.tag else self.repo

    @property
    def chosen_tag(self) -> str | None:
        """None if it leaves the choice of a GGUF file to us."""
        return None if self.tag == LATEST else self.tag

    def gguf_model(self, files: Sequence[str]) -> GgufModel | None:
        """What it means among the repository's files, or None for safetensors. Raises StartupError."""
        if not self.tag and is_checkpoint(files):
            return None
        if not self.tag and not gguf_models(files):
            raise StartupError(
                f"{self.repo} has neither a GGUF model nor config.json with model.safetensors; "
                "pickle files (.bin, .pt) are not read"
            )
        return choose(self.repo, files, self.chosen_tag)


def parse_hub_name(name: str) -> HubName | None:
    """None if the Hub could have no such model."""
    repo, colon, tag = name.partition(":")
    host, _, rest = repo.partition("/")
    if host in HOSTS and "/" in rest:
        repo = rest
    if colon and not (tag and "/" in repo):
        return None
    try:
        validate_repo_id(repo)
    except HFValidationError:
        return None
    return HubName(repo, tag or None)


def checkpoint_files(files: Sequence[str], snapshot: Path) -> list[str]:
    """Those of a safetensors repository that are served from. Raises StartupError.

    If it has several shards, their index must be in the snapshot already.
    """
    small = [name for name in files if SMALL_FILE.fullmatch(name)]
    if SINGLE in files:
        return [*small, SINGLE]
    return [*small, *(os.path.relpath(path, snapshot) for path in weight_files(snapshot))]
